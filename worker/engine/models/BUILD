load("//tools:unity.bzl", "unity_library")

package(default_visibility = ["//worker/engine:internal"])

# A model and its builder, the built-in models, and the losses that are added to them.
unity_library(
    name = "models",
    srcs = glob(["**/*.cc"]),
    hdrs = glob(["**/*.h"]),
    visibility = ["//visibility:public"],
    deps = [
        "//common",
        "//common/formats",
        "//common/io",
        "//common/spec",
        "//proto:job_spec",
        "//worker/engine/files",
        "//worker/engine/graph",
        "//worker/engine/kernels",
        "//worker/engine/mesh",
        "//worker/engine/ops",
        "//worker/engine/portable",
        "@env//:absl",
        "@env//:protobuf",
        "@env//:torch",
    ],
)

# Labels under which released programs link this library.
[
    alias(
        name = name,
        actual = ":models",
        visibility = ["//visibility:public"],
    )
    for name in ["modules"]
]
