load("//tools:unity.bzl", "unity_library")

package(default_visibility = ["//worker/engine:internal"])

# Our own operators, the table of what is known of every operator, and a node, which calls one.
unity_library(
    name = "ops",
    srcs = glob(["**/*.cc"]),
    hdrs = glob(["**/*.h"]),
    deps = [
        "//common",
        "//worker/engine/comm",
        "//worker/engine/kernels",
        "//worker/engine/mesh",
        "//worker/engine/portable",
        "//worker/engine/schedule",
        "@env//:absl",
        "@env//:torch",
    ],
)
