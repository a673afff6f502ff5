load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tools:cuda.bzl", "cuda_library")

package(default_visibility = [
    "//:__pkg__",
    "//tests:__subpackages__",
    "//worker/engine:__subpackages__",
])

cc_library(
    name = "formulas",
    hdrs = ["formulas.h"],
)

cc_library(
    name = "kernels",
    srcs = ["kernels.cc"],
    hdrs = ["kernels.h"],
    deps = [
        ":cpu_loops",
        ":formulas",
        ":loops",
        "@env//:torch",
    ] + select({
        "//tools:cuda": [":cuda_loops"],
        "//conditions:default": [],
    }),
)

cc_library(
    name = "loops",
    hdrs = ["loops.h"],
    deps = [":formulas"],
)

cc_library(
    name = "cpu_loops",
    srcs = ["cpu_loops.cc"],
    copts = [
        "-O3",
        "-fno-math-errno",
        "-fno-trapping-math",
        "-fno-strict-aliasing",
    ],
    deps = [":loops"],
)

cuda_library(
    name = "cuda_loops",
    src = "cuda_loops.cu",
    hdrs = [
        "formulas.h",
        "loops.h",
    ],
)
