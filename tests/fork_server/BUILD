load("@rules_cc//cc:defs.bzl", "cc_binary")

filegroup(
    name = "fork_server",
    testonly = True,
    srcs = [
        ":libserver.so",
        ":stub",
    ],
    visibility = ["//tests:__subpackages__"],
)

cc_binary(
    name = "libserver.so",
    testonly = True,
    srcs = [
        "protocol.h",
        "server.cc",
    ],
    linkopts = ["-ldl"],
    linkshared = True,
)

cc_binary(
    name = "stub",
    testonly = True,
    srcs = [
        "protocol.h",
        "stub.cc",
    ],
)
