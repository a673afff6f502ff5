# The toolchain, the libraries, the linters, and the PyTorch that tests and benchmarks compare with.
# ./bazelw makes this environment on first use and again whenever the list changes.
channels:
  - conda-forge
dependencies:
  # Build
  - bazel=7.7.1
  - gxx_linux-64=14
  - patchelf=0.19
  - pkg-config=0.29
  # Libraries
  - aws-sdk-cpp=1.11
  - cli11=2.7
  - cpp-httplib=0.43
  - gtest=1.18
  - libabseil=20260107
  - libcurl=8
  - libexif=0.6
  - libgrpc=1.78
  - libjpeg-turbo=3.2
  - libpng=1.6
  - libprotobuf=6.33
  - libsqlite=3
  - libtorch=2.10.0=cpu_mkl*
  - libutf8proc=2.11
  - libwebp-base=1.6
  - libzip=1
  - mimalloc=3.4
  - nlohmann_json=3.12
  - openssl=3
  - pcre2=10
  - prometheus-cpp=1.3
  - yaml-cpp=0.8
  # The CUDA environment leaves out all below this line.
  # Linters
  - buf=1.66
  - buildifier=8.5
  - clang-22=22.1
  - clang-tools=22.1
  - mypy=1.20
  - ruff=0.16
  - shellcheck=0.11
  # Tests and benchmarks
  - boto3=1
  - docker-compose=5
  - grpcio-tools=1.78
  - grpcurl=1.9
  - kubernetes-helm=4
  - prometheus=2
  - pytest=9.1
  - python=3.12
  - python-build=1
  - pytorch=2.10.0=cpu_mkl*
  - safetensors=0.8
  - seaweedfs=4.18
  - setuptools=80  # TensorBoard 2.20 imports pkg_resources, which later releases lack.
  - tensorboard=2.20
  - torchvision=0.25
  - transformers=5.17
