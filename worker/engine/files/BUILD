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
        "//common:safetensors",
        "//common:status",
        "@env//:absl",
        "@env//:torch",
    ],
)

cc_library(
    name = "inputs",
    srcs = ["inputs.cc"],
    hdrs = ["inputs.h"],
    deps = [
        "//common:file",
        "//common:json",
        "//common:status",
        "@env//:absl",
    ],
)

cc_library(
    name = "npy",
    srcs = ["npy.cc"],
    hdrs = ["npy.h"],
    deps = [
        "//common:file",
        "//common:safetensors",
        "//common:status",
        "@env//:absl",
    ],
)
