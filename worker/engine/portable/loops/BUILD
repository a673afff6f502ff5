load("//tools:unity.bzl", "LOOP_COPTS", "unity_library")

package(default_visibility = [
    "//bench:__pkg__",
    "//worker/engine:internal",
])

# The matrix product and attention over raw memory. They need no LibTorch.
unity_library(
    name = "loops",
    copts = LOOP_COPTS,
    deps = [
        "//common",
        "//worker/engine/kernels:cpu_loops",
    ],
)
