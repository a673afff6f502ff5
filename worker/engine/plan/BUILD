load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = [
    "//:__pkg__",
    "//tests:__subpackages__",
    "//worker/engine:__subpackages__",
])

cc_library(
    name = "activations",
    srcs = ["activations.cc"],
    hdrs = ["activations.h"],
    deps = [
        ":shapes",
        "//worker/engine/graph:flow",
        "//worker/engine/models:model",
        "@env//:absl",
    ],
)

cc_library(
    name = "estimate",
    srcs = ["estimate.cc"],
    hdrs = ["estimate.h"],
    deps = [
        ":activations",
        "//proto:plan",
        "//worker/engine/schedule",
        "//worker/engine/train:optimizer",
        "//worker/engine/train:parameters",
        "//worker/engine/train:task",
    ],
)

cc_library(
    name = "shapes",
    srcs = ["shapes.cc"],
    hdrs = ["shapes.h"],
    deps = [
        "//worker/engine/graph:call",
        "//worker/engine/models:model",
        "@env//:torch",
    ],
)
