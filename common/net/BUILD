load("//tools:unity.bzl", "unity_library")

# How clients and workers reach a coordinator.
unity_library(
    name = "net",
    visibility = ["//visibility:public"],
    deps = [
        "//common",
        "//common/io",
        "@env//:absl",
        "@env//:grpc",
    ],
)
