load("@rules_cc//cc:defs.bzl", "cc_binary")

package(default_visibility = ["//tests:__subpackages__"])

cc_binary(
    name = "library",
    srcs = ["library.cc"],
    deps = [
        "//worker/engine/mesh",
        "@env//:torch",
    ],
)

cc_binary(
    name = "session",
    srcs = ["session.cc"],
    deps = [
        "//worker/engine/mesh",
        "//worker/engine/models",
        "//worker/engine/train",
        "@env//:torch",
    ],
)

filegroup(
    name = "jobs",
    srcs = [
        "draw_patterns.py",
        "prepare.py",
        "quickstart.txt",
        "trainer_script.py",
    ] + glob([
        "*.yaml",
        "large/*.yaml",
        "**/config.json",
    ]),
    visibility = ["//visibility:public"],
)

# For the build in workspace/.
exports_files(["session.cc"])
