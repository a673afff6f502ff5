"""Times Lockstep beside PyTorch, on the same weights and batches, and prints a table of targets.

The exit status is 1 if a program fails or two sides' losses differ, but not for a missed target.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import axis_rows
import cpu_rows
import gpu_rows
import torch
from contest import Line, Settings
from launch import LOCKSTEP, WARM_UP_STEPS, Failure

Rows = dict[str, Callable[[Settings], Iterator[Line]]]
CPU_ROWS: Rows = cpu_rows.ROWS | axis_rows.ROWS


def parse() -> tuple[argparse.Namespace, Rows]:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    names = f"{', '.join(CPU_ROWS)}; with cuda: {', '.join(gpu_rows.rows(None))}"
    add("--rows", nargs="+", metavar="ROW", help=f"by default all of: {names}")
    add("--repeats", type=int, default=3, help="runs of each side (default: %(default)s)")
    add("--steps", type=int, help=f"of a run, the first {WARM_UP_STEPS} untimed (8; cuda: 30)")
    add("--eager-only", action="store_true", help="leave out torch.compile")
    add("--lockstep", type=Path, default=LOCKSTEP, help="the program")
    add("--keep", type=Path, metavar="DIR", help="keep the jobs here, and reuse those it holds")
    add("--device", choices=("cpu", "cuda"), default="cpu")
    add("--peak-tflops", type=float, help="of one GPU in dense bf16, for model FLOP utilisation")
    options = parser.parse_args()

    on_gpu = options.device == "cuda"
    if options.steps is None:
        options.steps = 30 if on_gpu else 8
    if options.repeats < 1 or options.steps <= WARM_UP_STEPS:
        parser.error(f"give at least 1 repeat and more than {WARM_UP_STEPS} steps")
    if options.peak_tflops is not None and not (on_gpu and options.peak_tflops > 0):
        parser.error("--peak-tflops takes a positive number, and needs --device cuda")
    rows = gpu_rows.rows(options.peak_tflops) if on_gpu else CPU_ROWS
    chosen = [name for word in options.rows or rows for name in word.split(",")]
    if unknown := [name for name in chosen if name not in rows]:
        parser.error(f"no row {unknown[0]!r} on {options.device}; choose from {', '.join(rows)}")
    if on_gpu and not torch.cuda.is_available():
        parser.error("this PyTorch sees no GPU; use a Python with a CUDA build of PyTorch")
    if not options.lockstep.is_file():
        parser.error(f"{options.lockstep} is missing; build //:dist, or give --lockstep")
    return options, {name: rows[name] for name in chosen}


def print_cells(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def print_table(rows: Rows, settings: Settings) -> bool:
    """Whether every row could be measured. One that fails does not stop the others."""
    print_cells("Row", "Work", "Lockstep", "Against", "Result (range)", "Target", "Met")
    print("|---" * 7 + "|")
    start, notes, sound = time.monotonic(), [], True
    for name, row in rows.items():
        try:
            for line in row(settings):
                figures = (line.work, line.ours, line.theirs, line.result, line.target)
                print_cells(f"`{name}`", *figures, "Yes" if line.met else "No")
                notes += [f"`{name}`: {note}" for note in line.notes]
        except Failure as failure:
            print(failure, file=sys.stderr)
            print_cells(f"`{name}`", "", "", "", "Failed", "", "No")
            notes.append(f"`{name}` failed: {failure.summary}")
            sound = False
    if settings.eager_only:
        notes.append("`torch.compile` was left out.")
    minutes = (time.monotonic() - start) / 60
    notes.append(f"Repeats: {settings.repeats}. Steps: {settings.steps}. Took {minutes:.1f} min.")
    print("", *(f"- {note}" for note in notes), sep="\n")
    return sound


def main() -> None:
    options, rows = parse()
    with tempfile.TemporaryDirectory() as scratch:
        settings = Settings(
            options.lockstep.absolute(),
            (options.keep or Path(scratch)).absolute(),
            options.repeats,
            options.steps,
            options.eager_only,
        )
        sys.exit(0 if print_table(rows, settings) else 1)


if __name__ == "__main__":
    main()
