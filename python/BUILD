filegroup(
    name = "package",
    srcs = glob([
        "lockstep/**/*.py",
        "proto/**",
    ]) + [
        "MANIFEST.in",
        "lockstep/_foreign_keys.yaml",
        "lockstep/py.typed",
        "pyproject.toml",
        "setup.py",
    ],
    visibility = [
        "//tests:__subpackages__",
        "//tools/thin:__pkg__",
    ],
)
