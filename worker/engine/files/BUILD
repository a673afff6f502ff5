load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = [
    "//:__pkg__",
    "//tests:__subpackages__",
    "//worker/engine:__subpackages__",
])

cc_library(
    name = "array",
    srcs = ["array.cc"],
    hdrs = ["array.h"],
    deps = [
        ":inputs",
        "//common",
        "//common/formats",
        "@env//:absl",
        "@env//:torch",
    ],
)

cc_library(
    name = "inputs",
    srcs = ["inputs.cc"],
    hdrs = ["inputs.h"],
    deps = [
        "//common",
        "//common/io",
        "@env//:absl",
    ],
)

cc_library(
    name = "npy",
    srcs = ["npy.cc"],
    hdrs = ["npy.h"],
    deps = [
        "//common",
        "//common/formats",
        "//common/io",
        "@env//:absl",
    ],
)

cc_library(
    name = "element_reader",
    hdrs = ["element_reader.h"],
    deps = [
        "@env//:absl",
        "@env//:torch",
    ],
)

cc_library(
    name = "sharded",
    srcs = ["sharded.cc"],
    hdrs = ["sharded.h"],
    deps = [
        ":array",
        ":element_reader",
        "//common",
        "//common/formats",
        "//proto:checkpoint",
        "@env//:protobuf",
        "@env//:torch",
    ],
)

cc_library(
    name = "zip",
    srcs = ["zip.cc"],
    hdrs = ["zip.h"],
    deps = [
        "//common",
        "//common/io",
        "@env//:absl",
        "@env//:zip",
    ],
)
