image:
  # Where you pushed the image of deploy/Dockerfile.
  repository: lockstep
  # By default the release and the workers' device, as in 0.2.0-cuda.
  tag: ""
  # Names of Secrets.
  pullSecrets: []

tls:
  # A Secret with tls.crt, tls.key and ca.crt, as cert-manager writes it. The certificate must name
  # RELEASE-coordinator. Without one, the first install makes a certificate for ten years.
  secretName: ""
  # Further DNS names in a certificate that the chart makes.
  extraNames: []

tokens:
  # A Secret with the keys admin and worker. Without one, the first install makes both.
  secretName: ""

coordinator:
  # Further flags, such as --retention=30d.
  args: []
  storage:
    size: 500Gi
    # By default the cluster's.
    className: ""
  serviceType: ClusterIP
  resources:
    requests: {cpu: "1", memory: 1Gi}
  nodeSelector: {}
  tolerations: []

workers:
  replicas: 4
  device: cuda
  # Of each worker. With cuda, it asks for as many GPUs.
  slots: 8
  # Further flags, such as --cache-size=100GB.
  args: []
  # Variables, such as {NCCL_DEBUG: INFO}.
  env: {}
  # Read-only volumes by the name of their root, such as {corpora: {persistentVolumeClaim: {claimName: corpora}}}.
  dataRoots: {}
  # NCCL passes data between the ranks of a pod through /dev/shm.
  shmSize: 8Gi
  # How long runs have to end their step and save when a pod is deleted.
  gracePeriodSeconds: 1800
  resources: {}
  runtimeClassName: ""
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

networkPolicy:
  enabled: true
  # Who may reach the coordinator besides its workers, as the `from` of a NetworkPolicy. By default
  # the pods of its namespace. Prometheus must be among them.
  clients:
    - podSelector: {}
