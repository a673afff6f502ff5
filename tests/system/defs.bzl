"""The rule for tests that drive the real programs from Python."""

load("@env//:paths.bzl", "PREFIX")

def pytest_folder(name, folder, data):
    """Runs the cases of a folder that are not marked `full`.

    A folder is one process, as importing PyTorch and Transformers takes longer than most cases.

    Args:
      name: The target's name.
      folder: The folder's path from the repository's root.
      data: The folder's files, and the programs and other files that its tests use.
    """
    native.sh_test(
        name = name,
        size = "large",
        timeout = "eternal",
        srcs = ["//tests/system:run_pytest.sh"],
        args = [PREFIX, folder],
        data = data + ["//:pyproject.toml", "//tests/system:support"],
    )
