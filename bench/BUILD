load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library")

package(default_visibility = ["//tests:__subpackages__"])

cc_binary(
    name = "scale_load",
    srcs = ["scale_load.cc"],
    deps = [
        ":scale_worker",
        "//common/io",
        "//common/net",
        "//common/spec",
        "//proto:job_service_grpc",
        "@env//:absl",
        "@env//:protobuf",
    ],
)

filegroup(
    name = "scale",
    srcs = [
        "scale.py",
        ":scale_load",
    ],
)

cc_library(
    name = "scale_worker",
    srcs = ["scale_worker.cc"],
    hdrs = ["scale_worker.h"],
    deps = [
        "//common",
        "//common/io",
        "//common/net",
        "//proto:worker_service_grpc",
        "@env//:absl",
    ],
)

filegroup(
    name = "scripts",
    srcs = glob(["*.py"]),
    visibility = [
        "//tests:__subpackages__",
        "//tools/thin:__pkg__",
    ],
)
