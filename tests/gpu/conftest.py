"""LOCKSTEP_GPU says where these tests run: `real`, `dry` (the default) or, to rehearse, `cpu`."""

import os
import subprocess
from math import prod
from pathlib import Path

import pytest
from dry_gpu import DryGpu
from fork_server import with_forked_ranks
from harness import BUILT, Cli, read_metrics, wait_for

MODE = os.environ.get("LOCKSTEP_GPU", "dry")
# check-gpu names those of its archive. In a checkout, they are among Bazel's outputs.
PROGRAMS = Path(os.environ.get("LOCKSTEP_BIN", BUILT / "tests/dry_gpu/dist/bin"))
DRY_LIBRARY = Path(os.environ.get("DRY_GPU_LIBRARY", BUILT / "tests/dry_gpu/libcuda.so.1"))


def count_gpus():
    if MODE != "real":
        return int(os.environ.get("DRY_GPU_COUNT", "8"))
    return len(subprocess.check_output(["nvidia-smi", "--list-gpus"]).splitlines())


class GpuCli(Cli):
    """Runs jobs on the device under test. Ranks share GPUs if there are too few."""

    device = "cpu" if MODE == "cpu" else "cuda"
    # The dry GPU computes nothing, and every number that it gives is 0.
    has_values = MODE != "dry"

    def __init__(self, folder):
        super().__init__(folder)
        self.programs = PROGRAMS
        self.dry = None
        self.hosts = []
        if MODE == "dry":
            self.dry = DryGpu(DRY_LIBRARY, folder / "dry-gpu")
            self.env |= self.dry.environment | {"PYTORCH_KERNEL_CACHE_PATH": str(folder.parent)}
            # A rehearsal of check-gpu starts its ranks as the real check does.
            if "LOCKSTEP_BIN" not in os.environ:
                self.programs = with_forked_ranks(PROGRAMS, DRY_LIBRARY)

    def start_hosts(self, count, slots=1):
        """Starts workers that NCCL takes for separate hosts, as only those may share a GPU."""
        if not self.hosts:
            self.start_coordinator()
        usual = self.env
        for number in range(len(self.hosts), count):
            self.hosts.append(name := f"host-{number}")
            self.env = usual | {"NCCL_HOSTID": name, "NCCL_SOCKET_IFNAME": "lo"}
            if MODE == "real":
                self.env["CUDA_VISIBLE_DEVICES"] = str(number % count_gpus())
            self.start_worker(name, slots, device=self.device, waits=False)
        self.env = usual
        wait_for(lambda: len(self.workers()) == len(self.hosts), 300)

    def provide(self, job):
        """Starts a worker for each rank if the job has more ranks than there are GPUs."""
        compare = job.get("compare", {})
        runs = [job, compare.get("reference", {}), *compare.get("candidates", [])]
        ranks = max(prod(run.get("mesh", {}).values()) for run in runs)
        if ranks > count_gpus():
            self.start_hosts(ranks)

    def train(self, job, code=0):
        """Runs a job and returns it as JSON. Nothing is exported, and no attempt may fail."""
        self.provide(job)
        path = self.write({"max_attempts": 1} | job | {"device": self.device})
        return self.json("run", path, code=code)

    def metrics(self, job, run=0):
        text = self("metrics", job["id"], "--run", job["runs"][run]["name"]).stdout
        (self.folder / "metrics.csv").write_text(text)
        return read_metrics(self.folder)

    def assert_follows_cpu(self, job, done, tolerance):
        """Checks the first run of `done` against `job` on a CPU: each loss and the first gradient.

        An untrained model's loss hardly depends on its layers, but the gradient's norm does.
        """
        if not self.has_values:
            return
        local = GpuCli(self.folder)
        local.env["LOCKSTEP_STATE_DIR"] = str(self.folder / "state-of-cpu")
        alone = {key: job[key] for key in job if key not in ("compare", "mesh", "cuda_graphs")}
        there = local.json(
            "run", local.write(alone | {"device": "cpu", "cut": done["runs"][0]["spec"]["cut"]})
        )
        found, wanted = self.metrics(done), local.metrics(there)
        assert found["loss"] == pytest.approx(wanted["loss"], rel=tolerance)
        # Under fp16, a step that overflows has no norm.
        assert found["grad_norm"][0] == pytest.approx(
            wanted["grad_norm"][0], rel=tolerance, nan_ok=True
        )


@pytest.fixture
def cli(tmp_path):
    with GpuCli(tmp_path) as client:
        yield client
    assert client.dry is None or client.dry.findings() == []
