"""The stages of check-gpu."""

from pathlib import Path

from check import stages

# These need no real GPU.
WITHOUT_STAGE = {"check_test.py", "dry_test.py"}


def test_each_file_of_tests_has_a_stage():
    staged = {Path(word).name for command in stages("real").values() for word in command}
    files = {file.name for file in Path(__file__).parent.glob("*_test.py")}
    assert files - staged == WITHOUT_STAGE
