load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tests:defs.bzl", "unity_test")

unity_test(
    name = "coordinator_test",
    deps = [
        ":test_support",  # keep
        "//common/spec",
        "//coordinator/cluster",
        "//coordinator/files",
        "//coordinator/store",
        "//coordinator/verdict",
        "@env//:absl",
        "@env//:protobuf",
    ],
)

cc_library(
    name = "test_support",
    testonly = True,
    hdrs = glob(["*.h"]),
    deps = [
        "//common",
        "//common/spec",
        "//coordinator/store",
        "//coordinator/verdict",
        "@env//:absl",
        "@env//:gtest",
        "@env//:protobuf",
    ],
)
