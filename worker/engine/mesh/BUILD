load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = [
    "//:__pkg__",
    "//examples:__pkg__",
    "//tests:__subpackages__",
    "//worker/engine:__subpackages__",
])

cc_library(
    name = "distributed_tensor",
    srcs = [
        "distributed_tensor.cc",
        "redistribute.cc",
    ],
    hdrs = ["distributed_tensor.h"],
    deps = [
        ":mesh",
        ":moves",
        "//common/formats",
        "//worker/engine/kernels:formulas",
        "@env//:torch",
    ],
)

cc_library(
    name = "mesh",
    srcs = ["mesh.cc"],
    hdrs = ["mesh.h"],
    deps = [
        "//worker/engine/comm:connect",
        "//worker/engine/kernels:formulas",
        "@env//:absl",
    ],
)

cc_library(
    name = "moves",
    srcs = ["moves.cc"],
    hdrs = ["moves.h"],
    deps = [
        ":ordered_scatter",
        "//common/formats",
        "//worker/engine/comm:communicator",
        "//worker/engine/schedule:deal",
        "@env//:torch",
    ],
)

cc_library(
    name = "ordered_scatter",
    srcs = ["ordered_scatter.cc"],
    hdrs = ["ordered_scatter.h"],
    deps = [
        "//worker/engine/comm:communicator",
        "//worker/engine/schedule:deal",
        "@env//:torch",
    ],
)

cc_library(
    name = "random",
    srcs = ["random.cc"],
    hdrs = ["random.h"],
    deps = [
        ":distributed_tensor",
        ":random_stream",
        "@env//:torch",
    ],
)

cc_library(
    name = "random_stream",
    srcs = ["random_stream.cc"],
    hdrs = ["random_stream.h"],
    deps = [
        ":distributed_tensor",
        "//worker/engine/kernels",
        "//worker/engine/kernels:formulas",
    ],
)

cc_library(
    name = "tiles",
    srcs = ["tiles.cc"],
    hdrs = ["tiles.h"],
    deps = [
        "//worker/engine/comm:communicator",
        "//worker/engine/schedule:deal",
        "@env//:torch",
    ],
)
