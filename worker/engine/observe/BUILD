load("//tools:unity.bzl", "unity_library")

package(default_visibility = ["//worker/engine:internal"])

# Measures a run: fingerprints, operator traces, memory by layer and profiles.
unity_library(
    name = "observe",
    deps = [
        "//common",
        "//common/formats",
        "//proto:job",
        "//proto:report",
        "//worker/engine/device",
        "//worker/engine/graph",
        "//worker/engine/kernels",
        "//worker/engine/mesh",
        "//worker/engine/partition",
        "@env//:absl",
        "@env//:torch",
    ],
)
