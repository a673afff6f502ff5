load("@rules_cc//cc:defs.bzl", "cc_library", "cc_test")
load("//tests:defs.bzl", "TEST_COPTS")

package(default_visibility = ["//tests:__subpackages__"])

cc_test(
    name = "decisions_test",
    size = "small",
    srcs = ["decisions_test.cc"],
    copts = TEST_COPTS,
    deps = [
        "//common/spec",
        "//coordinator/cluster",
        "//coordinator/verdict",
        "@env//:gtest",
    ],
)

cc_test(
    name = "scheduler_test",
    size = "small",
    srcs = ["scheduler_test.cc"],
    copts = TEST_COPTS,
    deps = [
        "//common/spec",
        "//coordinator/cluster",
        "@env//:absl",
        "@env//:gtest",
    ],
)

cc_library(
    name = "simulated_premises",
    testonly = True,
    hdrs = ["simulated_premises.h"],
    deps = [
        "//coordinator/cluster",
        "@env//:absl",
    ],
)

cc_library(
    name = "simulation",
    testonly = True,
    srcs = ["simulation.cc"],
    hdrs = ["simulation.h"],
    deps = [
        ":simulated_premises",
        "//common/net",
        "//common/spec",
        "//coordinator/cluster",
        "//coordinator/store",
    ],
)

cc_test(
    name = "simulation_test",
    size = "medium",
    srcs = ["simulation_test.cc"],
    copts = TEST_COPTS,
    deps = [
        ":simulation",
        "//coordinator/store",
        "@env//:absl",
        "@env//:gtest",
    ],
)
