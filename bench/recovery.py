"""Times the way from a kill to the next finished step, beside a restart by torchrun."""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from typing import Any

HERE = Path(__file__).absolute().parent
WIDTH = 256
LINEAR = {"linear": {"in_features": WIDTH, "out_features": WIDTH}}
JOB = {
    "model": {"layers": [LINEAR, "relu", LINEAR]},
    "data": {"synthetic": {"samples": 4096, "shape": [WIDTH]}},
    "loss": "mse",
    "steps": 10**8,
    "batch_size": 64,
    "optimizer": {"adamw": {}},
    "mesh": {"replicate": 2},
    "checkpoint": {"every": 50},
    "device": "cpu",
}


@contextmanager
def running(*command: str | Path) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as process:
        try:
            yield process
        finally:
            process.send_signal(signal.SIGINT)


def await_line(process: subprocess.Popen[str], word: str) -> str:
    """What follows the word, in the first line of output that has it."""
    for line in process.stdout or ():
        if word in line:
            return line.split(word)[1].split()[0]
    sys.exit(f"{process.args!r} ended early")


def time_lockstep(programs: Path, folder: Path, victim: str) -> float:
    with ExitStack() as stack:
        coordinator = stack.enter_context(
            running(
                programs / "lockstep-coordinator", "--listen=127.0.0.1:0", f"--state-dir={folder}/c"
            )
        )
        address = f"--coordinator={await_line(coordinator, 'listening on')}"
        workers = [
            stack.enter_context(
                running(
                    programs / "lockstep-worker",
                    address,
                    f"--state-dir={folder}/{name}",
                    "--device=cpu",
                )
            )
            for name in ("one", "two")
        ]

        def ask(*arguments: str) -> str:
            return subprocess.check_output([programs / "lockstep", address, *arguments], text=True)

        (folder / "job.json").write_text(json.dumps(JOB))
        job = ask("submit", f"{folder}/job.json").strip()

        def wait_until(condition: Callable[[dict[str, Any]], bool]) -> None:
            limit = time.monotonic() + 120
            while not condition(json.loads(ask("status", job, "--json"))["runs"][0]):
                if time.monotonic() > limit:
                    sys.exit(ask("events", job))
                time.sleep(0.02)

        wait_until(lambda run: "checkpoint_step" in run)
        rank = int(re.findall(r"rank 1: process (\d+)", ask("logs", job))[0])
        start = time.perf_counter()
        os.kill(rank if victim == "rank" else workers[1].pid, signal.SIGKILL)
        wait_until(lambda run: run["attempts"] == 2 and run["step"] > run["checkpoint_step"])
        return time.perf_counter() - start


def time_torchrun(folder: Path) -> float:
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    options = ["--nproc-per-node=2", "--max-restarts=1"]
    with running(*launcher, *options, HERE / "recovery_peer.py", folder, str(WIDTH)) as agent:
        pid = await_line(agent, "saved")
        start = time.perf_counter()
        os.kill(int(pid), signal.SIGKILL)
        await_line(agent, "restarted")
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=Path, default=HERE.parent / "bazel-bin/dist/bin")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    trials: dict[str, Callable[[Path], float]] = {
        "Lockstep, a rank": lambda folder: time_lockstep(options.programs, folder, "rank"),
        "Lockstep, a worker": lambda folder: time_lockstep(options.programs, folder, "worker"),
        "`torchrun`, a rank": time_torchrun,
    }
    seconds: dict[str, list[float]] = {name: [] for name in trials}
    for _ in range(options.repeats):
        for name, trial in trials.items():
            with tempfile.TemporaryDirectory() as folder:
                seconds[name].append(trial(Path(folder)))
    peer = median(seconds["`torchrun`, a rank"])
    print("| Killed | To the next finished step, s (range) | Of `torchrun`'s |\n|---|---|---|")
    for name, times in seconds.items():
        spread = f"{min(times):.2f} to {max(times):.2f}"
        print(f"| {name} | {median(times):.2f} ({spread}) | {median(times) / peer:.2f} |")


if __name__ == "__main__":
    main()
