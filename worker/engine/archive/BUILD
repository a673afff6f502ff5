load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = [
    "//:__pkg__",
    "//tests:__subpackages__",
    "//worker/engine:__subpackages__",
])

cc_library(
    name = "admit",
    srcs = ["admit.cc"],
    hdrs = ["admit.h"],
    deps = [
        ":emitter",
        "//common",
        "//worker/engine/graph",
        "//worker/engine/kernels:formulas",
        "@env//:absl",
    ],
)

cc_library(
    name = "arithmetic",
    srcs = ["arithmetic.cc"],
    hdrs = ["arithmetic.h"],
    deps = ["@env//:torch"],
    alwayslink = True,
)

cc_library(
    name = "emitter",
    srcs = ["emitter.cc"],
    hdrs = ["emitter.h"],
    deps = [
        "//worker/engine/graph:call",
        "@env//:absl",
    ],
)

cc_library(
    name = "fuse",
    srcs = ["fuse.cc"],
    hdrs = ["fuse.h"],
    deps = [
        ":shapes",
        "//worker/engine/graph:flow",
        "//worker/engine/graph:fused",
        "//worker/engine/graph:shapes",
        "@env//:torch",
    ],
)

cc_library(
    name = "import",
    srcs = ["import.cc"],
    hdrs = ["import.h"],
    deps = [
        ":fuse",
        ":interface",
        ":layouts",
        ":mean_loss",
        ":units",
        "//common",
        "//common/io",
        "//worker/engine/graph:flow",
        "//worker/engine/models:model",
        "@env//:absl",
    ],
)

cc_library(
    name = "interface",
    srcs = ["interface.cc"],
    hdrs = ["interface.h"],
    deps = [
        ":nodes",
        ":payloads",
        "//common",
        "//worker/engine/files:zip",
        "//worker/engine/models:model",
        "@env//:absl",
    ],
)

cc_library(
    name = "layouts",
    srcs = ["layouts.cc"],
    hdrs = ["layouts.h"],
    deps = [
        ":shapes",
        "//worker/engine/graph",
        "//worker/engine/graph:flow",
        "@env//:torch",
    ],
    alwayslink = True,
)

cc_library(
    name = "mean_loss",
    srcs = ["mean_loss.cc"],
    hdrs = ["mean_loss.h"],
    deps = [
        ":emitter",
        ":shapes",
        "//worker/engine/graph",
        "//worker/engine/graph:flow",
        "@env//:torch",
    ],
)

cc_library(
    name = "nodes",
    srcs = ["nodes.cc"],
    hdrs = ["nodes.h"],
    deps = [
        ":admit",
        ":arithmetic",
        ":shapes",
        ":types",
        "//common",
        "//common/io",
        "//worker/engine/graph",
        "//worker/engine/graph:call",
        "@env//:absl",
    ],
)

cc_library(
    name = "payloads",
    srcs = ["payloads.cc"],
    hdrs = ["payloads.h"],
    deps = [
        ":types",
        "//common",
        "//worker/engine/files:zip",
        "//worker/engine/models:initial_value",
        "@env//:absl",
        "@env//:torch",
    ],
)

cc_library(
    name = "shapes",
    srcs = ["shapes.cc"],
    hdrs = ["shapes.h"],
    deps = [
        ":types",
        "//common",
        "//common/io",
        "//worker/engine/graph:call",
        "@env//:absl",
        "@env//:torch",
    ],
)

cc_library(
    name = "types",
    srcs = ["types.cc"],
    hdrs = ["types.h"],
    deps = [
        "//common",
        "//common/io",
        "@env//:absl",
        "@env//:torch",
    ],
)

cc_library(
    name = "units",
    srcs = ["units.cc"],
    hdrs = ["units.h"],
    deps = [
        ":emitter",
        "//worker/engine/graph",
        "//worker/engine/graph:flow",
        "@env//:absl",
    ],
)
