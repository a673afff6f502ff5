load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library")
load("//tests:defs.bzl", "TEST_COPTS")

package(default_visibility = ["//tests:__subpackages__"])

cc_library(
    name = "ranks",
    testonly = True,
    hdrs = ["ranks.h"],
    deps = [
        "//common/io",
        "//worker/engine/mesh",
        "@env//:gtest",
    ],
)

cc_binary(
    name = "read_files",
    testonly = True,
    srcs = ["read_files.cc"],
    copts = TEST_COPTS,
    deps = [
        "//common",
        "//worker/engine/archive",
        "//worker/engine/files",
        "//worker/engine/graph",
        "//worker/engine/passes",
    ],
)
