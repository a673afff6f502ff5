#!/usr/bin/env bash
# The LOCKSTEP_PYTHON of a checkout: the project's environment, with the package in python/.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
PYTHONPATH=${PYTHONPATH:+$PYTHONPATH:}$root/python exec "$root/bazelw" exec python "$@"
