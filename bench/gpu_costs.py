"""Counts what a GPU would pay for a step, under the dry GPU, and prints a table of targets.

The exit status is 1 if a job fails or the dry GPU finds a fault, but not for a missed target.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from dry_gpu import Counts, DryGpu
from launch import HERE, Failure, output_of

Job = dict[str, Any]
# The work, the figure, the target, and whether it is met.
Line = tuple[str, str, str, bool | None]

GIB = 2**30
STEP = 3
ENDLESS = 10**6


def llama(vocabulary: int, width: int, inner: int, layers: int, heads: int, shared: int) -> Job:
    sizes = {"vocab_size": vocabulary, "hidden_size": width, "intermediate_size": inner}
    counts = {
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": shared,
    }
    return sizes | counts


LLAMA_1B = llama(128256, 2048, 8192, 16, 32, 8) | {"tie_word_embeddings": True}
LLAMA_7B = llama(32000, 4096, 11008, 32, 32, 32)
LLAMA_70B = llama(128256, 8192, 28672, 80, 64, 8)


def job_of(model: Job, batch: int, length: int = 2048, **changes: Any) -> Job:
    return {
        "device": "cuda",
        "precision": "bf16",
        "model": {"llama": model},
        "data": {"tokens": "tokens.npy", "sequence_length": length},
        "steps": ENDLESS,
        "batch_size": batch,
        "optimizer": {"adamw": {}, "clip_norm": 1.0},
        "max_attempts": 1,
        "step_timeout": "1800s",
    } | changes


@dataclass
class Cluster:
    programs: Path
    folder: Path
    gpu: DryGpu
    address: str
    # Each daemon, by the file that takes its log.
    daemons: dict[Path, subprocess.Popen[str]]

    def ask(self, *arguments: str | Path) -> str:
        return output_of(self.programs / "lockstep", "--coordinator", self.address, *arguments)

    def write(self, job: Job) -> Path:
        path = self.folder / "job.json"
        path.write_text(json.dumps(job))
        return path

    def planned_bytes(self, job: Job) -> int:
        plan = json.loads(self.ask("plan", self.write(job), "--json"))
        return max(int(rank["peak_tensor_bytes"]) for rank in plan["runs"][0]["ranks"])

    def count(self, job: Job, ranks: int, last: int = STEP) -> list[Counts]:
        """Runs a job past step `last`, cancels it before it saves, and gives each rank's STEP."""
        self.gpu.forget()
        name = self.ask("submit", self.write(job)).strip()
        while len(self.gpu.counts(last)) < ranks:
            if (
                self.gpu.findings()
                or json.loads(self.ask("status", name, "--json"))["state"] == "FAILED"
            ):
                raise Failure("\n".join([*self.gpu.findings(), self.ask("status", name)]))
            for log, daemon in self.daemons.items():
                if daemon.poll() is not None:
                    raise Failure(f"{log.stem} has ended:\n{log.read_text(errors='replace')}")
            time.sleep(0.5)
        self.ask("cancel", name)
        return self.gpu.counts(STEP)


@dataclass(frozen=True)
class Built:
    programs: Path
    library: Path

    @contextmanager
    def cluster(self, hosts: int, gpus: int, watches: bool = True) -> Iterator[Cluster]:
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            np.save(folder / "tokens.npy", np.zeros(2**20, np.int32))
            gpu = DryGpu(self.library, folder / "gpu")
            settings = {"DRY_GPU_COUNT": str(gpus), "DRY_GPU_WATCH": str(int(watches))}
            daemons = {}

            def start(program: str, name: str, *flags: str) -> subprocess.Popen[str]:
                log = folder / f"{name}.log"
                daemons[log] = process = subprocess.Popen(
                    [self.programs / program, "--state-dir", folder / name, *flags],
                    env=os.environ | gpu.environment | settings | {"NCCL_HOSTID": name},
                    stdout=subprocess.PIPE,
                    stderr=stack.enter_context(open(log, "w")),
                    text=True,
                )
                stack.enter_context(process)
                stack.callback(process.terminate)
                return process

            coordinator = start("lockstep-coordinator", "coordinator", "--listen", "127.0.0.1:0")
            assert coordinator.stdout is not None
            address = coordinator.stdout.readline().split()[-1]
            for name in (f"host-{number}" for number in range(hosts)):
                start(
                    "lockstep-worker",
                    name,
                    "--name",
                    name,
                    "--coordinator",
                    address,
                    "--device",
                    "cuda",
                )
            yield Cluster(self.programs, folder, gpu, address, daemons)


def plan_line(title: str, planned: int, counts: list[Counts]) -> Line:
    reserved = max(rank["reserved_bytes"] for rank in counts)
    figure = f"{planned / GIB:.1f} GiB planned, {reserved / GIB:.1f} reserved"
    return f"{title}: memory", figure, "within 10%", abs(planned / reserved - 1) <= 0.1


