load("//tools:unity.bzl", "unity_library")

package(default_visibility = ["//worker/engine:internal"])

# The rewrites of a model for fine-tuning: LoRA, frozen weights, and preference optimization.
unity_library(
    name = "tuning",
    deps = [
        "//common",
        "//common/formats",
        "//common/io",
        "//proto:job_spec",
        "//worker/engine/files",
        "//worker/engine/graph",
        "//worker/engine/mesh",
        "//worker/engine/models",
        "//worker/engine/passes",
        "@env//:absl",
        "@env//:torch",
    ],
)
