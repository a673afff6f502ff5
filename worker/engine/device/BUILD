load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tools:cuda.bzl", "CUDA_COPTS", "linked_if_cuda")
load("//tools:unity.bzl", "unity_library")

package(default_visibility = ["//worker/engine:internal"])

# The device that a rank computes on, and its memory.
unity_library(
    name = "device",
    exclude = [
        "gpus.cc",
        "gpus.h",
        "gpus_cuda.cc",
    ],
    deps = [
        ":gpus_if_cuda",  # keep
        ":gpus_interface",  # keep
        "//common",
        "//proto:rank",
        "@env//:absl",
        "@env//:mimalloc",
        "@env//:torch",
    ],
)

cc_library(
    name = "gpus_cuda",
    srcs = ["gpus_cuda.cc"],
    copts = CUDA_COPTS,
    deps = [
        ":gpus_interface",
        "@cuda//:torch",
        "@env//:absl",
    ],
    alwayslink = True,
)

cc_library(
    name = "gpus_interface",
    srcs = ["gpus.cc"],
    hdrs = ["gpus.h"],
    deps = ["@env//:absl"],
)

linked_if_cuda(
    name = "gpus_if_cuda",
    library = ":gpus_cuda",
)
