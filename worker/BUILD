load("@rules_cc//cc:defs.bzl", "cc_binary")
load("//tools:unity.bzl", "unity_library")

package(default_visibility = [
    "//:__pkg__",
    "//tests:__subpackages__",
    "//tools/thin:__pkg__",
])

# The daemon, which holds a lease with the coordinator and runs ranks for it.
unity_library(
    name = "worker",
    exclude = ["main.cc"],
    deps = [
        "//common",
        "//common/daemon",
        "//common/formats",
        "//common/io",
        "//common/net",
        "//common/spec",
        "//common/transfer",
        "//proto:job_service",
        "//proto:rank",
        "//proto:rank_grpc",
        "//proto:rendezvous_service_grpc",
        "//proto:report",
        "//proto:worker_service",
        "//proto:worker_service_grpc",
        "@env//:absl",
        "@env//:grpc",
        "@env//:protobuf",
    ],
)

cc_binary(
    name = "lockstep-worker",
    srcs = ["main.cc"],
    deps = [":worker"],
)
