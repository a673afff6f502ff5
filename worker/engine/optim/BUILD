load("//tools:unity.bzl", "unity_library")

package(default_visibility = ["//worker/engine:internal"])

# Optimizers, learning-rate schedules and loss scaling.
unity_library(
    name = "optim",
    deps = [
        "//common",
        "//common/spec",
        "//proto:job_spec",
        "//worker/engine/graph",
        "//worker/engine/kernels",
        "//worker/engine/models",
        "//worker/engine/observe",
        "//worker/engine/state",
        "@env//:absl",
        "@env//:torch",
    ],
)
