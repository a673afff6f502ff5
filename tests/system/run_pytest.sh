#!/usr/bin/env bash
# Runs the quick cases of one test file under Bazel: run_pytest.sh ENVIRONMENT FILE [OPTION...].
set -euo pipefail
export PATH=$1/bin:$PATH HOME=$TEST_TMPDIR PYTHONDONTWRITEBYTECODE=1 PYTHONPATH=$PWD/python
export LOCKSTEP_BIN=$PWD/dist/bin READ_FILES=$PWD/tests/engine/read_files
export LIBRARY_EXAMPLE=$PWD/examples/library PLANTED_BIN=$PWD/tests/planted/dist/bin
export NCCL_RULES_BIN=$PWD/tests/nccl_rules/dist/bin
exec python -m pytest -m 'not full' -p no:cacheprovider -q --tb=short --durations=3 \
  --basetemp="$TEST_TMPDIR/pytest" --junitxml="$XML_OUTPUT_FILE" "${@:2}"
