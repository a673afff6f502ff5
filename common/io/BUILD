load("//tools:unity.bzl", "unity_library")

# Files, digests, JSON and child processes.
unity_library(
    name = "io",
    visibility = ["//visibility:public"],
    deps = [
        "//common",
        "@env//:absl",
        "@env//:crypto",
    ],
)
