load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = [
    "//:__pkg__",
    "//tests:__subpackages__",
    "//worker/engine:__subpackages__",
])

cc_library(
    name = "distributed_tensor",
    srcs = ["distributed_tensor.cc"],
    hdrs = ["distributed_tensor.h"],
    deps = [
        ":mesh",
        "//worker/engine/kernels:formulas",
        "@env//:torch",
    ],
)

cc_library(
    name = "mesh",
    srcs = ["mesh.cc"],
    hdrs = ["mesh.h"],
    deps = ["//worker/engine/comm:connect"],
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
