load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tools:cuda.bzl", "cuda_library")

package(default_visibility = [
    "//:__pkg__",
    "//tests:__subpackages__",
    "//worker/engine:__subpackages__",
])

_VECTORISING = [
    "-O3",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fno-strict-aliasing",
    "-fopenmp-simd",
]

cc_library(
    name = "blas",
    srcs = ["blas.cc"],
    linkopts = ["-lmkl_intel_lp64"],
    deps = [
        ":product",
        "@env//:torch",
    ],
    alwayslink = True,
)

cc_library(
    name = "cpu_rows",
    srcs = ["cpu_rows.cc"],
    copts = _VECTORISING,
    deps = [
        ":rows",
        ":vectorised",
    ],
)

cc_library(
    name = "exact_sum",
    hdrs = ["exact_sum.h"],
    deps = [":formulas"],
)

cc_library(
    name = "formulas",
    hdrs = ["formulas.h"],
)

cc_library(
    name = "fused",
    srcs = ["fused.cc"],
    hdrs = ["fused.h"],
    deps = [
        ":blas",
        ":cpu_rows",
        ":rows",
        "@env//:torch",
    ] + select({
        "//tools:cuda": [":cuda_rows"],
        "//conditions:default": [],
    }),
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
    copts = _VECTORISING,
    deps = [
        ":exact_sum",
        ":loops",
        ":vectorised",
    ],
)

cuda_library(
    name = "cuda_loops",
    src = "cuda_loops.cu",
    hdrs = [
        "exact_sum.h",
        "formulas.h",
        "loops.h",
    ],
)

cc_library(
    name = "product",
    srcs = ["product.cc"],
    hdrs = ["product.h"],
)

cc_library(
    name = "rows",
    hdrs = ["rows.h"],
    deps = [":formulas"],
)

cc_library(
    name = "vectorised",
    hdrs = ["vectorised.h"],
)

cuda_library(
    name = "cuda_rows",
    src = "cuda_rows.cu",
    hdrs = [
        "formulas.h",
        "rows.h",
    ],
)
