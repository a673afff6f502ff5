#!/usr/bin/env bash
# Runs the quick cases of a folder of tests under Bazel: run_pytest.sh ENVIRONMENT FOLDER [OPTION...].
set -euo pipefail
export PATH=$1/bin:$PATH HOME=$TEST_TMPDIR PYTHONDONTWRITEBYTECODE=1 LOCKSTEP_BUILT=$PWD
exec python -m pytest -m 'not full' -p no:cacheprovider -q --tb=short --durations=3 \
  --basetemp="$TEST_TMPDIR/pytest" --junitxml="$XML_OUTPUT_FILE" "${@:2}"
