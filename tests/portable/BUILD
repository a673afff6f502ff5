load("@rules_cc//cc:defs.bzl", "cc_binary")
load("//tests:defs.bzl", "TEST_COPTS")

cc_binary(
    name = "libportable.so",
    testonly = True,
    srcs = ["library.cc"],
    copts = TEST_COPTS,
    linkshared = True,
    visibility = ["//tests:__subpackages__"],
    deps = [
        "//worker/engine/data",
        "//worker/engine/ops",
        "//worker/engine/portable",
        "@env//:torch",
    ],
)
