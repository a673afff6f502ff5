load("@rules_cc//cc:defs.bzl", "cc_binary")
load("//tests:defs.bzl", "TEST_COPTS")
load("//tools:dist.bzl", "dist")

package(default_visibility = ["//tests:__subpackages__"])

# The real programs, but for a rank that can compute wrongly.
dist(
    name = "dist",
    testonly = True,
    programs = [
        ":lockstep-rank",
        "//client:lockstep",
        "//coordinator:lockstep-coordinator",
        "//worker:lockstep-worker",
    ],
)

cc_binary(
    name = "lockstep-rank",
    testonly = True,
    srcs = ["faults.cc"],
    additional_linker_inputs = [":wraps"],
    copts = TEST_COPTS,
    linkopts = ["-Wl,@$(location :wraps)"],
    deps = [
        "//worker/engine:main",
        "//worker/engine/job",
        "//worker/engine/models",
        "//worker/engine/train",
        "@env//:torch",
    ],
)

genrule(
    name = "wraps",
    srcs = ["faults.cc"],
    outs = ["wraps.txt"],
    cmd = "grep -o '_ZN[A-Za-z0-9_]*' $< | sed 's/^/--wrap=/' > $@",
)
