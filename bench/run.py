"""Times Lockstep beside PyTorch's DDP and FSDP2, on the same weights and batches, in turns."""

import argparse
import csv
import json
import math
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import torch
import transformers

HERE = Path(__file__).absolute().parent
MODEL = {
    "vocab_size": 4096,
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
}
BATCH, LENGTH, RANKS, WARM_UP_STEPS = 8, 128, 2, 3


@dataclass
class Timing:
    seconds: list[float]
    losses: list[float]
    peak_bytes: int

    @property
    def milliseconds(self) -> float:
        return 1000 * median(self.seconds[WARM_UP_STEPS:])


def write_job(folder: Path, steps: int) -> Path:
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**MODEL)).save_pretrained(
        folder / "model"
    )
    np.save(
        folder / "tokens.npy", np.random.default_rng(0).integers(512, size=steps * BATCH * LENGTH)
    )
    job = {
        "model": {"hugging_face": "model"},
        "data": {"tokens": "tokens.npy", "sequence_length": LENGTH, "shuffle": False},
        "steps": steps,
        "batch_size": BATCH,
        "optimizer": {"adamw": {"lr": 3e-4}},
        "threads": 1,
        "device": "cpu",
    }
    (folder / "job.json").write_text(json.dumps(job))
    return folder / "job.json"


def output_of(*command: str | Path) -> str:
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        sys.exit(f"{command[0]} failed:\n{result.stderr}")
    return result.stdout


def time_lockstep(program: Path, job: Path, axis: str) -> Timing:
    command: list[str | Path] = [program, "--state-dir", job.parent / "state"]
    done = json.loads(output_of(*command, "run", job, "--json", "--set", f"mesh.{axis}={RANKS}"))
    rows = list(csv.DictReader(output_of(*command, "metrics", done["id"]).splitlines()))
    seconds, losses = ([float(row[key]) for row in rows] for key in ("step_seconds", "loss"))
    return Timing(seconds, losses, int(done["runs"][0]["peak_memory_bytes"]))


def time_pytorch(job: Path, kind: str) -> Timing:
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    printed = output_of(*launcher, f"--nproc-per-node={RANKS}", HERE / "peer.py", kind, job)
    return Timing(**json.loads(printed.splitlines()[-1]))


def compare(ours: Callable[[], Timing], theirs: Callable[[], Timing], repeats: int) -> list[str]:
    pairs = [(ours(), theirs()) for _ in range(repeats)]
    for one, other in pairs:
        if not math.isclose(one.losses[-1], other.losses[-1], rel_tol=1e-4):
            sys.exit(f"the two did not train alike: losses {one.losses[-1]}, {other.losses[-1]}")
    gains = [other.milliseconds / one.milliseconds for one, other in pairs]
    sides = list(zip(*pairs, strict=True))
    return [
        " / ".join(f"{median(run.milliseconds for run in side):.0f}" for side in sides),
        f"{median(gains):.2f}× ({min(gains):.2f} to {max(gains):.2f})",
        " / ".join(f"{median(run.peak_bytes for run in side) / 2**20:.0f}" for side in sides),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--lockstep", type=Path, default=HERE.parent / "bazel-bin/dist/bin/lockstep"
    )
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    if options.repeats < 1 or options.steps <= WARM_UP_STEPS:
        parser.error(f"give at least 1 repeat and more than {WARM_UP_STEPS} steps")
    with tempfile.TemporaryDirectory() as folder:
        job = write_job(Path(folder), options.steps)
        print("| Lockstep / PyTorch | Step, ms | Throughput (range) | Peak memory a rank, MiB |")
        print("|---|---|---|---|")
        for axis, peer in (("replicate", "ddp"), ("shard", "fsdp2")):
            cells = compare(
                partial(time_lockstep, options.lockstep, job, axis),
                partial(time_pytorch, job, peer),
                options.repeats,
            )
            print(f"| `{axis}: {RANKS}` / {peer.upper()} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
