load(":defs.bzl", "pytest_folder")

# What the tests of each folder use, besides the programs that ship.
FOLDERS = {
    "axes": [
        "//python:package",
        "//tests/nccl_rules:dist",
        "//tests/planted:dist",
    ],
    "check": [
        "//examples:jobs",
        "//python:package",
    ],
    "classes": [
        "//examples:jobs",
        "//python:package",
    ],
    "datasets": ["//python:package"],
    "deploy": [
        "//:client_archive",
        "//common/formats:model_folder.cc",
        "//deploy:files",
        "//python:package",
    ],
    # No other target may read the documentation, so that a change of it reruns only this one.
    "docs": [
        "//:README.md",
        "//:docs",
        "//examples:jobs",
        "//python:package",
    ],
    "models": [
        "//examples:jobs",
        "//python:package",
        "//tests/engine:read_files",
        "//tests/engine:tokenise",
    ],
    "numerics": [
        "//examples:jobs",
        "//examples:library",
        "//examples:session",
        "//python:package",
        "//tests/nccl_rules:dist",
        "//tests/planted:dist",
    ],
    "portable": [
        "//python:package",
        "//tests/portable:libportable.so",
    ],
    "recovery": [
        "//bench:seaweed.py",
        "//python:package",
    ],
    "released": ["//python:package"],
    "service": ["//bench:scale"],
    "tuning": [
        "//examples:jobs",
        "//python:package",
    ],
    "steering": [
        "//bench:seaweed.py",
        "//python:package",
    ],
}

[
    pytest_folder(
        name = folder + "_test",
        data = data + glob(
            [folder + "/**"],
            exclude = ["**/__pycache__/**"],
        ) + [
            "conftest.py",
            "//:dist",
            "//tests/fork_server",
        ],
        folder = "tests/system/" + folder,
    )
    for folder, data in FOLDERS.items()
]

filegroup(
    name = "support",
    srcs = glob(["support/**/*.py"]),
    visibility = [
        "//tests:__subpackages__",
        "//tools/thin:__pkg__",
    ],
)

exports_files(["run_pytest.sh"])
