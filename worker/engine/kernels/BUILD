load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tools:cuda.bzl", "linked_if_cuda")
load("//tools:unity.bzl", "LOOP_COPTS", "unity_library")

package(default_visibility = ["//worker/engine:internal"])

# The kernels as functions of tensors, for the CPU and through `cuda/` for the GPU.
unity_library(
    name = "kernels",
    srcs = [
        "fused.cc",
        "kernels.cc",
        "routed_rows.cc",
    ],
    hdrs = [
        "fused.h",
        "kernels.h",
        "routed_rows.h",
        "row_launch.h",
    ],
    deps = [
        ":cpu_loops",
        ":kernels_if_cuda",
        ":parallel",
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
        "lanes.h",
        "vectorised.h",
    ],
    copts = LOOP_COPTS,
    deps = [":formulas"],
)

cc_library(
    name = "deterministic",
    srcs = ["deterministic.cc"],
    hdrs = ["deterministic.h"],
    deps = ["@env//:torch"],
)

cc_library(
    name = "parallel",
    hdrs = ["parallel.h"],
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

linked_if_cuda(
    name = "kernels_if_cuda",
    library = "//worker/engine/kernels/cuda",
)
