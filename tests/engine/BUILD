load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library", "cc_test")
load("//tests:defs.bzl", "TEST_COPTS")

package(default_visibility = ["//tests:__subpackages__"])

cc_test(
    name = "arithmetic_test",
    size = "small",
    srcs = ["arithmetic_test.cc"],
    copts = TEST_COPTS,
    deps = [
        "//worker/engine/data:order",
        "//worker/engine/kernels:exact_sum",
        "@env//:gtest",
    ],
)

cc_test(
    name = "fused_test",
    size = "small",
    srcs = ["fused_test.cc"],
    copts = TEST_COPTS,
    deps = [
        ":fused_cases",
        "//worker/engine/kernels:product",
        "//worker/engine/kernels:rows",
        "@env//:gtest",
        "@env//:torch",
    ],
)

cc_test(
    name = "kernels_test",
    size = "small",
    srcs = ["kernels_test.cc"],
    copts = TEST_COPTS,
    deps = [
        "//worker/engine/kernels",
        "//worker/engine/kernels:exact_sum",
        "@env//:gtest",
        "@env//:torch",
    ],
)

cc_test(
    name = "mailbox_test",
    size = "small",
    srcs = ["mailbox_test.cc"],
    copts = TEST_COPTS,
    deps = [
        "//worker/engine/comm:mailbox",
        "@env//:gtest",
        "@env//:torch",
    ],
)

cc_library(
    name = "mesh_cases",
    testonly = True,
    srcs = ["mesh_test.cc"],
    copts = TEST_COPTS,
    deps = [
        ":ranks",
        "//worker/engine/graph:call",
        "//worker/engine/kernels",
        "//worker/engine/mesh",
        "//worker/engine/mesh:ordered_scatter",
        "//worker/engine/mesh:random_stream",
        "//worker/engine/observe:measure",
        "@env//:gtest",
        "@env//:torch",
    ],
    alwayslink = True,
)

cc_test(
    name = "mesh_test",
    size = "small",
    deps = [":mesh_cases"],
)

cc_binary(
    name = "read_files",
    testonly = True,
    srcs = ["read_files.cc"],
    copts = TEST_COPTS,
    deps = [
        "//common",
        "//worker/engine/archive:import",
        "//worker/engine/files:array",
        "//worker/engine/files:npy",
        "//worker/engine/graph:flow",
    ],
)

cc_test(
    name = "schedule_test",
    size = "small",
    srcs = ["schedule_test.cc"],
    copts = TEST_COPTS,
    deps = [
        "//worker/engine/schedule",
        "//worker/engine/schedule:pipeline",
        "@env//:gtest",
    ],
)

cc_library(
    name = "convolution_cases",
    testonly = True,
    srcs = ["convolution_test.cc"],
    copts = TEST_COPTS,
    deps = [
        ":ranks",
        "//worker/engine/mesh:random",
        "//worker/engine/models:builder",
        "//worker/engine/partition",
        "@env//:gtest",
        "@env//:torch",
    ],
    alwayslink = True,
)

cc_test(
    name = "convolution_test",
    size = "small",
    deps = [":convolution_cases"],
)

cc_test(
    name = "random_test",
    size = "small",
    srcs = ["random_test.cc"],
    copts = TEST_COPTS,
    deps = [
        ":ranks",
        "//worker/engine/mesh:random",
        "@env//:gtest",
        "@env//:torch",
    ],
)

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

cc_library(
    name = "session_cases",
    testonly = True,
    srcs = ["session_test.cc"],
    copts = TEST_COPTS,
    deps = [
        ":ranks",
        "//worker/engine/kernels",
        "//worker/engine/models:modules",
        "//worker/engine/train:axes",
        "//worker/engine/train:replayer",
        "//worker/engine/train:session",
        "@env//:gtest",
        "@env//:torch",
    ],
    alwayslink = True,
)

cc_test(
    name = "session_test",
    size = "small",
    deps = [":session_cases"],
)

cc_library(
    name = "fused_cases",
    testonly = True,
    srcs = ["fused_cases.cc"],
    hdrs = ["fused_cases.h"],
    copts = TEST_COPTS,
    deps = [
        "//worker/engine/kernels",
        "//worker/engine/kernels:fused",
        "@env//:torch",
    ],
)

cc_test(
    name = "deterministic_test",
    size = "small",
    srcs = ["deterministic_test.cc"],
    copts = TEST_COPTS,
    deps = [
        ":fused_cases",
        "//worker/engine/kernels:deterministic",
        "@env//:gtest",
        "@env//:torch",
    ],
)

cc_test(
    name = "connect_test",
    size = "small",
    srcs = ["connect_test.cc"],
    copts = TEST_COPTS,
    deps = [
        "//worker/engine/comm:backends",
        "//worker/engine/comm:connect",
        "@env//:gtest",
        "@env//:torch",
    ],
)
