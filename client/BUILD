load("@rules_cc//cc:defs.bzl", "cc_binary")
load("//tools:unity.bzl", "unity_library")

package(default_visibility = [
    "//:__pkg__",
    "//tests:__subpackages__",
    "//tools/thin:__pkg__",
])

# The command line: job files, the calls to a coordinator, exports and backups.
unity_library(
    name = "client",
    exclude = ["main.cc"],
    deps = [
        "//common",
        "//common/formats",
        "//common/io",
        "//common/net",
        "//common/spec",
        "//display",
        "//proto:admin_service",
        "//proto:admin_service_grpc",
        "//proto:job",
        "//proto:job_service",
        "//proto:job_service_grpc",
        "//proto:job_spec",
        "//proto:rank",
        "//third_party:tensorboard_event",  # keep
        "@env//:absl",
        "@env//:protobuf",
        "@env//:yaml",
    ],
)

cc_binary(
    name = "lockstep",
    srcs = ["main.cc"],
    deps = [":client"],
)
