load("//tools:unity.bzl", "unity_library")

# Compares the runs of a comparison, plans the twins and replays that it needs, and gives verdicts.
unity_library(
    name = "verdict",
    visibility = [
        "//coordinator:__subpackages__",
        "//tests/coordinator:__subpackages__",
    ],
    deps = [
        "//common",
        "//common/spec",
        "//coordinator/store",
        "//proto:job",
        "//proto:job_service",
        "//proto:report",
        "@env//:absl",
        "@env//:protobuf",
    ],
)
