#!/usr/bin/env bash
# Runs the quick cases of one test file on the dry GPU under Bazel: run_pytest.sh ENVIRONMENT FILE.
set -euo pipefail
dry=$PWD/tests/dry_gpu
export PATH=$1/bin:$PATH HOME=$TEST_TMPDIR PYTHONDONTWRITEBYTECODE=1
export PYTHONPATH=$PWD/python:$PWD/tests/system:$PWD/bench
export LOCKSTEP_BIN=$dry/dist/bin DRY_GPU_LIBRARY=$dry/libcuda.so.1 DRY_GPU_PLANTED=$dry/planted
exec python -m pytest -m 'not full' -p no:cacheprovider -q --tb=short --durations=3 \
  --basetemp="$TEST_TMPDIR/pytest" --junitxml="$XML_OUTPUT_FILE" "${@:2}"
