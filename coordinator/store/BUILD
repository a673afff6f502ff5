load("//tools:unity.bzl", "unity_library")

# The job database, which is SQLite.
unity_library(
    name = "store",
    visibility = [
        "//coordinator:__subpackages__",
        "//tests/coordinator:__subpackages__",
    ],
    deps = [
        "//common",
        "//common/formats",
        "//common/io",
        "//common/spec",
        "//proto:admin_service",
        "//proto:checkpoint",
        "//proto:file_service",
        "//proto:job_service",
        "//proto:record",
        "//proto:report",
        "//proto:worker_service",
        "@env//:absl",
        "@env//:protobuf",
        "@env//:sqlite",
    ],
)
