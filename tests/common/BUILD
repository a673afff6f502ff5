load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tests:defs.bzl", "unity_test")

unity_test(
    name = "common_test",
    deps = [
        ":support",  # keep
        "//common",
        "//common/formats",
        "//common/io",
        "//common/net",
        "//common/spec",
        "//proto:job_spec",
        "@env//:absl",
        "@env//:protobuf",
        "@env//:zip",
    ],
)

cc_library(
    name = "support",
    testonly = True,
    hdrs = [
        "jobs.h",
        "support.h",
    ],
    visibility = ["//tests:__subpackages__"],
    deps = [
        "//common/io",
        "//proto:job_spec",
        "@env//:absl",
        "@env//:gtest",
        "@env//:protobuf",
    ],
)
