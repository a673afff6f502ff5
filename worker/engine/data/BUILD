load("//tools:unity.bzl", "unity_library")

package(default_visibility = ["//worker/engine:internal"])

# The samples of a step: their order, and their tokens or pixels.
unity_library(
    name = "data",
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
        "//worker/engine/text",
        "@env//:absl",
        "@env//:images",
        "@env//:torch",
    ],
)
