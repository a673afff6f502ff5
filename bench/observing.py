"""Times the steps of the main benchmark with a comparison's fingerprints, and with audits."""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import median

from launch import HERE, output_of
from workloads import RANKS, llama, write_job

SETTINGS = {
    "Nothing": [],
    "Fingerprints": [
        f"--set=compare={{reference: {{mesh: {{shard: {RANKS}}}}}, candidates: [{{}}]}}"
    ],
    "An audit of every step": ["--set=audit.every=1"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--lockstep", type=Path, default=HERE.parent / "bazel-bin/dist/bin/lockstep"
    )
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    seconds: dict[str, list[float]] = {name: [] for name in SETTINGS}
    with tempfile.TemporaryDirectory() as folder:
        job = write_job(llama, Path(folder), "job", steps=10)
        command = [options.lockstep, "--state-dir", folder, "run", job]
        for _ in range(options.repeats):
            for name, settings in SETTINGS.items():
                done = json.loads(
                    output_of(*command, "--json", f"--set=mesh.shard={RANKS}", *settings)
                )
                seconds[name].append(done["runs"][0]["median_step_seconds"])
    print("| With | Step, ms | Of a plain step (range) |\n|---|---|---|")
    for name, times in seconds.items():
        shares = [one / plain for one, plain in zip(times, seconds["Nothing"], strict=True)]
        spread = f"{min(shares):.2f} to {max(shares):.2f}"
        print(f"| {name} | {1000 * median(times):.0f} | {median(shares):.2f} ({spread}) |")


if __name__ == "__main__":
    main()
