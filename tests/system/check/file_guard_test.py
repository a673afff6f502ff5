"""A checked script sees its own writes, and the user's files stay as they are."""

import random
import subprocess
import sys

import pytest
from harness import ROOT
from lockstep._watch.file_guard import FileGuard

INSTALL = """
import os, pathlib, shutil, sys, tempfile
from lockstep._watch.file_guard import FileGuard
FileGuard(pathlib.Path(sys.argv[1]), pathlib.Path(sys.argv[1])).install()
"""
NAMES = ["a", "link", "kept/b", "kept/deep/c", "kept", "kept/deep", "new", "new/d", "kept/e"]
ACTIONS = [
    "open({0}, 'w').write('x')",
    "open({0}, 'a').write('x')",
    "open({0}, 'r+').write('x')",
    "pathlib.Path({0}).write_bytes(b'x')",
    "os.write(os.open({0}, os.O_WRONLY | os.O_TRUNC), b'x')",
    "os.truncate({0}, 1)",
    "os.remove({0})",
    "shutil.rmtree({0})",
    "os.makedirs({0})",
    "os.replace({0}, {1})",
    "shutil.move({0}, {1})",
    "shutil.copy({0}, {1})",
    "shutil.copytree({0}, {1}, dirs_exist_ok=True)",
    "os.link({0}, {1})",
    "os.symlink(os.path.abspath({0}), {1})",
]


def contents(folder):
    def facts(path):
        return path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns, path.stat().st_mode)

    return {path: (path.is_symlink(), facts(path)) for path in folder.rglob("*")}


def run_guarded(tmp_path, source):
    folder, notes = tmp_path / "user", tmp_path / "run"
    (folder / "kept/deep").mkdir(parents=True)
    for name in NAMES[0], *NAMES[2:4]:
        (folder / name).write_text(f"the user's {name}")
    (folder / "link").symlink_to("kept/b")
    (folder / "a").chmod(0o600)
    notes.mkdir()
    before, guard = contents(folder), FileGuard(notes, notes)
    guard.make_folder()
    command = [sys.executable, "-c", INSTALL + source, notes]
    subprocess.run(command, cwd=folder, env={"PYTHONPATH": ROOT / "python"}, check=True, timeout=60)
    guard.remove_new_files()
    assert contents(folder) == before


def test_a_script_reads_what_it_wrote(tmp_path):
    source = """
read = lambda name: pathlib.Path(name).read_text()
with open("a", "a") as file: file.write("!")
assert read("a") == "the user's a!"
pathlib.Path("draft").write_text("new")
os.replace("draft", "link")
assert read("link") == "new" and not os.path.exists("draft")
shutil.rmtree("kept")
staging = tempfile.mkdtemp(dir=".")
pathlib.Path(staging, "b").write_text("staged")
os.rename(staging, "kept")
assert read("kept/b") == "staged"
"""
    run_guarded(tmp_path, source)


@pytest.mark.parametrize("seed", range(20))
def test_no_sequence_of_calls_changes_the_users_files(tmp_path, seed):
    draw = random.Random(seed)
    calls = [draw.choice(ACTIONS).format(*map(repr, draw.sample(NAMES, 2))) for _ in range(40)]
    # A folder is never copied into itself.
    calls = [c for c in calls if not any(f"('{n}', '{n}/" in c for n in NAMES)]
    run_guarded(
        tmp_path, "".join(f"try: {c}\nexcept (OSError, RecursionError): pass\n" for c in calls)
    )
