load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = [
    "//:__pkg__",
    "//tests:__subpackages__",
    "//worker/engine:__subpackages__",
])

cc_library(
    name = "attention",
    srcs = ["attention.cc"],
    hdrs = ["attention.h"],
    deps = [
        ":operators",
        ":signature",
        "@env//:torch",
    ],
    alwayslink = True,
)

cc_library(
    name = "autocast",
    srcs = ["autocast.cc"],
    hdrs = ["autocast.h"],
    deps = [
        ":graph",
        "@env//:torch",
    ],
)

cc_library(
    name = "call",
    srcs = ["call.cc"],
    hdrs = ["call.h"],
    deps = [
        ":attention",
        ":autocast",
        ":graph",
        ":operators",
        "//common",
        "//worker/engine/mesh:tiles",
        "@env//:absl",
        "@env//:torch",
    ],
)

cc_library(
    name = "flow",
    srcs = ["flow.cc"],
    hdrs = ["flow.h"],
    deps = [":graph"],
)

cc_library(
    name = "fused",
    srcs = ["fused.cc"],
    deps = [
        "//worker/engine/kernels:fused",
        "@env//:torch",
    ],
    alwayslink = True,
)

cc_library(
    name = "gpu_limits",
    srcs = ["gpu_limits.cc"],
    hdrs = ["gpu_limits.h"],
    deps = [":call"],
)

cc_library(
    name = "graph",
    srcs = ["graph.cc"],
    hdrs = ["graph.h"],
    deps = [
        ":signature",
        "//worker/engine/mesh:moves",
        "@env//:absl",
        "@env//:torch",
    ],
)

cc_library(
    name = "operators",
    srcs = ["operators.cc"],
    hdrs = ["operators.h"],
    deps = [
        "//worker/engine/kernels",
        "//worker/engine/mesh:random",
        "@env//:torch",
    ],
    alwayslink = True,
)

cc_library(
    name = "shapes",
    srcs = ["shapes.cc"],
    hdrs = ["shapes.h"],
    deps = [
        ":call",
        "@env//:torch",
    ],
)

cc_library(
    name = "signature",
    hdrs = ["signature.h"],
    deps = ["@env//:torch"],
)
