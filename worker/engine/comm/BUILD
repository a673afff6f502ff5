load("@rules_cc//cc:defs.bzl", "cc_library")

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
    name = "communicator",
    srcs = ["communicator.cc"],
    hdrs = ["communicator.h"],
    deps = [
        ":activity",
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
    local_defines = [
        "USE_C10D_GLOO",
        "USE_C10D_NCCL",
    ],
    deps = [
        ":communicator",
        ":shared_keys",
        "//third_party:gloo_declarations",
        "@env//:torch",
        "@env//:torch_frontend",
    ] + select({
        "//tools:cuda": ["@env//:torch_cuda"],
        "//conditions:default": [],
    }),
)

cc_library(
    name = "mailbox",
    srcs = ["mailbox.cc"],
    hdrs = ["mailbox.h"],
    deps = [
        "//common:file",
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
