load("//tools:unity.bzl", "unity_library")

package(default_visibility = ["//worker/engine:internal"])

# Meshes, distributed tensors and their random numbers.
unity_library(
    name = "mesh",
    visibility = ["//visibility:public"],
    deps = [
        "//common/formats",
        "//worker/engine/comm",
        "//worker/engine/kernels",
        "//worker/engine/schedule",
        "@env//:absl",
        "@env//:torch",
    ],
)

# Labels under which released programs link this library.
[
    alias(
        name = name,
        actual = ":mesh",
        visibility = ["//visibility:public"],
    )
    for name in [
        "distributed_tensor",
        "moves",
        "random",
        "tiles",
    ]
]
