load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tools:cuda.bzl", "CUDA_COPTS", "linked_if_cuda")

package(default_visibility = [
    "//:__pkg__",
    "//tests:__subpackages__",
    "//worker/engine:__subpackages__",
])

cc_library(
    name = "activity",
    hdrs = ["activity.h"],
)

cc_library(
    name = "bytes",
    hdrs = ["bytes.h"],
    deps = ["@env//:torch"],
)

cc_library(
    name = "communicator",
    srcs = ["communicator.cc"],
    hdrs = ["communicator.h"],
    deps = [
        ":activity",
        ":bytes",
        ":messenger",
        ":span",
        "@env//:absl",
        "@env//:torch",
    ],
)

cc_library(
    name = "connect",
    srcs = ["connect.cc"],
    hdrs = ["connect.h"],
    local_defines = ["USE_C10D_GLOO"],
    deps = [
        ":backends",
        ":communicator",
        ":nccl_if_cuda",
        ":shared_keys",
        "//third_party:gloo_declarations",
        "@env//:torch",
        "@env//:torch_frontend",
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

cc_library(
    name = "mailbox",
    srcs = ["mailbox.cc"],
    hdrs = ["mailbox.h"],
    deps = [
        "//common/io",
        "@env//:absl",
        "@env//:torch",
    ],
)

cc_library(
    name = "messenger",
    srcs = ["messenger.cc"],
    hdrs = ["messenger.h"],
    deps = [
        ":mailbox",
        "@env//:torch",
    ],
)

cc_library(
    name = "shared_keys",
    hdrs = ["shared_keys.h"],
)

cc_library(
    name = "span",
    srcs = ["span.cc"],
    hdrs = ["span.h"],
    deps = ["@env//:torch"],
)

cc_library(
    name = "timeline",
    srcs = ["timeline.cc"],
    hdrs = ["timeline.h"],
    deps = [
        ":activity",
        ":span",
        "@env//:torch",
    ],
)

linked_if_cuda(
    name = "nccl_if_cuda",
    library = ":nccl",
)
