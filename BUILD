load("//tools:dist.bzl", "archive", "dist")

package(default_visibility = ["//visibility:public"])

dist(
    name = "dist",
    programs = [
        "//client:lockstep",
        "//coordinator:lockstep-coordinator",
        "//worker:lockstep-worker",
        "//worker/engine:lockstep-rank",
    ],
    with_libraries = True,
)

dist(
    name = "client_dist",
    programs = ["//client:lockstep"],
    with_libraries = True,
)

archive(
    name = "archive",
    dist = ":dist",
    extras = [
        "README.md",
        ":docs",
        "//deploy:files",
        "//examples:jobs",
    ],
    folder = "lockstep",
)

archive(
    name = "client_archive",
    dist = ":client_dist",
    folder = "lockstep-client",
)

sh_binary(
    name = "lockstep",
    srcs = ["//tools:run_from_checkout.sh"],
    data = [":dist"],
)

exports_files([
    ".clang-tidy",
    "README.md",
    "pyproject.toml",
])

filegroup(
    name = "docs",
    srcs = glob(["docs/*"]),
)
