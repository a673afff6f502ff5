load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = [
    "//:__pkg__",
    "//tests:__subpackages__",
    "//worker/engine:__subpackages__",
])

cc_library(
    name = "documents",
    srcs = ["documents.cc"],
    hdrs = ["documents.h"],
    deps = [
        "//common",
        "//common/io",
        "@env//:absl",
        "@env//:protobuf",
    ],
)

cc_library(
    name = "merges",
    srcs = ["merges.cc"],
    hdrs = ["merges.h"],
    deps = [
        "//common",
        "//common/io",
        "@env//:absl",
    ],
)

cc_library(
    name = "pattern",
    srcs = ["pattern.cc"],
    hdrs = ["pattern.h"],
    deps = [
        "//common",
        "@env//:absl",
        "@env//:pcre2",
    ],
)

cc_library(
    name = "tokenizer",
    srcs = ["tokenizer.cc"],
    hdrs = ["tokenizer.h"],
    deps = [
        ":merges",
        ":pattern",
        "//common",
        "//common/io",
        "@env//:absl",
        "@env//:utf8proc",
    ],
)
