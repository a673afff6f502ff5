load("//tools:unity.bzl", "unity_library")

package(default_visibility = ["//worker/engine:internal"])

# The parameters, buffers and gradients that a rank holds.
unity_library(
    name = "state",
    deps = [
        "//common",
        "//worker/engine/graph",
        "//worker/engine/mesh",
        "//worker/engine/models",
        "//worker/engine/partition",
        "//worker/engine/schedule",
        "@env//:absl",
        "@env//:torch",
    ],
)
