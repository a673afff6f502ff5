#!/usr/bin/env bash
# Lists the environment's libraries that programs load: list_libraries.sh OUTPUT PREFIX PROGRAM...
set -euo pipefail
output=$1
prefix=$2
shift 2

linked() { ldd "$@" | awk -v prefix="$prefix/" '$2 == "=>" && index($3, prefix) == 1 { print $3 }'; }
has() { printf '%s\n' "${libraries[@]}" | grep -c "/$1" >/dev/null; }

mapfile -t libraries < <(linked "$@")
# MKL opens the kernels for the processor by name as it runs, and so do cuDNN and LibTorch for a GPU.
opened=()
if has libmkl_core; then opened+=("$prefix"/lib/libmkl_{def,mc3,avx2,avx512,vml_*}.so.2); fi
# ldd shows a file under one of its names only.
if has libomp; then opened+=("$prefix/lib/libgomp.so.1"); fi
if has libtorch_cuda; then
  opened+=("$prefix"/lib/{libcudnn_*.so.9,libtorch_cuda_linalg.so,libcaffe2_nvrtc.so})
  opened+=("$prefix"/lib/libnvrtc-builtins.so.13.0)
fi
{
  printf '%s\n' "${libraries[@]}" "${opened[@]}"
  ((${#opened[@]} == 0)) || linked "${opened[@]}"
} | awk -F/ '!seen[$NF]++' | LC_ALL=C sort >"$output"
