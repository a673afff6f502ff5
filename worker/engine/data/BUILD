load("//tools:unity.bzl", "LOOP_COPTS", "unity_library")

package(default_visibility = ["//worker/engine:internal"])

# The samples of a step: their order, and their tokens or pixels.
unity_library(
    name = "data",
    copts = LOOP_COPTS,
    deps = [
        "//common",
        "//common/formats",
        "//common/io",
        "//common/spec",
        "//proto:job_spec",
        "//proto:plan",
        "//worker/engine/files",
        "//worker/engine/graph",
        "//worker/engine/kernels",
        "//worker/engine/kernels:cpu_loops",
        "//worker/engine/portable",
        "//worker/engine/text",
        "@env//:absl",
        "@env//:images",
        "@env//:torch",
    ],
)
