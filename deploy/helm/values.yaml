image:
  # The repository to which you pushed the image that deploy/Dockerfile builds.
  repository: lockstep
  # The default is Lockstep's version followed by workers.device, as in 0.2.0-cuda.
  tag: ""
  # The names of Secrets with credentials for the registry.
  pullSecrets: []

tls:
  # A Secret with tls.crt, tls.key and ca.crt, as cert-manager writes it. The certificate must name
  # RELEASE-coordinator. If this is empty, the first install creates one that is valid for ten years.
  secretName: ""
  # Further DNS names for the certificate, if the chart creates it.
  extraNames: []

tokens:
  # A Secret with the keys admin and worker. If this is empty, the first install creates both tokens.
  secretName: ""

storage:
  # s3://BUCKET/PREFIX, for inputs and checkpoints. If this is empty, they lie on the coordinator's
  # volume and pass through its pod, which suits only small models.
  url: ""
  # The URL of a store other than AWS's. Workers and users must reach it under this name too.
  endpoint: ""
  region: ""
  # A Secret with the keys AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, which only the coordinator
  # gets. Leave it empty if coordinator.serviceAccountName has a role.
  secretName: ""

coordinator:
  # Further flags for lockstep-coordinator, such as --retention=30d.
  args: []
  storage:
    size: 500Gi
    # The storage class. If this is empty, the cluster's default applies.
    className: ""
  # An existing service account, such as one with a role for the bucket.
  serviceAccountName: ""
  serviceType: ClusterIP
  resources:
    requests: {cpu: "1", memory: 1Gi}
  nodeSelector: {}
  tolerations: []

workers:
  replicas: 4
  device: cuda
  # The ranks that each worker can hold. With `device: cuda`, each pod requests this many GPUs.
  slots: 8
  # Further flags for lockstep-worker, such as --cache-size=100GB.
  args: []
  # Environment variables for the workers and their ranks, such as {NCCL_DEBUG: INFO}.
  env: {}
  # Volumes that jobs read in place as root://NAME/..., by NAME. They are mounted read-only, and
  # must be readable by user or group 10001.
  # An example is {corpora: {persistentVolumeClaim: {claimName: corpora}}}.
  dataRoots: {}
  # The size of /dev/shm, through which NCCL passes data between the ranks of a pod.
  shmSize: 8Gi
  # When a pod is deleted, its runs have this long to finish their step and save.
  gracePeriodSeconds: 1800
  resources: {}
  runtimeClassName: ""
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

networkPolicy:
  enabled: true
  # Who may reach the coordinator besides its workers, as the `from` of a NetworkPolicy. The default
  # admits all pods of its namespace. If you use Prometheus, it must be among the clients.
  clients:
    - podSelector: {}
