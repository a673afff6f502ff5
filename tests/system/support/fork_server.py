"""Programs whose ranks start in milliseconds. tests/fork_server/protocol.h says how."""

import atexit
import functools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from harness import BIN, BUILT


@functools.cache
def with_forked_ranks(programs=BIN, *preloaded):
    """Returns a folder with copies of `programs`, whose ranks are forks of one process.

    Such a rank is no child of its worker, so it does not suit a test that looks at a rank's process
    or that gives the worker limits or namespaces. `preloaded` is what the test puts in LD_PRELOAD.
    """
    folder = Path(tempfile.mkdtemp(prefix="lockstep-forked-"))
    atexit.register(shutil.rmtree, folder)
    (folder / "lib").symlink_to((programs / "lockstep").resolve().parents[1] / "lib")
    copies = folder / "bin"
    copies.mkdir()
    for name in ("lockstep", "lockstep-coordinator", "lockstep-worker"):
        shutil.copy(programs / name, copies)
    shutil.copy(BUILT / "tests/fork_server/stub", copies / "lockstep-rank")
    shutil.copy(BUILT / "tests/fork_server/libserver.so", copies)
    server = subprocess.Popen(
        [programs / "lockstep-rank"],
        cwd=copies,
        env=os.environ | {"LD_PRELOAD": ":".join(["./libserver.so", *map(str, preloaded)])},
        stdout=subprocess.PIPE,
    )
    atexit.register(server.kill)
    assert server.stdout.readline() == b"ready\n"
    return copies
