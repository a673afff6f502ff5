groups:
  - name: lockstep
    rules:
      - alert: LockstepCoordinatorDown
        expr: up{job="lockstep"} == 0 or absent(up{job="lockstep"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The coordinator is down, or refuses the token or certificate of Prometheus.

      - alert: LockstepNoWorkers
        expr: lockstep_workers{state="ready"} == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: No worker takes ranks. See `lockstep workers`.

      - alert: LockstepLeasesLost
        expr: increase(lockstep_leases_lost_total[30m]) > 2
        labels: {severity: warning}
        annotations:
          summary: Workers keep dying or losing the network.

      - alert: LockstepSlotsQuarantined
        expr: lockstep_quarantined_slots > 0
        labels: {severity: warning}
        annotations:
          summary: "Slots in quarantine: {{ $value }}. A GPU may be faulty. See `lockstep workers`."

      - alert: LockstepAttemptsFailing
        expr: increase(lockstep_events_total{kind="attempt_failed"}[30m]) > 5
        labels: {severity: warning}
        annotations:
          summary: Attempts keep failing. See `lockstep events` of the running and failed jobs.

      - alert: LockstepCheckpointDamaged
        expr: increase(lockstep_events_total{kind="checkpoint_damaged"}[1h]) > 0
        labels: {severity: critical}
        annotations:
          summary: A checkpoint does not match its digest. Check the storage.

      # Loading or saving a large model may take two hours, so a shorter wait would raise false alarms.
      - alert: LockstepRunStalled
        expr: lockstep_run_step == lockstep_run_step offset 5m
        for: 2h
        labels: {severity: warning}
        annotations:
          summary: Run {{ $labels.run }} of {{ $labels.job_id }} has ended no step for two hours.

      - alert: LockstepLongWait
        expr: lockstep_longest_wait_seconds > 6 * 3600
        labels: {severity: warning}
        annotations:
          summary: A job of {{ $labels.team }} has waited for six hours. `lockstep status` says why.

      - alert: LockstepCoordinatorDiskLow
        expr: lockstep_disk_free_bytes < 20e9
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The coordinator has under 20 GB free, and a job fails if it cannot save.

      - alert: LockstepWorkerDiskLow
        expr: lockstep_worker_disk_free_bytes < 20e9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Worker {{ $labels.worker }} has under 20 GB free.

      - alert: LockstepCertificateExpiring
        expr: lockstep_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        labels: {severity: warning}
        annotations:
          summary: The coordinator's certificate expires within 14 days.

      - alert: LockstepCallsRefused
        expr: >-
          sum by (instance) (rate(lockstep_rpcs_total{code=~"UNAUTHENTICATED|PERMISSION_DENIED"}[5m]))
          > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Someone keeps calling with a token that is wrong, revoked or of another role.

      - alert: LockstepCoordinatorSlow
        expr: >-
          histogram_quantile(0.99,
          sum by (instance, le) (rate(lockstep_rpc_seconds_bucket{method="Heartbeat"}[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Heartbeats take over a second, so workers may soon lose their leases.

      # One long hold stays in this metric for up to ten minutes, so only repeated ones raise the alert.
      - alert: LockstepLockHeldLong
        expr: lockstep_cluster_lock_longest_hold_seconds > 0.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The cluster's lock keeps being held for over half a second. Check the coordinator's disk.
