load("//tools:unity.bzl", "unity_library")

package(default_visibility = ["//worker/engine:internal"])

# `Session`, a model that trains on a mesh.
unity_library(
    name = "train",
    visibility = ["//visibility:public"],
    deps = [
        "//common",
        "//worker/engine/comm",
        "//worker/engine/execute",
        "//worker/engine/graph",
        "//worker/engine/kernels",
        "//worker/engine/mesh",
        "//worker/engine/observe",
        "//worker/engine/optim",
        "//worker/engine/schedule",
        "@env//:absl",
        "@env//:torch",
    ],
)

# Labels under which released programs link this library.
[
    alias(
        name = name,
        actual = ":train",
        visibility = ["//visibility:public"],
    )
    for name in [
        "axes",
        "session",
    ]
]
