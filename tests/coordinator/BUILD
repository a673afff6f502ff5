load("@rules_cc//cc:defs.bzl", "cc_test")
load("//tests:defs.bzl", "TEST_COPTS")

package(default_visibility = ["//tests:__subpackages__"])

cc_test(
    name = "decisions_test",
    size = "small",
    srcs = ["decisions_test.cc"],
    copts = TEST_COPTS,
    deps = [
        "//coordinator:placement",
        "//coordinator:verdict",
        "@env//:gtest",
    ],
)
