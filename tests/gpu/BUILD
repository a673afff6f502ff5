load("@env//:paths.bzl", "PREFIX")

# The real CUDA programs on the dry GPU. check-gpu runs the same files on a real one.
[
    sh_test(
        name = file.removesuffix(".py"),
        size = "large",
        srcs = ["run_pytest.sh"],
        args = [
            PREFIX,
            "tests/gpu/" + file,
        ],
        data = [
            file,
            "conftest.py",
            "//:pyproject.toml",
            "//bench:scripts",
            "//python:package",
            "//tests/dry_gpu",
            "//tests/dry_gpu:dist",
            "//tests/dry_gpu:planted",
            "//tests/system:shared",
        ],
    )
    for file in glob(
        ["*_test.py"],
        exclude = ["examples_test.py"],  # All of its cases are for .ci/full.
    )
]

filegroup(
    name = "files",
    srcs = glob(["*.py"]),
    visibility = ["//tools/thin:__pkg__"],
)
