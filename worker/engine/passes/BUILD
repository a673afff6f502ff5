load("//tools:unity.bzl", "unity_library")

package(default_visibility = ["//worker/engine:internal"])

# The rewrites and checks that a model's graph goes through before it is partitioned.
unity_library(
    name = "passes",
    deps = [
        "//common",
        "//worker/engine/graph",
        "//worker/engine/models",
        "//worker/engine/rows",
        "@env//:absl",
        "@env//:torch",
    ],
)
