"""Measures the route through a class of Transformers: a Llama's speed, and a large model's plan."""

import argparse
import json
import os
import resource
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import transformers
import workloads
from launch import HERE, LOCKSTEP, output_of

GEMMA_27B = {
    "vocab_size": 262_208,
    "hidden_size": 5376,
    "intermediate_size": 21_504,
    "num_hidden_layers": 62,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "head_dim": 128,
    "query_pre_attn_scalar": 168,
    "sliding_window": 1024,
}


def plan_gemma(program: Path, folder: Path) -> None:
    """Must run before any other child, as the system reports the largest of them all."""
    transformers.Gemma3TextConfig(**GEMMA_27B).save_pretrained(folder / "gemma")
    workloads.random_tokens(folder / "tokens.npy", 1 << 20)
    job = workloads.language_job(256, 4096) | {
        "model": {"hugging_face": "gemma"},
        "steps": 100,
        "precision": "bf16",
        "optimizer": {"adamw": {}},
        "mesh": {"shard": 16, "tensor": 8},
    }
    (folder / "gemma.json").write_text(json.dumps(job))
    for name in ("first", "second"):
        start = time.monotonic()
        plan = json.loads(output_of(program, "plan", folder / "gemma.json", "--json"))
        seconds = time.monotonic() - start
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
        print(
            f"The {name} plan of {int(plan['runs'][0]['parameters']) / 1e9:.1f} billion parameters "
            f"took {seconds:.1f} s; the largest process so far had {peak:.0f} MiB",
            flush=True,
        )


def compare_llamas(program: Path, folder: Path, repeats: int) -> None:
    config = transformers.LlamaConfig(**workloads.MODEL)
    job = workloads.random_language_model(folder, config, workloads.BATCH, workloads.LENGTH)
    job |= {"seed": 0, "steps": 24, "optimizer": {"adamw": {}}, "device": "cpu"}
    figures = ("median_step_seconds", "peak_tensor_bytes", "peak_memory_bytes")
    print("| Mesh | Step time | Peak of tensors | Peak resident memory |\n|---|---|---|---|")
    for mesh in ({}, {"shard": 2}, {"tensor": 2}):
        ratios = []
        for _ in range(repeats):
            runs = []
            for changes in ({}, {"implementation": "transformers"}):
                path = folder / "llama.json"
                path.write_text(json.dumps(job | {"mesh": mesh, "model": job["model"] | changes}))
                printed = output_of(program, "--state-dir", folder / "state", "run", path, "--json")
                runs.append(json.loads(printed)["runs"][0])
            ratios.append([float(runs[1][key]) / float(runs[0][key]) for key in figures])
        cells = " | ".join(f"{median(column):.3f}×" for column in zip(*ratios, strict=True))
        print(f"| {json.dumps(mesh)} | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lockstep", type=Path, default=LOCKSTEP)
    parser.add_argument("--repeats", type=int, default=5, help="pairs of runs for each mesh")
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["LOCKSTEP_CACHE"] = f"{folder}/cache"
        os.environ["LOCKSTEP_PYTHON"] = sys.executable
        os.environ["PYTHONPATH"] = str(HERE.parent / "python")
        plan_gemma(arguments.lockstep, Path(folder))
        compare_llamas(arguments.lockstep, Path(folder), arguments.repeats)


if __name__ == "__main__":
    main()
