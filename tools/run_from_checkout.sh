#!/usr/bin/env bash
# Bazel starts a program among its runfiles. Paths on the command line mean the user's folder.
set -euo pipefail
program=$(realpath dist/bin/lockstep)
cd "$BUILD_WORKING_DIRECTORY"
exec "$program" "$@"
