load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tools:cuda.bzl", "CUDA_COPTS", "cuda_library")

package(default_visibility = [
    "//tests:__subpackages__",
    "//worker/engine:__subpackages__",
])

_HEADERS = [
    "cuda_kernels.h",
    "//worker/engine/kernels:device_headers",
]

cc_library(
    name = "cuda",
    srcs = [
        "cuda_kernels.h",
        "install.cc",
    ],
    copts = CUDA_COPTS,
    deps = [
        ":loops",
        ":rows",
        "//worker/engine/kernels:deterministic",
        "//worker/engine/kernels:registry",
        "@cuda//:torch",
    ],
    alwayslink = True,
)

cuda_library(
    name = "loops",
    src = "loops.cu",
    hdrs = _HEADERS,
)

cuda_library(
    name = "rows",
    src = "rows.cu",
    hdrs = _HEADERS,
)

cc_library(
    name = "sources",
    testonly = True,
    textual_hdrs = [
        "cuda_kernels.h",
        "loops.cu",
        "rows.cu",
    ],
    deps = ["//worker/engine/kernels:formulas"],
)
