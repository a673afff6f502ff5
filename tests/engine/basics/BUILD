load("@rules_cc//cc:defs.bzl", "cc_library", "cc_test")
load("//tests:defs.bzl", "TEST_COPTS")

package(default_visibility = ["//tests:__subpackages__"])

cc_test(
    name = "arithmetic_test",
    size = "small",
    srcs = ["arithmetic_test.cc"],
    copts = TEST_COPTS,
    deps = [
        "//worker/engine/data",
        "//worker/engine/kernels:formulas",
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
        "//worker/engine/kernels:formulas",
        "//worker/engine/kernels:product",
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
        "//worker/engine/kernels:formulas",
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
        "//worker/engine/comm",
        "@env//:gtest",
        "@env//:torch",
    ],
)

cc_test(
    name = "schedule_test",
    size = "small",
    srcs = ["schedule_test.cc"],
    copts = TEST_COPTS,
    deps = [
        "//worker/engine/schedule",
        "@env//:gtest",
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
        "//worker/engine/comm",
        "//worker/engine/comm:backends",
        "@env//:gtest",
        "@env//:torch",
    ],
)

cc_library(
    name = "fused_cases",
    testonly = True,
    srcs = ["fused_cases.cc"],
    hdrs = ["fused_cases.h"],
    copts = TEST_COPTS,
    deps = [
        "//worker/engine/kernels",
        "@env//:torch",
    ],
)
