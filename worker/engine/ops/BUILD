load("//tools:unity.bzl", "unity_library")

package(default_visibility = ["//worker/engine:internal"])

# Our own operators, the table of what is known of every operator, and a node, which calls one.
unity_library(
    name = "ops",
    deps = [
        "//common",
        "//worker/engine/kernels",
        "//worker/engine/mesh",
        "//worker/engine/portable",
        "@env//:absl",
        "@env//:torch",
    ],
)
