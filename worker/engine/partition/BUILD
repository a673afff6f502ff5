load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = [
    "//:__pkg__",
    "//tests:__subpackages__",
    "//worker/engine:__subpackages__",
])

cc_library(
    name = "cells",
    srcs = ["cells.cc"],
    hdrs = ["cells.h"],
    deps = [
        ":rule",
        "//worker/engine/graph:call",
        "//worker/engine/graph:shapes",
    ],
)

cc_library(
    name = "decompose",
    srcs = ["decompose.cc"],
    hdrs = ["decompose.h"],
    deps = [
        ":batch_norm",
        ":rule",
        "//worker/engine/graph:shapes",
        "@env//:torch",
    ],
)

cc_library(
    name = "operators",
    srcs = ["operators.cc"],
    deps = [
        "//worker/engine/kernels:fused",
        "@env//:torch",
    ],
    alwayslink = True,
)

cc_library(
    name = "partition",
    srcs = ["partition.cc"],
    hdrs = ["partition.h"],
    deps = [
        ":cells",
        ":decompose",
        ":seeds",
        "//common",
        "//worker/engine/graph:flow",
        "//worker/engine/graph:shapes",
        "//worker/engine/models:model",
        "@env//:absl",
    ],
)

cc_library(
    name = "rule",
    srcs = [
        "product_rules.cc",
        "rule.cc",
        "shape_rules.cc",
        "window_rules.cc",
    ],
    hdrs = ["rule.h"],
    deps = [
        ":operators",
        "//common",
        "//worker/engine/graph:call",
        "//worker/engine/graph:shapes",
        "@env//:absl",
        "@env//:torch",
    ],
)

cc_library(
    name = "seeds",
    srcs = ["seeds.cc"],
    hdrs = ["seeds.h"],
    deps = [
        "//common",
        "//worker/engine/models:globs",
        "//worker/engine/models:model",
        "@env//:absl",
    ],
)

cc_library(
    name = "stages",
    srcs = ["stages.cc"],
    hdrs = ["stages.h"],
    deps = [
        "//common",
        "//worker/engine/graph:call",
        "//worker/engine/graph:flow",
        "//worker/engine/schedule:pipeline",
        "@env//:absl",
    ],
)

cc_library(
    name = "batch_norm",
    srcs = ["batch_norm.cc"],
    deps = ["@env//:torch"],
    alwayslink = True,
)
