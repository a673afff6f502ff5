load("@env//:paths.bzl", "PREFIX")

EXTRA_DATA = {
    "deploy_test.py": glob(
        ["deploy_*.py"],
        allow_empty = True,
        exclude = ["deploy_test.py"],
    ) + ["//deploy:files"],
    "faults_test.py": ["//tests/planted:dist"],
    "install_test.py": ["//:client_archive"],
    "nccl_rules_test.py": ["//tests/nccl_rules:dist"],
    "scale_test.py": ["//bench:scale"],
}

# These drive the real programs, and compare them with PyTorch and Transformers.
[
    sh_test(
        name = file.removesuffix(".py"),
        size = "large",
        srcs = ["run_pytest.sh"],
        args = [
            PREFIX,
            "tests/system/" + file,
        ],
        data = [
            file,
            "conftest.py",
            "firefox.py",
            "harness.py",
            "oracle.py",
            "padding.py",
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
    )
    for file in glob(
        ["*_test.py"],
        exclude = ["real_models_test.py"],  # All of its cases are for .ci/full.
    )
]

# What the tests of tests/gpu import.
filegroup(
    name = "shared",
    srcs = [
        "harness.py",
        "padding.py",
        "zoo.py",
    ],
    visibility = [
        "//tests:__subpackages__",
        "//tools/thin:__pkg__",
    ],
)
