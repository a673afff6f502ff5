"""Prints a rank's peak memory under DDP and ZeRO 1, 2 and 3, with and without recompute."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from launch import HERE, output_of
from workloads import LENGTH, MODEL

MIB = 2**20
LAYERS = 24
SHARDINGS = {"DDP": None, "ZeRO 1": "optimizer", "ZeRO 2": "gradients", "ZeRO 3": "parameters"}


def measure(program: Path, folder: Path, ranks: int, sharding: str | None) -> list[str]:
    job: dict[str, Any] = {
        "model": {"llama": MODEL | {"num_hidden_layers": LAYERS}},
        "data": {"tokens": "tokens.npy", "sequence_length": LENGTH},
        "steps": 2,
        "batch_size": 2 * ranks,
        "optimizer": {"adamw": {}},
        "device": "cpu",
        "mesh": {"shard" if sharding else "replicate": ranks},
    } | ({"sharding": sharding} if sharding else {})

    def ask(command: str, **changes: Any) -> Any:
        (folder / "job.json").write_text(json.dumps(job | changes))
        printed = output_of(
            program, "--state-dir", folder / "state", command, folder / "job.json", "--json"
        )
        return json.loads(printed)["runs"][0]

    runs = [ask("run", recompute=recomputes) for recomputes in (False, True)]
    # With two tokens a sample there are next to no activations, which leaves the model's state.
    state = int(ask("run", data=job["data"] | {"sequence_length": 2})["peak_tensor_bytes"])
    whole = 16 * int(ask("plan")["parameters"])
    return [
        *(
            " / ".join(f"{int(run[key]) / MIB:.0f}" for run in runs)
            for key in ("peak_tensor_bytes", "peak_memory_bytes")
        ),
        f"{state / MIB:.0f} ({state / whole:.3f})",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--lockstep", type=Path, default=HERE.parent / "bazel-bin/dist/bin/lockstep"
    )
    program = parser.parse_args().lockstep
    print("| Ranks | Kind | Tensors, plain / recomputed | Resident, likewise | State (share) |")
    print("|---|---|---|---|---|")
    for ranks in (1, 2, 4):
        for kind, sharding in SHARDINGS.items():
            with tempfile.TemporaryDirectory() as folder:
                np.save(Path(folder) / "tokens.npy", np.arange(16 * LENGTH))
                cells = measure(program, Path(folder), ranks, sharding)
            print(f"| {ranks} | {kind} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
