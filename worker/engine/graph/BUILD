load("//tools:unity.bzl", "unity_library")

package(default_visibility = ["//worker/engine:internal"])

# A model as a graph of dispatcher operators, and the means to run and edit one.
unity_library(
    name = "graph",
    deps = [
        "//worker/engine/mesh",
        "//worker/engine/ops",
        "//worker/engine/portable",
        "@env//:absl",
        "@env//:torch",
    ],
)
