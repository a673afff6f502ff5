#!/usr/bin/env bash
# list_stubs.sh FOLDER ARCHIVE: prints linker options that make each CUDA function succeed which the
# LibTorch in FOLDER imports and ARCHIVE does not define. Versions and error texts stay real.
set -euo pipefail
export LC_ALL=C
names() { awk 'NF > 1 { sub(/@.*/, "", $NF); print $NF }' | sort -u; }
nm --dynamic --undefined-only "$1"/lib{torch_cuda,c10_cuda,caffe2_nvrtc}.so | names |
  grep -E '^(__cuda|cuda|cu[A-Z]|cublas|cudnn|nccl)' |
  grep -vE '^cuFile|Version$|^(cuda|cudnn|nccl)GetError(String|Name)$|^ncclGetLastError$|GetProperty$' |
  comm -23 - <(nm --defined-only "$2" | names) | sed 's/.*/--defsym=&=DryGpuSucceed/'
