load("@env//:paths.bzl", "TOOLS_PREFIX")

EXTRA_DATA = {
    "deploy_test.py": glob(
        ["deploy_*.py"],
        allow_empty = True,
        exclude = ["deploy_test.py"],
    ) + ["//deploy:files"],
    "faults_test.py": ["//tests/planted:dist"],
    "install_test.py": ["//:client_archive"],
    "scale_test.py": ["//bench:scale"],
}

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
            "firefox.py",
            "harness.py",
            "oracle.py",
            "script.py",
            "secured.py",
            "state_version_1.json",
            "state_version_2.json",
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
        ] + EXTRA_DATA.get(file, []),
        tags = ["gpu"] if file == "gpu_test.py" else [],
    )
    for file in glob(
        ["*_test.py"],
        exclude = ["real_models_test.py"],  # All of its cases are for .ci/full.
    )
]
