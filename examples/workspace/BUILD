load("@rules_cc//cc:defs.bzl", "cc_binary")

cc_binary(
    name = "train",
    srcs = ["@lockstep//examples:session.cc"],
    deps = [
        "@env//:torch",
        "@lockstep//worker/engine/mesh",
        "@lockstep//worker/engine/models",
        "@lockstep//worker/engine/train",
    ],
)
