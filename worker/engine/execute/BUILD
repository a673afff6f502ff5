load("//tools:unity.bzl", "unity_library")

package(default_visibility = ["//worker/engine:internal"])

# Runs a rank's schedule: forward and backward by unit, pipeline transfers and CUDA graphs.
unity_library(
    name = "execute",
    deps = [
        "//worker/engine/comm",
        "//worker/engine/graph",
        "//worker/engine/kernels",
        "//worker/engine/mesh",
        "//worker/engine/observe",
        "//worker/engine/ops",
        "//worker/engine/state",
        "@env//:absl",
        "@env//:torch",
    ],
)
