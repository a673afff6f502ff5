load("//tools:unity.bzl", "unity_library")

# The meaning of a job: its defaults, its checks, its inputs and its runs.
unity_library(
    name = "spec",
    visibility = ["//visibility:public"],
    deps = [
        "//common",
        "//common/formats",
        "//common/io",
        "//proto:checkpoint",
        "//proto:job",
        "//proto:job_spec",
        "//proto:rank",
        "//proto:report",
        "@env//:absl",
        "@env//:protobuf",
    ],
)
