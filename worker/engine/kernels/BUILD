load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tools:cuda.bzl", "linked_if_cuda")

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
        ":cpu_rows",
        ":kernels_if_cuda",
        ":registry",
        "@env//:torch",
    ] + select({
        # A wheel holds its MKL within LibTorch.
        "//tools:wheel": [],
        "//conditions:default": [":blas"],
    }),
)

cc_library(
    name = "kernels",
    srcs = ["kernels.cc"],
    hdrs = ["kernels.h"],
    deps = [
        ":cpu_loops",
        ":exact_sum",
        ":formulas",
        ":kernels_if_cuda",
        ":registry",
        "//common/formats",
        "@env//:torch",
    ],
)

cc_library(
    name = "cpu_loops",
    srcs = ["cpu_loops.cc"],
    hdrs = ["cpu_loops.h"],
    copts = _VECTORISING,
    deps = [
        ":exact_sum",
        ":formulas",
        ":vectorised",
    ],
)

cc_library(
    name = "deterministic",
    srcs = ["deterministic.cc"],
    hdrs = ["deterministic.h"],
    deps = ["@env//:torch"],
)

filegroup(
    name = "device_headers",
    srcs = [
        "exact_sum.h",
        "formulas.h",
        "gpu_kernels.h",
        "rows.h",
    ],
)

cc_library(
    name = "gpu_kernels",
    hdrs = ["gpu_kernels.h"],
    deps = [":rows"],
)

cc_library(
    name = "registry",
    hdrs = ["registry.h"],
    deps = [
        ":gpu_kernels",
        "@env//:torch",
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

linked_if_cuda(
    name = "kernels_if_cuda",
    library = "//worker/engine/kernels/cuda",
)
