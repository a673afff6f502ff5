load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library", "cc_test")
load("//tests:defs.bzl", "TEST_COPTS")

package(default_visibility = [
    "//tests:__subpackages__",
    "//tools/thin:__pkg__",
])

cc_library(
    name = "cases",
    testonly = True,
    srcs = ["cases.cc"],
    hdrs = ["gpu.h"],
    copts = TEST_COPTS,
    deps = [
        "//tests/engine/basics:fused_cases",
        "//worker/engine/kernels",
        "//worker/engine/kernels:formulas",
        "@env//:gtest",
        "@env//:torch",
    ],
    alwayslink = True,
)

cc_test(
    name = "emulated_test",
    size = "small",
    # Switching between the fibers takes most of a minute on a busy machine.
    timeout = "moderate",
    srcs = [
        "emulated.cc",
        "emulation/cuda_runtime.h",
        "emulation/threads.cc",
    ],
    copts = [
        "-fno-strict-aliasing",
        # A GPU faults on a vector load from an odd address.
        "-fsanitize=alignment",
        "-fsanitize-undefined-trap-on-error",
    ],
    includes = ["emulation"],
    # A CUDA build links the real class too.
    local_defines = ["CudaKernels=EmulatedKernels"],
    deps = [
        ":cases",
        "//worker/engine/kernels:registry",
        "//worker/engine/kernels/cuda:sources",
        "@env//:absl",
    ],
)

# It fails without a GPU, so it is no test of Bazel's; `check-gpu` runs it.
cc_binary(
    name = "gpu-kernels",
    testonly = True,
    srcs = ["real.cc"],
    copts = TEST_COPTS,
    deps = [
        ":cases",
        "//worker/engine/device:gpus_cuda",
        "//worker/engine/kernels/cuda",
    ],
)
