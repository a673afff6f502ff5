load("//tools:unity.bzl", "unity_library")

package(default_visibility = ["//worker/engine:internal"])

# The built-in models.
unity_library(
    name = "models",
    visibility = ["//visibility:public"],
    deps = [
        "//common",
        "//common/formats",
        "//common/io",
        "//common/spec",
        "//proto:job_spec",
        "//worker/engine/files",
        "//worker/engine/graph",
        "//worker/engine/mesh",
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
