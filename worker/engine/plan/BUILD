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
        "//worker/engine/graph:autocast",
        "//worker/engine/graph:call",
        "//worker/engine/graph:flow",
    ],
)

cc_library(
    name = "estimate",
    srcs = ["estimate.cc"],
    hdrs = ["estimate.h"],
    deps = [
        ":price",
        "//proto:plan",
        "//worker/engine/partition:stages",
        "//worker/engine/schedule:pipeline",
        "//worker/engine/train:task",
    ],
)

cc_library(
    name = "price",
    srcs = ["price.cc"],
    hdrs = ["price.h"],
    deps = [
        ":activations",
        "//proto:plan",
        "//worker/engine/schedule",
        "//worker/engine/train:axes",
        "//worker/engine/train:optimizer",
        "//worker/engine/train:parameters",
        "//worker/engine/train:task",
    ],
)
