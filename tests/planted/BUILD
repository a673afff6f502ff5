load("@rules_cc//cc:defs.bzl", "cc_binary")
load("//tests:defs.bzl", "TEST_COPTS", "headers_of")
load("//tools:dist.bzl", "dist")

package(default_visibility = ["//tests:__subpackages__"])

# The real programs, but for a rank that can compute wrongly.
dist(
    name = "dist",
    testonly = True,
    programs = [
        ":libengine.so",
        ":lockstep-rank",
        "//client:lockstep",
        "//coordinator:lockstep-coordinator",
        "//worker:lockstep-worker",
    ],
)

cc_binary(
    name = "lockstep-rank",
    testonly = True,
    srcs = [
        "faults.cc",
        ":libengine.so",
    ],
    copts = TEST_COPTS,
    linkopts = ["-Wl,-rpath,$$ORIGIN"],
    deps = [
        ":engine_headers",
        "@env//:absl",
        "@env//:protobuf",
        "@env//:torch",
    ],
)

# The whole rank program, with its `main`, from the objects that ship.
cc_binary(
    name = "libengine.so",
    testonly = True,
    linkshared = True,
    deps = ["//worker/engine:main"],
)

headers_of(
    name = "engine_headers",
    library = "//worker/engine:main",
)
