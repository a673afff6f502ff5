load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tools:cuda.bzl", "CUDA_COPTS", "linked_if_cuda")

package(default_visibility = [
    "//:__pkg__",
    "//tests:__subpackages__",
    "//worker/engine:__subpackages__",
])

cc_library(
    name = "allocator",
    srcs = ["allocator.cc"],
    hdrs = ["allocator.h"],
    deps = [
        "@env//:mimalloc",
        "@env//:torch",
    ],
)

cc_library(
    name = "device",
    srcs = ["device.cc"],
    hdrs = ["device.h"],
    deps = [
        ":allocator",
        ":gpus",
        "//proto:rank",
        "@env//:absl",
        "@env//:torch",
    ],
)

cc_library(
    name = "gpus",
    deps = [
        ":gpus_if_cuda",
        ":gpus_interface",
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
