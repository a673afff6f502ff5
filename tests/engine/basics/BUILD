load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tests:defs.bzl", "unity_test")

package(default_visibility = ["//tests:__subpackages__"])

# The engine's lower layers, which need no model.
unity_test(
    name = "basics_test",
    deps = [
        ":fused_cases",
        ":test_files",
        "//worker/engine/comm",
        "//worker/engine/comm:backends",
        "//worker/engine/data",
        "//worker/engine/files",
        "//worker/engine/kernels",
        "//worker/engine/kernels:deterministic",
        "//worker/engine/kernels:formulas",
        "//worker/engine/schedule",
        "//worker/engine/text",
        "@env//:absl",
        "@env//:torch",
        "@env//:zip",
    ],
)

cc_library(
    name = "fused_cases",
    testonly = True,
    hdrs = ["fused_cases.h"],
    deps = [
        "//worker/engine/kernels",
        "@env//:torch",
    ],
)

cc_library(
    name = "test_files",
    testonly = True,
    hdrs = ["test_files.h"],
    deps = [
        "//common/io",
        "//worker/engine/files",
        "@env//:absl",
        "@env//:gtest",
        "@env//:torch",
    ],
)
