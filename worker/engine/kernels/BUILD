load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tools:cuda.bzl", "linked_if_cuda")
load("//tools:unity.bzl", "unity_library")

package(default_visibility = ["//worker/engine:internal"])

# The kernels as functions of tensors, for the CPU and through `cuda/` for the GPU.
unity_library(
    name = "kernels",
    srcs = [
        "fused.cc",
        "kernels.cc",
    ] + select({
        # A wheel holds its MKL within LibTorch.
        "//tools:wheel": [],
        "//conditions:default": ["blas.cc"],
    }),
    hdrs = [
        "fused.h",
        "kernels.h",
    ],
    linkopts = select({
        "//tools:wheel": [],
        "//conditions:default": ["-lmkl_intel_lp64"],
    }),
    deps = [
        ":cpu_loops",
        ":kernels_if_cuda",
        ":product",
        ":registry",
        "//common/formats",
        "@env//:torch",
    ],
)

# The arithmetic that the CPU's kernels and the GPU's share. It needs no LibTorch.
cc_library(
    name = "formulas",
    hdrs = [":device_headers"],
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

unity_library(
    name = "cpu_loops",
    srcs = [
        "cpu_loops.cc",
        "cpu_rows.cc",
    ],
    hdrs = [
        "cpu_loops.h",
        "vectorised.h",
    ],
    copts = [
        "-O3",
        "-fno-math-errno",
        "-fno-trapping-math",
        "-fno-strict-aliasing",
        "-fopenmp-simd",
    ],
    deps = [":formulas"],
)

cc_library(
    name = "deterministic",
    srcs = ["deterministic.cc"],
    hdrs = ["deterministic.h"],
    deps = ["@env//:torch"],
)

cc_library(
    name = "registry",
    hdrs = ["registry.h"],
    deps = [
        ":formulas",
        "@env//:torch",
    ],
)

cc_library(
    name = "product",
    srcs = ["product.cc"],
    hdrs = ["product.h"],
)

linked_if_cuda(
    name = "kernels_if_cuda",
    library = "//worker/engine/kernels/cuda",
)
