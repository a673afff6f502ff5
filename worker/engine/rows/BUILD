load("//tools:unity.bzl", "unity_library")

package(default_visibility = ["//worker/engine:internal"])

# Follows the rows of a batch through an imported graph, and makes its result that of the whole batch.
unity_library(
    name = "rows",
    deps = [
        "//worker/engine/graph",
        "//worker/engine/ops",
        "@env//:absl",
        "@env//:torch",
    ],
)
