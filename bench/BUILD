load("@rules_cc//cc:defs.bzl", "cc_binary")
load("//tools:unity.bzl", "unity_library")

package(default_visibility = ["//tests:__subpackages__"])

cc_binary(
    name = "scale_load",
    deps = [":scale_load_library"],
)

unity_library(
    name = "scale_load_library",
    srcs = glob(["scale_*.cc"]),
    hdrs = glob(["scale_*.h"]),
    deps = [
        "//common",
        "//common/io",
        "//common/net",
        "//common/spec",
        "//proto:job_service_grpc",
        "//proto:worker_service_grpc",
        "@env//:absl",
        "@env//:protobuf",
    ],
)

cc_binary(
    name = "product",
    srcs = ["product.cc"],
    copts = ["-O3"],
    deps = [
        "//worker/engine/portable",
        "//worker/engine/portable/loops",
        "@env//:torch",
    ],
)

filegroup(
    name = "scale",
    srcs = [
        "scale.py",
        ":scale_load",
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

exports_files(["seaweed.py"])
