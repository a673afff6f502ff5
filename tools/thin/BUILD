load("//tools:dist.bzl", "dist")

package(default_visibility = ["//:__pkg__"])

# Only under --config=wheel does LibTorch lie outside the environments, and so outside `lib`.
_WHEEL_ONLY = select(
    {"//tools:wheel": []},
    no_match_error = "build the thin archive with --config=wheel",
)

dist(
    name = "dist",
    testonly = True,
    programs = [
        "//client:lockstep",
        "//coordinator:lockstep-coordinator",
        "//tests/dry_gpu",
        "//tests/gpu_kernels:emulated_test",
        "//tests/gpu_kernels:gpu-kernels",
        "//worker:lockstep-worker",
        "//worker/engine:lockstep-rank",
    ] + _WHEEL_ONLY,
    tags = ["manual"],
    with_libraries = True,
)

filegroup(
    name = "files",
    srcs = [
        "//:README.md",
        "//:docs",
        "//:pyproject.toml",
        "//bench:scripts",
        "//examples:jobs",
        "//python:package",
        "//tests/gpu:files",
        "//tests/system:support",
    ],
)

genrule(
    name = "archive",
    testonly = True,
    srcs = [
        "check_gpu.sh",
        "with_torch.sh",
        ":dist",
        ":files",
        "@cuda//:made",
    ],
    outs = ["lockstep-thin.tar.xz"],
    cmd = "$(location pack.sh) $@ $(RULEDIR)/dist \"$$(cat $(location @cuda//:made))\" $(locations :files)",
    tags = ["manual"],
    tools = ["pack.sh"],
)