def one_gpu(built: Built) -> Iterator[Line]:
    title, job = "Llama 1B, 2 × 2048 tokens", job_of(LLAMA_1B, 2)
    with built.cluster(1, 1, watches=False) as cluster:
        (step,) = counts = cluster.count(job, 1, last=STEP + 20)
        seconds = median(cluster.gpu.counts(STEP + i)[0]["host_seconds"] for i in range(20))
        yield (
            f"{title}: launches",
            f"{step['launches']:,}",
            "at most 1,100",
            step["launches"] <= 1100,
        )
        yield f"{title}: waits of the host", str(step["waits"]), "1", step["waits"] == 1
        yield f"{title}: time of the host", f"{seconds * 1000:.0f} ms", "", None
        yield plan_line(title, cluster.planned_bytes(job), counts)
        job = job_of(LLAMA_1B, 8, cuda_graphs=True)
        cluster.count(job, 1, last=STEP + 2)
        replayed = cluster.gpu.counts(STEP + 2)
        title = "Llama 1B, 8 × 2048 tokens, `cuda_graphs`"
        yield f"{title}: launches", str(replayed[0]["launches"]), "", None
        yield plan_line(title, cluster.planned_bytes(job), replayed)


def compared(built: Built) -> Iterator[Line]:
    for mesh in ({"shard": 1}, {"shard": 2}, {"replicate": 2}, {"tensor": 2}, {"pipeline": 2}):
        ((axis, ranks),) = mesh.items()
        job = job_of(LLAMA_1B, 2, mesh=mesh)
        # The slots are too few for the candidate to run beside the reference.
        with built.cluster(1, ranks) as cluster:
            plain = cluster.count(job, ranks)
            observed = cluster.count(
                job | {"compare": {"reference": {"mesh": mesh}, "candidates": [{}]}}, ranks
            )
        more, fewer = (max(rank["launches"] for rank in counts) for counts in (observed, plain))
        figure = f"{more:,} launches, {more / fewer:.2f}× a plain step's"
        yield f"Llama 1B compared, `{axis}: {ranks}`", figure, "at most 1.2×", more <= 1.2 * fewer


def hosts(built: Built) -> Iterator[Line]:
    for mesh in ({"shard": 16}, {"replicate": 4, "shard": 4}, {"replicate": 16}):
        with built.cluster(4, 4) as cluster:
            jobs = (job_of(LLAMA_1B, 16, mesh=mesh, reduction=way) for way in ("ordered", "native"))
            ours, ring = (
                sum(rank["bytes_between_hosts"] for rank in cluster.count(job, 16)) for job in jobs
            )
        title = ", ".join(f"`{axis}: {size}`" for axis, size in mesh.items())
        figure = f"{ours / GIB:.1f} GiB between hosts, {ours / ring:.2f}× a ring's"
        yield f"Llama 1B on 4 hosts, {title}", figure, "at most 1.2×", ours <= 1.2 * ring


def large(title: str, job: Job, host_count: int) -> Callable[[Built], Iterator[Line]]:
    def row(built: Built) -> Iterator[Line]:
        with built.cluster(host_count, 8) as cluster:
            counts = cluster.count(job, 8 * host_count)
            launches, waits = (max(rank[key] for rank in counts) for key in ("launches", "waits"))
            yield title, f"{launches:,} launches and {waits} wait a step", "takes steps", True
            yield plan_line(title, cluster.planned_bytes(job), counts)

    return row


ROWS = {
    "one-gpu": one_gpu,
    "compared": compared,
    "hosts": hosts,
    "7b": large("Llama 7B, `shard: 8`", job_of(LLAMA_7B, 8, 4096, mesh={"shard": 8}), 1),
    "70b": large(
        "Llama 70B, `pipeline: 4`, `shard: 2`, `tensor: 4`",
        job_of(
            LLAMA_70B,
            8,
            micro_batch_size=1,
            recompute=True,
            mesh={"pipeline": 4, "shard": 2, "tensor": 4},
        ),
        4,
    ),
}


def main() -> None:
    built = HERE.parent / "bazel-bin/tests/dry_gpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--programs", type=Path, default=built / "dist/bin", help="a CUDA build")
    parser.add_argument("--library", type=Path, default=built / "libcuda.so.1", help="the dry GPU")
    options = parser.parse_args()
    if not (options.library.is_file() and (options.programs / "lockstep").is_file()):
        parser.error("build //tests/dry_gpu:all, or give --programs and --library")
    print("| Row | Work | Figure | Target | Met |\n|---|---|---|---|---|")
    sound = True
    for name in options.rows:
        try:
            for *cells, met in ROWS[name](
                Built(options.programs.absolute(), options.library.absolute())
            ):
                verdict = "" if met is None else "Yes" if met else "No"
                print("|", " | ".join(map(str, [f"`{name}`", *cells, verdict])), "|", flush=True)
        except Failure as failure:
            print(failure, file=sys.stderr)
            print(f"| `{name}` | | Failed | | No |")
            sound = False
    sys.exit(0 if sound else 1)


if __name__ == "__main__":
    main()
