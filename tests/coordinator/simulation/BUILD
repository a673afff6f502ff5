load("//tests:defs.bzl", "unity_test")
load("//tools:unity.bzl", "unity_library")

# Unlike other test code this is optimised, as the test spends much of its time here.
unity_library(
    name = "simulation",
    testonly = True,
    exclude = ["simulation_test.cc"],
    deps = [
        "//common/net",
        "//common/spec",
        "//coordinator/cluster",
        "//coordinator/store",
        "@env//:absl",
    ],
)

unity_test(
    name = "simulation_test",
    size = "medium",
    deps = [
        ":simulation",
        "@env//:absl",
    ],
)
