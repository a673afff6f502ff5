# What the long checks of deploy/ run against. `./bazelw exec-deploy` makes this environment on first use.
channels:
  - conda-forge
dependencies:
  - bubblewrap=0.11
  - etcd=3.4
  - kubernetes-client=1.34
  - kubernetes-server=1.34
