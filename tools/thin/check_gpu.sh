#!/usr/bin/env bash
# bin/check-gpu of the thin archive.
set -euo pipefail
self=$(readlink -f "$0")
exec "${LOCKSTEP_PYTHON:-python3}" "${self%/*/*}/tests/gpu/check.py" "$@"
