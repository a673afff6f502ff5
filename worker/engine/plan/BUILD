load("//tools:unity.bzl", "unity_library")

package(default_visibility = ["//worker/engine:internal"])

# Estimates a job's memory and traffic without running it.
unity_library(
    name = "plan",
    deps = [
        "//proto:plan",
        "//worker/engine/execute",
        "//worker/engine/graph",
        "//worker/engine/job",
        "//worker/engine/mesh",
        "//worker/engine/optim",
        "//worker/engine/partition",
        "//worker/engine/schedule",
        "//worker/engine/state",
    ],
)
