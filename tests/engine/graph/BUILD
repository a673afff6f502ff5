load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tests:defs.bzl", "unity_test")

package(default_visibility = ["//tests:__subpackages__"])

# Tests of the operators' traits, the graph editor, the passes and the partition.
unity_test(
    name = "graph_test",
    deps = [
        ":graphs",  # keep
        "//tests/engine:ranks",  # keep
        "//worker/engine/archive",
        "//worker/engine/graph",
        "//worker/engine/models",
        "//worker/engine/ops",
        "//worker/engine/partition",
        "//worker/engine/passes",
        "//worker/engine/plan",
        "//worker/engine/rows",
        "@env//:absl",
        "@env//:protobuf",
        "@env//:torch",
    ],
)

cc_library(
    name = "graphs",
    testonly = True,
    hdrs = ["graphs.h"],
    deps = [
        "//worker/engine/models",
        "@env//:absl",
        "@env//:gtest",
        "@env//:torch",
    ],
)
