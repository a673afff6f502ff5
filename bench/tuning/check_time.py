"""Times `lockstep check` on a script that tunes SmolLM2-135M in fp32, and the script alone.

Build //:dist first. It takes about ten minutes on two cores.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import huggingface_hub
from smollm2 import LOCKSTEP, MODEL, ROOT, use_checkout

STEPS = 8
SCRIPT = str(ROOT / "examples/trainer_script.py")
# Runs the script alone, and lets it end after as many steps as a check takes.
ALONE = f"""
import itertools, os, runpy, sys
from torch.optim.optimizer import register_optimizer_step_post_hook
steps = itertools.count(1)
register_optimizer_step_post_hook(lambda *_: next(steps) == {STEPS} and os._exit(0))
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def timed(command: list[str], folder: Path) -> tuple[float, str]:
    start = time.monotonic()
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if not done.stdout and done.returncode != 0:
        sys.exit(done.stderr)
    return time.monotonic() - start, done.stdout


def main() -> None:
    model = huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"])
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        use_checkout(folder)
        (folder / "alone.py").write_text(ALONE)
        print("Processes  Script alone, s  Check, s  Ratio  Verdict")
        for processes in (1, 2):
            os.environ["OMP_NUM_THREADS"] = str(2 // processes)
            python = [sys.executable, *[*torchrun, "--nproc-per-node=2"] * (processes - 1)]
            alone, _ = timed([*python, "alone.py", SCRIPT, model], folder)
            check = [str(LOCKSTEP), "check", "--json", f"--steps={STEPS}", "--"]
            seconds, output = timed([*check, *python, SCRIPT, model], folder)
            verdict = json.loads(output)["verdict"]
            print(f"{processes:9} {alone:16.0f} {seconds:9.0f} {seconds / alone:6.1f}  {verdict}")


if __name__ == "__main__":
    main()
