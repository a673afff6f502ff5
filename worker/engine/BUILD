load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library")

package(default_visibility = [
    "//:__pkg__",
    "//tests:__subpackages__",
    "//tools/thin:__pkg__",
    "//worker/engine:__subpackages__",
])

cc_binary(
    name = "lockstep-rank",
    deps = [":main"],
)

cc_library(
    name = "main",
    srcs = ["main.cc"],
    deps = [
        ":worker_link",
        "//common",
        "//common/spec",
        "//proto:rank",
        "//worker/engine/comm:timeline",
        "//worker/engine/device",
        "//worker/engine/plan:estimate",
        "//worker/engine/train:auditor",
        "//worker/engine/train:recording",
        "//worker/engine/train:trainer",
        "@env//:absl",
        "@env//:torch",
    ],
    alwayslink = True,
)

cc_library(
    name = "worker_link",
    srcs = ["worker_link.cc"],
    hdrs = ["worker_link.h"],
    deps = [
        "//common",
        "//common/net",
        "//proto:rank_grpc",
        "//proto:rendezvous_service_grpc",
        "//proto:report",
        "//worker/engine/comm:activity",
        "//worker/engine/comm:shared_keys",
        "@env//:absl",
        "@env//:grpc",
    ],
)
