load("@env//:paths.bzl", "TOOLS_PREFIX")

# These drive the real programs, and compare them with PyTorch and Transformers.
[
    sh_test(
        name = file.removesuffix(".py"),
        size = "large",
        srcs = ["run_pytest.sh"],
        args = [
            TOOLS_PREFIX,
            "tests/system/" + file,
        ],
        data = [
            file,
            "conftest.py",
            "harness.py",
            "oracle.py",
            "script.py",
            "state_version_1.json",
            "undisturbed.py",
            "vision_oracle.py",
            "zoo.py",
            "//:dist",
            "//:docs",
            "//:pyproject.toml",
            "//examples:jobs",
            "//examples:library",
            "//python:package",
            "//tests/engine:read_files",
        ] + (["//tests/planted:dist"] if file == "faults_test.py" else []),
        tags = ["gpu"] if file == "gpu_test.py" else [],
    )
    for file in glob(
        ["*_test.py"],
        exclude = ["real_models_test.py"],  # All of its cases are for .ci/full.
    )
]
