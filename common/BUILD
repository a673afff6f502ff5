load("//tools:unity.bzl", "unity_library")

# What every program uses: errors, the log, and the release's version.
unity_library(
    name = "common",
    visibility = ["//visibility:public"],
    deps = [
        "@env//:absl",
        "@env//:protobuf",
    ],
)
