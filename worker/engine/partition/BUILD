load("//tools:unity.bzl", "unity_library")

package(default_visibility = ["//worker/engine:internal"])

# Rewrites a graph for tensor, spatial and pipeline parallelism.
unity_library(
    name = "partition",
    visibility = ["//visibility:public"],
    deps = [
        "//common",
        "//worker/engine/graph",
        "//worker/engine/models",
        "//worker/engine/ops",
        "//worker/engine/schedule",
        "@env//:absl",
        "@env//:torch",
    ],
)
