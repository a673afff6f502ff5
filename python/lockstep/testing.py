"""Checks a training script from a test."""

import json
import os
import subprocess
from collections.abc import Sequence
from typing import Any

_MOST_SHOWN = 4000


def assert_equivalent(
    command: Sequence[str | os.PathLike[str]],
    *,
    steps: int | None = None,
    job: str | os.PathLike[str] | None = None,
    cwd: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Runs `lockstep check`, which must be on the PATH, and returns the result of its `--json`.

    Args:
        command: The training command, such as `["torchrun", "--nproc-per-node=2", "train.py"]`.
        steps: As `--steps`.
        job: As `--job`.
        cwd: The folder in which the command runs.

    Raises:
        AssertionError: The verdict is not EQUIVALENT. The text gives it, and what to look for.
        RuntimeError: There is no verdict, as the script failed or the arguments are wrong.
    """
    __tracebackhide__ = True  # pytest then shows the failure at the caller's line.
    if isinstance(command, str):
        raise TypeError('give the command as a list of words, such as ["python", "train.py"]')
    flags = [] if steps is None else [f"--steps={steps}"]
    flags += [] if job is None else [f"--job={os.path.abspath(job)}"]
    done = subprocess.run(
        ["lockstep", "check", "--json", *flags, "--", *command],
        capture_output=True,
        text=True,
        errors="replace",
        cwd=cwd,
        check=False,
    )
    if done.returncode not in (0, 1):
        raise RuntimeError(f"lockstep check gave no verdict:\n{done.stderr[-_MOST_SHOWN:]}")
    result: dict[str, Any] = json.loads(done.stdout)
    script = result["runs"][-1]
    if done.returncode != 0:
        lines = [f"The script is {script['verdict']}. {script['verdict_reason']}"]
        if difference := script.get("first_difference"):
            place = (f"step {difference['step']}", difference["phase"], difference.get("tensor"))
            lines += [f"It first differs at {', '.join(filter(None, place))}."]
            lines += [difference.get("explanation", "")]
        raise AssertionError("\n".join(lines))
    return result
