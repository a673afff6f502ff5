# What the CUDA environment adds to environment.yml. A package named in both takes this pin.
channels:
  - conda-forge
dependencies:
  - cuda-cudart-dev=13.0
  - cuda-nvcc=13.0
  - cuda-version=13.0
  - libcublas-dev=13
  - libcusolver-dev=12
  - libcusparse-dev=12
  - libtorch=2.10.0=cuda130_mkl*
  - nccl=2
