"""Measures a LoRA fine-tune of SmolLM2 beside TRL's, and the memory of a loss over many classes."""

import argparse
import csv
import json
import random
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from math import prod
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from smollm2 import LOCKSTEP, MODEL, use_checkout

MIB = 1 << 20
JOB: dict[str, Any] = {
    "seed": 0,
    "device": "cpu",
    "model": {
        "hugging_face": f"hf://{MODEL}",
        "lora": {"rank": 16, "alpha": 32},
    },
    "data": {"dataset": "chats.parquet", "sequence_length": 512, "packing": True, "truncate": True},
    "batch_size": 4,
    "micro_batch_size": 1,
    "optimizer": {"adamw": {"lr": 2e-4, "weight_decay": 0}, "clip_norm": 1},
}
OURS: dict[str, dict[str, Any]] = {
    "one rank, two threads": {"threads": 2},
    "shard: 2": {"mesh": {"shard": 2}},
}
# The number of processes. Micro-batches of more than one row make TRL slower, and no smaller.
THEIRS = {"one process, two threads": 1, "DDP on two processes": 2}


@dataclass(frozen=True)
class Result:
    # Of all steps but the first.
    targets_per_second: float
    # The sum of the training processes' peaks of resident memory.
    peak_bytes: int


def write_chats(path: Path) -> None:
    """Writes conversations of English text, in which the answers are about half of the tokens."""
    generator = random.Random(0)
    words = " ".join(topics.values()).split()

    def turn(role: str, log_words: float) -> dict[str, str]:
        count, first = (
            int(generator.lognormvariate(log_words, 0.6)),
            generator.randrange(len(words) // 2),
        )
        return {"role": role, "content": " ".join(words[first : first + count + 1])}

    chats = [[turn("user", 3), turn("assistant", 4)] for _ in range(2000)]
    pq.write_table(pa.table({"messages": chats}), path)


def call(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(done.stderr + done.stdout)
    return done.stdout


def train(program: Path, folder: Path, job: dict[str, Any]) -> tuple[Any, list[dict[str, str]]]:
    """Returns the finished run and its metrics."""
    (folder / "job.json").write_text(json.dumps(job))
    client = (program, "--state-dir", folder / "state")
    done = json.loads(call(*client, "run", folder / "job.json", "--json"))
    return done["runs"][0], list(csv.DictReader(call(*client, "metrics", done["id"]).splitlines()))


def time_ours(program: Path, folder: Path, job: dict[str, Any]) -> Result:
    run, rows = train(program, folder, job)
    targets, seconds = (
        sum(float(row[key]) for row in rows[1:]) for key in ("targets", "step_seconds")
    )
    return Result(targets / seconds, int(run["peak_memory_bytes"]) * prod(run["mesh"].values()))


def time_trl(folder: Path, job: dict[str, Any], ranks: int) -> Result:
    (folder / "job.json").write_text(json.dumps(job))
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    launcher = [*torchrun, f"--nproc-per-node={ranks}"] if ranks > 1 else []
    peer = Path(__file__).with_name("trl_peer.py")
    call(sys.executable, *launcher, peer, folder / "job.json")
    reports = [json.loads((folder / f"report-{rank}.json").read_text()) for rank in range(ranks)]
    targets, peak = (sum(one[key] for one in reports) for key in ("targets", "peak_bytes"))
    return Result(targets / reports[0]["seconds"], peak)


def compare_with_trl(program: Path, folder: Path, steps: int, repeats: int) -> None:
    write_chats(folder / "chats.parquet")
    job = JOB | {"steps": steps}
    results: dict[str, list[Result]] = {}
    for _ in range(repeats):
        for name, changes in OURS.items():
            results.setdefault(f"Lockstep, {name}", []).append(
                time_ours(program, folder, job | changes)
            )
        for name, ranks in THEIRS.items():
            results.setdefault(f"TRL, {name}", []).append(time_trl(folder, job, ranks))
    speeds = {
        name: median(one.targets_per_second for one in runs) for name, runs in results.items()
    }
    peaks = {name: median(one.peak_bytes for one in runs) for name, runs in results.items()}
    fastest = max(speed for name, speed in speeds.items() if name.startswith("TRL"))
    leanest = min(peak for name, peak in peaks.items() if name.startswith("TRL"))
    print("| Set-up | Target tokens/s | To TRL's fastest | Peak memory | To TRL's least |")
    print("|---|---|---|---|---|")
    for name, speed in speeds.items():
        memory = f"{peaks[name] / MIB:,.0f} MiB | {peaks[name] / leanest:.2f}×"
        print(f"| {name} | {speed:.0f} | {speed / fastest:.2f}× | {memory} |", flush=True)


def measure_loss(program: Path, folder: Path) -> None:
    """All else in this model is small, so what its step holds besides the head is the loss's."""
    vocabulary, length, width = 150_000, 4096, 128
    np.save(folder / "tokens.npy", np.random.default_rng(0).integers(0, vocabulary, length))
    sizes = {"vocab_size": vocabulary, "hidden_size": width, "intermediate_size": 8}
    job = {
        "device": "cpu",
        "model": {"llama": sizes | {"num_hidden_layers": 1, "num_attention_heads": 2}},
        "data": {"tokens": "tokens.npy", "sequence_length": length},
        "steps": 1,
        "batch_size": 1,
        "optimizer": {"sgd": {}, "groups": [{"match": ["*.embed_tokens.*"], "frozen": True}]},
    }
    run, _ = train(program, folder, job)
    # The embedding, the head and the head's gradient have the same size.
    beyond = int(run["peak_tensor_bytes"]) - 3 * vocabulary * width * 4
    print(
        f"With {vocabulary:,} classes and {length:,} tokens, the step holds {beyond / MIB:.0f} MiB "
        f"beyond the embedding, the head and its gradient; all logits would take "
        f"{vocabulary * length * 4 / MIB:,.0f} MiB",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lockstep", type=Path, default=LOCKSTEP)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--repeats", type=int, default=3, help="rounds of all set-ups")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        use_checkout(Path(folder))
        measure_loss(arguments.lockstep, Path(folder))
        compare_with_trl(arguments.lockstep, Path(folder), arguments.steps, arguments.repeats)


if __name__ == "__main__":
    main()
