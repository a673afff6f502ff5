filegroup(
    name = "package",
    srcs = glob([
        "lockstep/**/*.py",
        "proto/**",
    ]) + [
        "MANIFEST.in",
        "lockstep/py.typed",
        "pyproject.toml",
        "setup.py",
    ],
    visibility = [
        "//tests:__subpackages__",
        "//tools/thin:__pkg__",
    ],
)
