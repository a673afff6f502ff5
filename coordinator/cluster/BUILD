load("//tools:unity.bzl", "unity_library")

# Every decision about jobs, workers and attempts. It has no thread, clock or file of its own.
unity_library(
    name = "cluster",
    visibility = [
        "//coordinator:__subpackages__",
        "//tests/coordinator:__subpackages__",
    ],
    deps = [
        "//common",
        "//common/formats",
        "//common/net",
        "//common/spec",
        "//coordinator/store",
        "//coordinator/verdict",
        "//proto:admin_service",
        "//proto:checkpoint",
        "//proto:job_service",
        "//proto:record",
        "//proto:worker_service",
        "@env//:absl",
        "@env//:protobuf",
    ],
)
