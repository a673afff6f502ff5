load("//tools:dist.bzl", "dist")

package(default_visibility = ["//visibility:public"])

dist(
    name = "dist",
    programs = [
        "//client:lockstep",
        "//coordinator:lockstep-coordinator",
        "//worker:lockstep-worker",
        "//worker/engine:lockstep-rank",
    ],
)

sh_binary(
    name = "lockstep",
    srcs = ["//tools:run_from_checkout.sh"],
    data = [":dist"],
)

exports_files([
    ".clang-tidy",
    "pyproject.toml",
])

filegroup(
    name = "docs",
    srcs = glob(["docs/*.md"]),
)
