load("//tools:unity.bzl", "unity_library")

package(default_visibility = ["//worker/engine:internal"])

# Turns a job into a training loop: its model, its data, its checks and its reports.
unity_library(
    name = "job",
    deps = [
        "//common",
        "//common/formats",
        "//common/io",
        "//common/net",
        "//common/spec",
        "//proto:job_spec",
        "//proto:report",
        "//worker/engine/archive",
        "//worker/engine/checkpoint",
        "//worker/engine/comm",
        "//worker/engine/data",
        "//worker/engine/device",
        "//worker/engine/files",
        "//worker/engine/graph",
        "//worker/engine/mesh",
        "//worker/engine/models",
        "//worker/engine/observe",
        "//worker/engine/optim",
        "//worker/engine/partition",
        "//worker/engine/passes",
        "//worker/engine/portable",
        "//worker/engine/schedule",
        "//worker/engine/train",
        "//worker/engine/tuning",
        "@env//:absl",
        "@env//:torch",
    ],
)
