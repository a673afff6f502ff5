load("//tests:defs.bzl", "unity_test")

unity_test(
    name = "client_test",
    deps = [
        "//client",
        "//common/spec",
        "//display",
        "//tests/common:support",
        "@env//:absl",
        "@env//:protobuf",
    ],
)
