load("//tools:unity.bzl", "unity_library")

package(default_visibility = ["//worker/engine:internal"])

# The order of a rank's computations and transfers, as pure functions.
unity_library(
    name = "schedule",
    deps = [
        "//worker/engine/kernels:formulas",
    ],
)
