load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library", "cc_test")
load("//tests:defs.bzl", "TEST_COPTS")
load("//tools:dist.bzl", "dist")

package(default_visibility = ["//tests:__subpackages__"])

# It is optimised, unlike other test code, as it writes and checks every byte of every transfer.
cc_library(
    name = "backend",
    testonly = True,
    srcs = ["backend.cc"],
    deps = [
        "//worker/engine/comm:backends",
        "@env//:torch",
    ],
    alwayslink = True,
)

cc_test(
    name = "backend_test",
    size = "small",
    srcs = ["backend_test.cc"],
    copts = TEST_COPTS,
    deps = [
        ":backend",
        "//tests/engine:ranks",
        "@env//:gtest",
        "@env//:torch",
    ],
)

# The engine's own tests again, with nothing compiled twice.
cc_test(
    name = "training_test",
    size = "medium",
    deps = [
        ":backend",
        "//tests/engine/training:training_test.cases",
    ],
)

cc_binary(
    name = "lockstep-rank",
    testonly = True,
    deps = [
        ":backend",
        "//worker/engine:main",
    ],
)

dist(
    name = "dist",
    testonly = True,
    programs = [
        ":lockstep-rank",
        "//client:lockstep",
        "//coordinator:lockstep-coordinator",
        "//worker:lockstep-worker",
    ],
)
