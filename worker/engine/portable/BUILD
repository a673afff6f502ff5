load("//tools:unity.bzl", "LOOP_COPTS", "unity_library")

package(default_visibility = [
    "//bench:__pkg__",
    "//worker/engine:internal",
])

# Portable arithmetic: our kernels for the dispatcher's operators, and the switch that selects them.
unity_library(
    name = "portable",
    copts = LOOP_COPTS,
    deps = [
        "//common",
        "//worker/engine/kernels:cpu_loops",
        "//worker/engine/kernels:parallel",
        "//worker/engine/portable/loops",
        "@env//:absl",
        "@env//:torch",
    ],
)
