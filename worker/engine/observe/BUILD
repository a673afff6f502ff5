load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = [
    "//:__pkg__",
    "//tests:__subpackages__",
    "//worker/engine:__subpackages__",
])

cc_library(
    name = "measure",
    srcs = ["measure.cc"],
    hdrs = ["measure.h"],
    deps = [
        "//worker/engine/kernels",
        "//worker/engine/kernels:exact_sum",
        "//worker/engine/mesh:distributed_tensor",
        "@env//:torch",
    ],
)

cc_library(
    name = "observer",
    srcs = ["observer.cc"],
    hdrs = ["observer.h"],
    deps = [
        ":measure",
        "//common/formats",
        "//proto:report",
        "//worker/engine/kernels",
        "@env//:torch",
    ],
)
