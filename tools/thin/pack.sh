#!/usr/bin/env bash
# Packs the thin archive: pack.sh OUTPUT DIST TORCH_LIBRARIES FILE...
# DIST has the programs in bin, and each FILE keeps its path.
set -euo pipefail
output=$1 dist=$2 torch=${3%/lib}
shift 3
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
home=$stage/lockstep

mkdir -p "$home/libexec"
cp --recursive --dereference --no-preserve=mode --parents "$@" "$home"
cp --recursive --dereference "$dist/bin" "$dist/lib" "$home"
chmod -R u+w "$home"
sed -n "s/^__version__ = '\(.*\)'/\1/p" "$torch/version.py" >"$home/libexec/torch-version"

# Of those that need LibTorch, users start only the rank.
mkdir "$home/checks"
mv "$home"/bin/{libcuda.so.1,spy.so} "$home/checks"
for program in checks/{emulated_test,gpu-kernels} bin/lockstep-rank; do
  mv "$home/bin/${program#*/}" "$home/libexec"
  install tools/thin/with_torch.sh "$home/$program"
done
install tools/thin/check_gpu.sh "$home/bin/check-gpu"

tar --create --file="$output" --use-compress-program='xz -T0' --sort=name \
  --owner=0 --group=0 --mtime=@0 -C "$stage" lockstep
