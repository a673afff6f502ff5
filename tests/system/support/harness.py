"""Runs the real programs as a user does."""

import csv
import json
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).absolute().parents[3]
# Bazel's outputs, such as the programs that exist only for tests.
BUILT = Path(os.environ.get("LOCKSTEP_BUILT", ROOT / "bazel-bin"))
# The programs under test.
BIN = Path(os.environ.get("LOCKSTEP_BIN", BUILT / "dist/bin")).absolute()

ENDLESS = 10**8
QUIET = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}

TINY_LLAMA = {
    "vocab_size": 101,
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
SMALL_REGNET = {"depth": 4, "w_0": 8, "w_a": 8, "w_m": 2, "group_width": 8}


def tiny_job(**changes):
    """A job on tokens.npy, which every `Cli` has. A change to None removes the field."""
    job = {
        "seed": 7,
        "device": "cpu",
        "model": {"llama": TINY_LLAMA},
        "data": {"tokens": "tokens.npy", "sequence_length": 9},
        "steps": 3,
        "batch_size": 7,
        "optimizer": {"adamw": {"lr": 1e-2}},
    } | changes
    return {key: value for key, value in job.items() if value is not None}


def write_tokens(folder):
    # Each token follows from the one before it, so there is something to learn.
    np.save(folder / "tokens.npy", np.cumsum(np.random.default_rng(0).integers(1, 3, 2000)) % 101)


def sweep(values, quick):
    """Returns the cases for `parametrize`, with all but the `quick` ones marked `full`."""
    assert set(quick) <= set(values)
    return [pytest.param(one, marks=[] if one in quick else [pytest.mark.full]) for one in values]


def run_python(*arguments, timeout=None):
    """Runs Python as the docs do, so that a script can import the checkout's `lockstep`."""
    variables = os.environ | {"PYTHONPATH": str(ROOT / "python")}
    subprocess.run([sys.executable, *arguments], env=variables, check=True, timeout=timeout)


def wait_for(condition, seconds=60, pause=0.05):
    limit = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < limit, "the wait ran out"
        time.sleep(pause)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def flip_bit(path, offset):
    with open(path, "r+b") as file:
        file.seek(offset)
        (byte,) = file.read(1)
        file.seek(offset)
        file.write(bytes([byte ^ 1]))


def read_metrics(folder):
    with open(folder / "metrics.csv") as file:
        rows = list(csv.DictReader(file))
    return {key: [float(row[key]) if row[key] else None for row in rows] for key in rows[0]}


def on_meshes(job, *meshes):
    """Makes the job a comparison of one rank with each of the meshes."""
    return job | {"compare": {"candidates": [{"mesh": mesh} for mesh in meshes]}}


def assert_same_exports(cli, job):
    """Checks that all runs of a comparison, exported to `out`, have the same bits."""
    assert job["verdict"] == "IDENTICAL"
    folders = [cli.folder / "out" / run["name"] for run in job["runs"]]
    assert len({(folder / "model.safetensors").read_bytes() for folder in folders}) == 1
    assert len({run["fingerprint"] for run in job["runs"]}) == 1
    # As text, the NaNs of skipped steps are equal.
    assert len({str(read_metrics(folder)["grad_norm"]) for folder in folders}) == 1


class Cli:
    """Starts the client and the daemons in a folder of its own.

    Their processes, and the children of those, carry a mark in their environment. Entering a `with`
    block writes tokens.npy. Leaving it kills what was started, and fails if a child outlives that.
    """

    def __init__(self, folder):
        self.folder = folder
        self.env = os.environ | {"LOCKSTEP_STATE_DIR": str(folder / "state"), "MARK": str(folder)}
        self.env.pop("LOCKSTEP_COORDINATOR", None)
        self.env["LOCKSTEP_PYTHON"] = sys.executable
        self.env["PYTHONPATH"] = str(ROOT / "python")
        self.env["LOCKSTEP_CACHE"] = str(folder / "cache")
        self.programs = BIN
        self.prefix = []
        self.started = []

    def __enter__(self):
        write_tokens(self.folder)
        return self

    def __exit__(self, *error):
        self.stop()
        wait_for(lambda: not self.processes())

    def has_forked_ranks(self):
        return (self.programs / "libserver.so").exists()

    def start(self, program, *arguments, prefix=None, variables=None, **options):
        assert not ((prefix or self.prefix) and self.has_forked_ranks()), "set cli.programs = BIN"
        command = [*(prefix or self.prefix), self.programs / program, *map(str, arguments)]
        env = self.env | (variables or {})
        self.started.append(
            subprocess.Popen(command, cwd=self.folder, env=env, text=True, **options)
        )
        return self.started[-1]

    def __call__(self, *arguments, code=0, timeout=1200):
        process = self.start("lockstep", *arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        out, err = process.communicate(timeout=timeout)
        assert process.returncode == code, out + err
        return subprocess.CompletedProcess(arguments, code, out, err)

    def json(self, *arguments, code=0):
        return json.loads(self(*arguments, "--json", code=code).stdout)

    def write(self, job):
        (self.folder / "job.yaml").write_text(json.dumps(job, indent=1))
        return "job.yaml"

    def run(self, job, code=0):
        """Runs a job with `--out out`, and returns it as JSON."""
        return self.json("run", self.write(job), "--out", "out", code=code)

    def refusal(self, job):
        """Returns the error with which a bad job is refused before it queues."""
        result = self("run", self.write(job), code=2)
        assert result.stdout == ""
        assert "job j-" not in result.stderr
        return result.stderr

    def submit(self, job):
        return self("submit", self.write(job)).stdout.removesuffix("\n")

    def first_run(self, job_id):
        return self.json("status", job_id)["runs"][0]

    def await_run(self, job_id, condition, seconds=60):
        """Returns the job's first run once it meets the condition."""
        # Each look starts a client, which takes 50 ms of CPU.
        return wait_for(lambda: condition(run := self.first_run(job_id)) and run, seconds, 0.15)

    def await_training(self, job_id, attempt=1):
        """Waits until that attempt, or a later one, has finished a step."""
        start = self.await_run(job_id, lambda run: run["attempts"] >= attempt)["step"]
        return self.await_run(job_id, lambda run: run["step"] > start)

    def pid_of_rank(self, job_id, rank):
        """Returns the rank's process id in the last attempt in which it has started."""
        assert not self.has_forked_ranks(), "set cli.programs = BIN"
        pattern = rf"rank {rank}: process (\d+)"
        return int(wait_for(lambda: re.findall(pattern, self("logs", job_id).stdout))[-1])

    def events(self, job_id, kind):
        events = self.json("events", job_id)["events"]
        return [event["text"] for event in events if event["kind"] == kind]

    def checkpoints(self, job_id):
        """Returns the steps of the job's checkpoints that are not damaged."""
        listed = self.json("checkpoints", job_id).get("checkpoints", [])
        return [saved["step"] for saved in listed if "damage" not in saved]

    def start_coordinator(self, host="127.0.0.1", port=0, prefix=None, flags=(), **options):
        process = self.start(
            "lockstep-coordinator",
            "--listen",
            f"{host}:{port}",
            "--state-dir",
            "coordinator",
            *flags,
            prefix=prefix,
            stdout=subprocess.PIPE,
            **options,
        )
        self.address = process.stdout.readline().split()[-1]
        if "--http" in flags:
            self.pages = process.stdout.readline().split()[-1]
        self.env["LOCKSTEP_COORDINATOR"] = self.address
        return process

    def restart_coordinator(self, **options):
        return self.start_coordinator(*self.address.split(":"), **options)

    def workers(self):
        return {worker["name"]: worker for worker in self.json("workers").get("workers", [])}

    def start_worker(self, name, slots, prefix=None, waits=True, flags=(), device="cpu", **options):
        process = self.start(
            "lockstep-worker",
            "--coordinator",
            self.address,
            "--state-dir",
            name,
            "--name",
            name,
            "--slots",
            slots,
            "--device",
            device,
            *flags,
            prefix=prefix,
            **options,
        )
        wait_for(lambda: not waits or name in self.workers())
        return process

    def processes(self, program="lockstep"):
        """Returns the ids of the live processes that descend from this client."""
        found = []
        for entry in Path("/proc").glob("[0-9]*"):
            try:
                marked = f"MARK={self.folder}\0".encode() in (entry / "environ").read_bytes()
                if marked and (entry / "comm").read_text().startswith(program):
                    found.append(int(entry.name))
            except OSError:
                continue
        return found

    def stop(self):
        for process in reversed(self.started):
            process.kill()
            process.wait()
