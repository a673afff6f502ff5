load("//tools:unity.bzl", "unity_library")

# Jobs, workers and results as text and as HTML, for the client and the coordinator's pages.
unity_library(
    name = "display",
    visibility = [
        "//client:__pkg__",
        "//coordinator:__subpackages__",
        "//tests:__subpackages__",
    ],
    deps = [
        "//common",
        "//common/spec",
        "//proto:admin_service",
        "//proto:job_service",
        "//proto:plan",
        "@env//:absl",
        "@env//:protobuf",
    ],
)
