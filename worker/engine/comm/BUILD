load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tools:cuda.bzl", "CUDA_COPTS", "linked_if_cuda")
load("//tools:unity.bzl", "unity_library")

package(default_visibility = ["//worker/engine:internal"])

# Collectives and point-to-point transfers between ranks.
unity_library(
    name = "comm",
    exclude = [
        "backends.h",
        "nccl.cc",
    ],
    local_defines = ["USE_C10D_GLOO"],
    deps = [
        ":backends",  # keep
        ":nccl_if_cuda",  # keep
        "//common/io",
        "//third_party:gloo_declarations",  # keep
        "@env//:absl",
        "@env//:torch",
        "@env//:torch_frontend",  # keep
    ],
)

cc_library(
    name = "backends",
    hdrs = ["backends.h"],
    deps = ["@env//:torch"],
)

cc_library(
    name = "nccl",
    srcs = ["nccl.cc"],
    copts = CUDA_COPTS,
    local_defines = ["USE_C10D_NCCL"],
    deps = [
        ":backends",
        "@cuda//:torch",
        "@env//:torch_frontend",
    ],
    alwayslink = True,
)

linked_if_cuda(
    name = "nccl_if_cuda",
    library = ":nccl",
)
