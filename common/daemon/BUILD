load("//tools:unity.bzl", "unity_library")

# What the coordinator and the worker share as servers: start-up, TLS, HTTP and metrics.
unity_library(
    name = "daemon",
    visibility = ["//visibility:public"],
    deps = [
        "//common",
        "//common/io",
        "//common/net",
        "@env//:absl",
        "@env//:crypto",
        "@env//:grpc",
        "@env//:prometheus",
        "@env//:ssl",
    ],
)
