load("//tools:unity.bzl", "unity_library")

# Inputs and checkpoint shards, in folders or in object storage, and their removal.
unity_library(
    name = "files",
    visibility = [
        "//coordinator:__subpackages__",
        "//tests/coordinator:__subpackages__",
    ],
    deps = [
        "//common",
        "//common/daemon",
        "//common/io",
        "//common/net",
        "//common/spec",
        "//common/transfer",
        "//coordinator/store",
        "//proto:checkpoint",
        "//proto:file_service",
        "//proto:worker_service",
        "@env//:absl",
        "@env//:s3",
    ],
)
