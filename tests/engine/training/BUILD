load("//tests:defs.bzl", "unity_test")

package(default_visibility = ["//tests:__subpackages__"])

# Tests that need several ranks. tests/nccl_rules runs them again under NCCL's rules.
unity_test(
    name = "training_test",
    size = "medium",
    deps = [
        "//common/formats",
        "//common/spec",
        "//tests/engine:ranks",  # keep
        "//worker/engine/checkpoint",
        "//worker/engine/execute",
        "//worker/engine/graph",
        "//worker/engine/kernels",
        "//worker/engine/mesh",
        "//worker/engine/models",
        "//worker/engine/observe",
        "//worker/engine/optim",
        "//worker/engine/partition",
        "//worker/engine/plan",
        "//worker/engine/train",
        "@env//:absl",
        "@env//:protobuf",
        "@env//:torch",
    ],
)
