"""Runs one job once, in Lockstep or in PyTorch, each time in new processes."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from math import prod
from pathlib import Path
from statistics import median

HERE = Path(__file__).absolute().parent
LOCKSTEP = HERE.parent / "bazel-bin/dist/bin/lockstep"
WARM_UP_STEPS = 2


class Failure(Exception):
    """A program failed, or two runs did not train alike."""

    @property
    def summary(self) -> str:
        """The first exception that a traceback in the message names, or else the first line."""
        found = re.search(r"\w+(Error|Exception|Unsupported|Failed): .*", str(self))
        return (found[0] if found else str(self).splitlines()[0])[:200]


@dataclass(frozen=True)
class Timing:
    seconds: list[float]
    losses: list[float]
    peak_bytes: int
    # From the launch: to the command's exit for Lockstep, to the last step's end for PyTorch.
    wall_seconds: float

    @property
    def step_seconds(self) -> float:
        return median(self.seconds[WARM_UP_STEPS:])


def output_of(*command: str | Path, environment: dict[str, str] | None = None) -> str:
    result = subprocess.run(command, capture_output=True, text=True, check=False, env=environment)
    if result.returncode != 0:
        # With --json, the client gives a failed job's error on its standard output.
        printed = result.stderr + result.stdout
        raise Failure(f"{command[0]} ended with status {result.returncode}\n{printed}")
    return result.stdout


def time_lockstep(program: Path, job: Path) -> Timing:
    with tempfile.TemporaryDirectory() as state:
        start = time.monotonic()
        printed = output_of(program, "--state-dir", state, "run", job, "--json")
        wall_seconds = time.monotonic() - start
        done = json.loads(printed)
        metrics = output_of(program, "--state-dir", state, "metrics", done["id"])
    rows = list(csv.DictReader(metrics.splitlines()))
    seconds, losses = ([float(row[key]) for row in rows] for key in ("step_seconds", "loss"))
    return Timing(seconds, losses, int(done["runs"][0]["peak_memory_bytes"]), wall_seconds)


def time_pytorch(job: Path, mode: str) -> Timing:
    """`mode` is "eager" or "compiled". Inductor's cache lasts from one call to the next."""
    defaults = {
        "CXX": shutil.which("x86_64-conda-linux-gnu-g++") or "g++",
        # A pool of compiler processes would start up beside the timed steps.
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        # Use the processor's vector instructions without a trial program for each set of them.
        "TORCHINDUCTOR_VEC_ISA_OK": "1",
    }
    ranks = prod(json.loads(job.read_text()).get("mesh", {}).values())
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    start = time.monotonic()
    printed = output_of(
        sys.executable,
        *torchrun,
        f"--nproc-per-node={ranks}",
        HERE / "peer.py",
        job,
        mode,
        environment=defaults | dict(os.environ),
    )
    report = json.loads(next(line for line in printed.splitlines() if line.startswith('{"')))
    return Timing(report["seconds"], report["losses"], report["peak_bytes"], report["end"] - start)
