#!/usr/bin/env bash
# Checks the build from a copy of examples/workspace. It starts Bazel, so it is no test of Bazel's.
#
#   workspace_test.sh         an edit of a header or of a source causes a rebuild, and the library's
#                             targets are visible and analyse from another workspace
#   workspace_test.sh --all   that workspace also builds the library, and its program trains
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
folder=$(mktemp -d)
cd "$folder"
bazel() { "$root/bazelw" "$1" --noshow_progress "${@:2}"; }
trap 'bazel clean --expunge 2>/dev/null; rm -rf "$folder"' EXIT

cp "$root"/examples/workspace/{.bazelrc,BUILD,WORKSPACE} .
sed -i -E "s,(%workspace%/)?\.\./\.\.,$root," .bazelrc WORKSPACE
bazel build --nobuild //:train

mkdir sum
cat >sum/BUILD <<'END'
load("@lockstep//tools:unity.bzl", "unity_library")
unity_library(name = "main")
cc_binary(name = "sum", deps = [":main"])
END
expect_sum() {
  echo "#define TERM $1" >sum/term.h
  printf '#include <cstdio>\n#include "sum/term.h"\nint main() { printf("%%d", TERM + %d); }\n' "$2" >sum/main.cc
  bazel build //sum
  [[ $(bazel-bin/sum/sum) == $(($1 + $2)) ]] || { echo "the program is stale after an edit" >&2 && exit 1; }
}
expect_sum 10 1
expect_sum 20 1
expect_sum 20 2

[[ ${1:-} == --all ]] || exit 0
bazel build --copt=-O0 --copt=-U_FORTIFY_SOURCE //:train
bazel-bin/train 0 1 "$folder/meet" | grep '^fingerprint '
