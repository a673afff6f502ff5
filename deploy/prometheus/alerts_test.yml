# Run with: promtool test rules alerts_test.yml
#
# Each series that must raise an alert is paired with one that must not.
rule_files: [alerts.yml]

tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="lockstep", instance="restarts"}', values: 1 1 1 1 0 1}
      - {series: 'up{job="lockstep", instance="ill"}', values: 1 1 0 0 0 0}
      - {series: 'up{job="other", instance="other"}', values: 0+0x5}
    alert_rule_test:
      - alertname: LockstepCoordinatorDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, job: lockstep, instance: ill}
            exp_annotations: &down
              summary: The coordinator is down, or refuses the token or certificate of Prometheus.
      # The target is gone.
      - alertname: LockstepCoordinatorDown
        eval_time: 15m
        exp_alerts: [{exp_labels: {severity: critical, job: lockstep}, exp_annotations: *down}]

  - interval: 1m
    input_series:
      - {series: 'lockstep_workers{instance="well", state="ready"}', values: 4+0x30}
      - {series: 'lockstep_workers{instance="well", state="draining"}', values: 0+0x30}
      - {series: 'lockstep_workers{instance="ill", state="ready"}', values: 0+0x30}
      - {series: 'lockstep_leases_lost_total{instance="well"}', values: 7+0x15 8+0x14}
      - {series: 'lockstep_leases_lost_total{instance="ill"}', values: 7+0x15 10+0x14}
      - {series: 'lockstep_quarantined_slots{instance="well"}', values: 0+0x30}
      - {series: 'lockstep_quarantined_slots{instance="ill"}', values: 2+0x30}
      - {series: 'lockstep_worker_disk_free_bytes{worker="well"}', values: 30e9+0x30}
      - {series: 'lockstep_worker_disk_free_bytes{worker="ill"}', values: 10e9+0x30}
    alert_rule_test:
      - {alertname: LockstepNoWorkers, eval_time: 9m}
      - alertname: LockstepNoWorkers
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, instance: ill, state: ready}
            exp_annotations: {summary: No worker takes ranks. See `lockstep workers`.}
      - alertname: LockstepLeasesLost
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: ill}
            exp_annotations: {summary: Workers keep dying or losing the network.}
      - alertname: LockstepSlotsQuarantined
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: ill}
            exp_annotations:
              summary: "Slots in quarantine: 2. A GPU may be faulty. See `lockstep workers`."
      - alertname: LockstepWorkerDiskLow
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, worker: ill}
            exp_annotations: {summary: Worker ill has under 20 GB free.}

  - interval: 1m
    input_series:
      - {series: 'lockstep_events_total{instance="well", kind="attempt_failed"}', values: 9+0x15 14+0x14}
      - {series: 'lockstep_events_total{instance="ill", kind="attempt_failed"}', values: 0+1x30}
      - {series: 'lockstep_events_total{instance="well", kind="checkpoint_saved"}', values: 0+1x30}
      - {series: 'lockstep_events_total{instance="well", kind="checkpoint_damaged"}', values: 1+0x30}
      - {series: 'lockstep_events_total{instance="ill", kind="checkpoint_damaged"}', values: 0+0x15 1+0x14}
      - {series: 'lockstep_run_step{job_id="well", run="main"}', values: 0+1x130}
      - {series: 'lockstep_run_step{job_id="ill", run="main"}', values: 50+0x130}
      - {series: 'lockstep_longest_wait_seconds{team="well"}', values: 0+60x30}
      - {series: 'lockstep_longest_wait_seconds{team="ill"}', values: 21000+60x30}
    alert_rule_test:
      - alertname: LockstepAttemptsFailing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: ill, kind: attempt_failed}
            exp_annotations:
              summary: Attempts keep failing. See `lockstep events` of the running and failed jobs.
      - alertname: LockstepCheckpointDamaged
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, instance: ill, kind: checkpoint_damaged}
            exp_annotations: {summary: A checkpoint does not match its digest. Check the storage.}
      - {alertname: LockstepRunStalled, eval_time: 2h}
      - alertname: LockstepRunStalled
        eval_time: 130m
        exp_alerts:
          - exp_labels: {severity: warning, job_id: ill, run: main}
            exp_annotations: {summary: Run main of ill has ended no step for two hours.}
      - alertname: LockstepLongWait
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, team: ill}
            exp_annotations: {summary: A job of ill has waited for six hours. `lockstep status` says why.}

  - interval: 1m
    input_series:
      - {series: 'lockstep_disk_free_bytes{instance="well"}', values: 30e9+0x30}
      - {series: 'lockstep_disk_free_bytes{instance="ill"}', values: 10e9+0x30}
      - {series: 'lockstep_certificate_expiry_timestamp_seconds{instance="well"}', values: 1300000+0x30}
      - {series: 'lockstep_certificate_expiry_timestamp_seconds{instance="ill"}', values: 1210000+0x30}
      - {series: 'lockstep_cluster_lock_longest_hold_seconds{instance="well"}', values: 0.02+0x20 2+0x9}
      - {series: 'lockstep_cluster_lock_longest_hold_seconds{instance="ill"}', values: 2+0x30}
      - {series: 'lockstep_rpcs_total{instance="well", code="OK"}', values: 0+600x30}
      - {series: 'lockstep_rpcs_total{instance="well", code="PERMISSION_DENIED"}', values: 0+1x30}
      - {series: 'lockstep_rpcs_total{instance="ill", code="UNAUTHENTICATED"}', values: 0+6x30}
      - {series: 'lockstep_rpc_seconds_bucket{instance="well", method="Heartbeat", le="0.1"}', values: 0+60x30}
      - {series: 'lockstep_rpc_seconds_bucket{instance="well", method="Heartbeat", le="+Inf"}', values: 0+60x30}
      - {series: 'lockstep_rpc_seconds_bucket{instance="ill", method="Heartbeat", le="1"}', values: 0+30x30}
      - {series: 'lockstep_rpc_seconds_bucket{instance="ill", method="Heartbeat", le="5"}', values: 0+60x30}
      - {series: 'lockstep_rpc_seconds_bucket{instance="ill", method="Heartbeat", le="+Inf"}', values: 0+60x30}
    alert_rule_test:
      - alertname: LockstepCoordinatorDiskLow
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, instance: ill}
            exp_annotations:
              summary: The coordinator has under 20 GB free, and a job fails if it cannot save.
      - alertname: LockstepCertificateExpiring
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: ill}
            exp_annotations: {summary: The coordinator's certificate expires within 14 days.}
      - alertname: LockstepCallsRefused
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: ill}
            exp_annotations:
              summary: Someone keeps calling with a token that is wrong, revoked or of another role.
      - alertname: LockstepCoordinatorSlow
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: ill}
            exp_annotations:
              summary: Heartbeats take over a second, so workers may soon lose their leases.
      - alertname: LockstepLockHeldLong
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: ill}
            exp_annotations:
              summary: The cluster's lock keeps being held for over half a second. Check the coordinator's disk.
