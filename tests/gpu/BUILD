load("//tests/system:defs.bzl", "pytest_folder")

# The real CUDA programs on the dry GPU. check-gpu runs the same files on a real one.
pytest_folder(
    name = "gpu_test",
    data = glob(
        ["*.py"],
        # All of their cases are for .ci/full.
        exclude = [
            "examples_test.py",
            "scripts_test.py",
            "sizes_test.py",
        ],
    ) + [
        "//bench:scripts",
        "//python:package",
        "//tests/dry_gpu",
        "//tests/dry_gpu:dist",
        "//tests/dry_gpu:planted",
        "//tests/fork_server",
    ],
    folder = "tests/gpu",
)

filegroup(
    name = "files",
    srcs = glob(["*.py"]),
    visibility = ["//tools/thin:__pkg__"],
)
