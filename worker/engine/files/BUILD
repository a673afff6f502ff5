load("//tools:unity.bzl", "unity_library")

package(default_visibility = ["//worker/engine:internal"])

# Reads tensors from a job's input files.
unity_library(
    name = "files",
    deps = [
        "//common",
        "//common/formats",
        "//common/io",
        "//proto:checkpoint",
        "@env//:absl",
        "@env//:protobuf",
        "@env//:torch",
        "@env//:zip",
    ],
)
