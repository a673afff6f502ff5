load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = [
    "//:__pkg__",
    "//tests:__subpackages__",
    "//worker/engine:__subpackages__",
])

cc_library(
    name = "order",
    srcs = ["order.cc"],
    hdrs = ["order.h"],
    deps = ["//worker/engine/kernels:formulas"],
)

cc_library(
    name = "samples",
    srcs = ["samples.cc"],
    hdrs = ["samples.h"],
    deps = [
        ":images",
        ":text_tokens",
        "//common",
        "//worker/engine/files:array",
        "//worker/engine/files:npy",
        "//worker/engine/kernels",
        "//worker/engine/kernels:formulas",
        "@env//:absl",
        "@env//:torch",
    ],
)

cc_library(
    name = "text_tokens",
    srcs = ["text_tokens.cc"],
    hdrs = ["text_tokens.h"],
    deps = [
        "//common",
        "//common/io",
        "//common/spec",
        "//proto:job_spec",
        "//worker/engine/files:array",
        "//worker/engine/graph:signature",
        "//worker/engine/text:documents",
        "//worker/engine/text:tokenizer",
        "@env//:absl",
    ],
)

cc_library(
    name = "augment",
    srcs = ["augment.cc"],
    hdrs = ["augment.h"],
    deps = [
        "//proto:job_spec",
        "//worker/engine/kernels:formulas",
        "@env//:torch",
    ],
)

cc_library(
    name = "decode",
    srcs = ["decode.cc"],
    hdrs = ["decode.h"],
    deps = [
        "//common",
        "@env//:absl",
        "@env//:images",
        "@env//:torch",
    ],
)

cc_library(
    name = "images",
    srcs = ["images.cc"],
    hdrs = ["images.h"],
    deps = [
        ":augment",
        ":decode",
        "//common",
        "//proto:job_spec",
        "//worker/engine/files:inputs",
        "//worker/engine/files:zip",
        "//worker/engine/kernels:formulas",
        "@env//:torch",
    ],
)
