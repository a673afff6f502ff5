load("@rules_cc//cc:defs.bzl", "cc_binary")

# Each folder uses only those before it: store, files, verdict, cluster, api.
cc_binary(
    name = "lockstep-coordinator",
    srcs = ["main.cc"],
    visibility = [
        "//:__pkg__",
        "//tests:__subpackages__",
        "//tools/thin:__pkg__",
    ],
    deps = [
        "//common",
        "//common/daemon",
        "//common/net",
        "//coordinator/api",
        "//third_party:health_descriptor",
    ],
)
