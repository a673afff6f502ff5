"""The short form of the coordinator's benchmark. It judges no time."""

import re
import subprocess
import sys

from harness import BUILT, ROOT


def test_simulated_workers_keep_their_leases_and_watchers_hear_of_steps():
    flags = ["--built", BUILT, "--shares", "0.02", "--seconds", "2"]
    table = subprocess.check_output([sys.executable, ROOT / "bench/scale.py", *flags], text=True)
    row = table.splitlines()[-1].strip("| ").split(" | ")
    workers, jobs, watchers, _, lost, _, _, compared, step_bytes, _ = row
    assert re.fullmatch(r"20 \(1\d\d\)", workers)
    assert jobs.startswith("200 + ")
    assert int(re.fullmatch(r"2 \((\d+)\)", watchers)[1]) > 2
    assert lost == "0"
    assert compared.startswith("2000 in ")
    # A whole step has 45,000 bytes. In so short a run, the first 20 and the database's log count.
    assert int(step_bytes) < 3000
