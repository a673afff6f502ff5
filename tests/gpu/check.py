"""Checks Lockstep on this host's GPUs, in stages of under 10 minutes that each write a report.

The exit status is 1 if a stage fails, runs out of time or skips a test.
"""

import argparse
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HOME = Path(__file__).absolute().parents[2]
sys.path.append(str(HOME / "bench"))
from dry_gpu import DryGpu  # noqa: E402

# The time limit of a stage. A rehearsal runs on CPUs that other work may share.
SECONDS = 570
REHEARSAL_SECONDS = 1800
PYTEST = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "-v", "--tb=short", "-rfEs"]
# How the summaries of pytest and of GoogleTest tell of a skipped test.
SKIPPED = re.compile(r"^(=+ .*\d+ skipped|\[  SKIPPED \])", re.MULTILINE)


def stages(mode):
    """Returns the command of each stage, or None for a stage that cannot be rehearsed."""

    def tests(file, marks, *options):
        return [
            *PYTEST,
            f"tests/gpu/{file}_test.py",
            "-m",
            marks + " and not graphs" * (mode == "cpu"),
            *options,
        ]

    def sanitizer(tool):
        command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
        command += [
            "--kernel-name",
            "kns=lockstep",
            "--target-processes",
            "all",
            "checks/gpu-kernels",
        ]
        return command if mode == "real" else None

    def bench(row):
        command = [sys.executable, "bench/run.py", "--lockstep", "bin/lockstep", "--repeats", "1"]
        if mode == "cpu":
            return [*command, "--eager-only", "--rows", "shard"] if row == "gpt2" else None
        return [
            *command,
            "--device",
            "cuda",
            "--rows",
            row,
            *["--eager-only", "--steps", "4"] * (mode == "dry"),
        ]

    vision = "resnet or mobilenet or densenet or shufflenet or convnext or swin"
    language = "bert or neox or gemma2 or t5 or mixtral"
    return {
        "kernels": ["checks/gpu-kernels" if mode == "real" else "checks/emulated_test"],
        "memcheck": sanitizer("memcheck"),
        "racecheck": sanitizer("racecheck"),
        "two-ranks": tests("examples", "two_ranks"),
        "meshes": tests("jobs", "not graphs", "-k", "not padding"),
        "graphs": None if mode == "cpu" else tests("jobs", "graphs"),
        "attention": tests("jobs", "full", "-k", "padding"),
        "axes": tests("axes", "not hub"),
        "operators": tests("archives", "not zoo"),
        "zoo-vision": tests("archives", "zoo", "-k", vision),
        "zoo-language": tests("archives", "zoo", "-k", language),
        "zoo-others": tests("archives", "zoo", "-k", f"not ({vision} or {language})"),
        "classes": tests("classes", "not hub"),
        "tuning": tests("tuning", "not hub"),
        "sizes": None if mode == "dry" else tests("sizes", "values"),
        "scripts": None if mode == "dry" else tests("scripts", "values"),
        "examples": tests("examples", "not hub and not two_ranks"),
        "bench-gpt2": bench("gpt2"),
        "bench-llama-1b": bench("llama-1b"),
    }


def environment(mode, scratch):
    library = HOME / "checks/libcuda.so.1"
    variables = {
        "LOCKSTEP_GPU": mode,
        "LOCKSTEP_BIN": str(HOME / "bin"),
        "LOCKSTEP_PYTHON": sys.executable,
        "PYTHONPATH": str(HOME / "python"),
        "PYTHONDONTWRITEBYTECODE": "1",
        "TMPDIR": str(scratch),
    }
    if mode == "dry":
        # With one GPU, ranks share it as they would on the smallest host.
        variables |= {"DRY_GPU_LIBRARY": str(library), "DRY_GPU_COUNT": "1"}
        # The dry GPU lacks cuDNN's attention, which PyTorch prefers in the benchmark.
        variables["TORCH_CUDNN_SDPA_DEPRIORITIZED"] = "1"
        variables |= DryGpu(library, scratch / "dry-gpu").environment
    return os.environ | variables


def run(command, mode, report):
    """Runs a stage's command with its output in `report`, and returns how it ended, in words."""
    with tempfile.TemporaryDirectory() as scratch, open(report, "w") as file:
        print(f"$ {shlex.join(command)}", file=file, flush=True)
        try:
            process = subprocess.Popen(
                command,
                cwd=HOME,
                env=environment(mode, Path(scratch)),
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        except FileNotFoundError:
            return f"FAILED, as {command[0]} is not on PATH"
        try:
            status = process.wait(SECONDS if mode == "real" else REHEARSAL_SECONDS)
        except (subprocess.TimeoutExpired, KeyboardInterrupt) as cause:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            if isinstance(cause, KeyboardInterrupt):
                raise
            return "FAILED, as it ran out of time"
    if SKIPPED.search(report.read_text(errors="replace")):
        return "FAILED, as it skipped a test"
    return "passed" if status == 0 else f"FAILED with status {status}"


def main():
    names = list(stages("real"))
    parser = argparse.ArgumentParser("check-gpu", description=__doc__)
    parser.add_argument(
        "stages", nargs="*", metavar="STAGE", help=f"by default all of: {', '.join(names)}"
    )
    parser.add_argument(
        "--out", type=Path, default=Path("gpu-reports"), help="the reports' folder (%(default)s)"
    )
    parser.add_argument("--rehearse", choices=("dry", "cpu"), help="use the dry GPU, or no GPU")
    options = parser.parse_args()
    if unknown := [name for name in options.stages if name not in names]:
        parser.error(f"no stage {unknown[0]!r}; choose from {', '.join(names)}")
    mode = options.rehearse or "real"
    options.out.mkdir(parents=True, exist_ok=True)

    sound = True
    for name in options.stages or names:
        command, report = stages(mode)[name], options.out / f"{name}.txt"
        if command is None:
            print(f"{name}: cannot be rehearsed", flush=True)
            continue
        start = time.monotonic()
        outcome = run(command, mode, report)
        title = name if mode == "real" else f"{name}, rehearsed on {mode}"
        line = f"{title}: {outcome}, in {time.monotonic() - start:.0f} s"
        with open(report, "a") as file:
            print(line, file=file)
        print(f"{line}; see {report}", flush=True)
        sound &= outcome == "passed"
    sys.exit(0 if sound else 1)


if __name__ == "__main__":
    main()
