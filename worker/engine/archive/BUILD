load("//tools:unity.bzl", "unity_library")

package(default_visibility = ["//worker/engine:internal"])

# Reads a torch.export archive as a model.
unity_library(
    name = "archive",
    deps = [
        "//common",
        "//common/formats",
        "//common/io",
        "//worker/engine/files",
        "//worker/engine/graph",
        "//worker/engine/kernels",
        "//worker/engine/models",
        "//worker/engine/ops",
        "@env//:absl",
        "@env//:torch",
    ],
)
