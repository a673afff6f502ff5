load("//tools:unity.bzl", "unity_library")

# Moves files to and from a cluster's storage, which is the coordinator or an object store.
unity_library(
    name = "transfer",
    visibility = ["//visibility:public"],
    deps = [
        "//common",
        "//common/io",
        "//common/net",
        "//proto:file_service_grpc",
        "@env//:absl",
        "@env//:crypto",
        "@env//:curl",
        "@env//:grpc",
    ],
)
