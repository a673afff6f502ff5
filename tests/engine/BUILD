load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library", "cc_test")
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
        "//worker/engine/data",
        "//worker/engine/files",
        "//worker/engine/graph",
        "//worker/engine/passes",
    ],
)

cc_binary(
    name = "tokenise",
    testonly = True,
    srcs = ["tokenise.cc"],
    copts = TEST_COPTS,
    deps = [
        "//common",
        "//common/io",
        "//worker/engine/text",
    ],
)

cc_test(
    name = "released_headers_test",
    size = "small",
    srcs = ["released_headers_test.cc"],
    copts = TEST_COPTS,
    deps = [
        "//worker/engine/mesh",
        "//worker/engine/mesh:distributed_tensor",
        "//worker/engine/mesh:moves",
        "//worker/engine/mesh:random",
        "//worker/engine/mesh:tiles",
        "//worker/engine/models:modules",
        "//worker/engine/train:axes",
        "//worker/engine/train:session",
        "@env//:gtest",
    ],
)
