#!/usr/bin/env bash
# Starts the program of its own name in ../libexec, with the libraries of this host's PyTorch.
set -euo pipefail
self=$(readlink -f "$0")
libexec=${self%/*/*}/libexec
python=${LOCKSTEP_PYTHON:-python3}
wanted=$(<"$libexec/torch-version")

fail() {
  echo "${self##*/}: $1, and this archive needs PyTorch $wanted; install that, or set LOCKSTEP_PYTHON to a Python that has it" >&2
  exit 2
}

# Importing it would take seconds. The first entry of the path is the working folder.
find='import importlib.util, sys; del sys.path[0]; print(importlib.util.find_spec("torch").origin)'
torch=$("$python" -c "$find" 2>/dev/null </dev/null) || fail "$python is missing or has no PyTorch"
torch=${torch%/*}
found=$(sed -n "s/^__version__ = '\(.*\)'/\1/p" "$torch/version.py")
[[ $found == "$wanted" ]] || fail "$python has PyTorch $found"

nvidia=${torch%/*}/nvidia
export LD_LIBRARY_PATH=$torch/lib:$nvidia/cu13/lib:$nvidia/nccl/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
exec "$libexec/${self##*/}" "$@"
