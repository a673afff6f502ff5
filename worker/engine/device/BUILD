load("@rules_cc//cc:defs.bzl", "cc_library")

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
    srcs = select({
        "//tools:cuda": ["gpus_cuda.cc"],
        "//conditions:default": ["gpus_none.cc"],
    }),
    hdrs = ["gpus.h"],
    linkopts = select({
        "//tools:cuda": ["-lcublas"],
        "//conditions:default": [],
    }),
    deps = [
        "@env//:absl",
        "@env//:torch",
    ] + select({
        "//tools:cuda": ["@env//:torch_cuda"],
        "//conditions:default": [],
    }),
)
