#!/usr/bin/env bash
# Lists the environments' libraries that programs load:
# list_libraries.sh OUTPUT PREFIX CUDA_PREFIX PROGRAM...
set -euo pipefail
output=$1
prefix=$2
cuda_prefix=$3
shift 3

linked() { ldd "$@" | awk '$2 == "=>" { print $3 }' | grep -F -e "$prefix/" -e "$cuda_prefix/"; }
# Prints the folder of a library that the programs load, or fails.
folder_of() { printf '%s\n' "${libraries[@]}" | sed -n "s,/$1[^/]*\$,,p" | tail -n 1 | grep .; }

mapfile -t libraries < <(linked "$@")
# MKL opens the kernels for the processor by name as it runs, and so do cuDNN and LibTorch for a GPU.
opened=()
if lib=$(folder_of libmkl_core); then opened+=("$lib"/libmkl_{def,mc3,avx2,avx512,vml_*}.so.2); fi
# ldd shows a file under one of its names only.
if lib=$(folder_of libomp); then opened+=("$lib/libgomp.so.1"); fi
if lib=$(folder_of libtorch_cuda); then
  opened+=("$lib"/{libcudnn_*.so.9,libtorch_cuda_linalg.so,libcaffe2_nvrtc.so,libnvrtc-builtins.so.13.0})
fi
{
  printf '%s\n' "${libraries[@]}" "${opened[@]}"
  ((${#opened[@]} == 0)) || linked "${opened[@]}"
} | awk -F/ '!seen[$NF]++' | LC_ALL=C sort >"$output"
