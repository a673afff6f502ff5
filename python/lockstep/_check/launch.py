"""Runs the user's command with the watcher in its processes, and stops it when they are done."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import torch

import lockstep
from lockstep._errors import PreparationError
from lockstep._watch.file_guard import FileGuard
from lockstep._watch.records import Step
from lockstep._watch.settings import Settings

_POLL_SECONDS = 0.05
_SECONDS_TO_EXIT = 10


@dataclass
class Command:
    arguments: list[str]
    environment: dict[str, str]
    # The longest time that it may take for a step, or to reach the first.
    timeout_seconds: float


@dataclass
class Run:
    """What one run of the command left."""

    # By step, the record of each rank.
    steps: list[list[Step]] = field(default_factory=list)
    # What kept the watcher from going on.
    obstacle: str = ""
    lifting_may_help: bool = False
    # How the command failed, if it did, as in "exited with code 1".
    failure: str = ""


def install_watcher(settings: Settings) -> None:
    """Copies this package alone, as the script's Python may differ from ours in all else."""
    package = Path(lockstep.__file__).parent
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(package, settings.python_path / "lockstep", ignore=ignored)
    shutil.copy(package / "_watch/sitecustomize.py", settings.python_path)


def _start(command: Command, settings: Settings, log: Path) -> subprocess.Popen[bytes]:
    environment = {"PYTHONUNBUFFERED": "1"} | command.environment | settings.as_environment()
    paths = [str(settings.python_path), environment.get("PYTHONPATH", "")]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    try:
        with log.open("ab") as output:
            return subprocess.Popen(
                command.arguments,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
    except OSError as error:
        raise PreparationError(
            f"cannot start {command.arguments[0]}: {error.strerror}; after --, give a command as a "
            "shell would run it, such as `python train.py`"
        ) from error


def _descendants(settings: Settings) -> list[int]:
    """Launchers put their workers in sessions of their own, so these are found by their mark."""
    mark = "".join(f"{name}={value}" for name, value in settings.as_environment().items()).encode()
    found = []
    for file in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            if mark in file.read_bytes().split(b"\0"):
                found.append(int(file.parent.name))
    return found


def _stop(process: subprocess.Popen[bytes], settings: Settings) -> None:
    """A launcher such as srun first gets time to stop the ranks that it has on other hosts."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGTERM)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_SECONDS_TO_EXIT)
    deadline = time.monotonic() + _SECONDS_TO_EXIT
    while (left := _descendants(settings)) and time.monotonic() < deadline:
        for pid in left:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(_POLL_SECONDS)
    process.kill()
    process.wait()


def _follow(
    process: subprocess.Popen[bytes], command: Command, settings: Settings, log: Path
) -> Run:
    """Copies the command's output to ours, until its ranks are done or it ends."""
    steps, since = 0, time.monotonic()
    with log.open("rb") as output:
        while True:
            code = process.poll()
            os.utime(settings.records_folder)
            ends = [json.loads(file.read_text()) for file in settings.records_folder.glob("*.end")]
            sys.stderr.buffer.write(output.read())
            sys.stderr.flush()
            for ranks, obstacle, lifting_may_help in ends:
                if obstacle or len(ends) == ranks:
                    return Run(obstacle=obstacle, lifting_may_help=lifting_may_help)
            if code is not None:
                how = f"exited with code {code}" if code > 0 else f"was killed by signal {-code}"
                return Run(failure=how if code else "")
            if settings.step_file(steps + 1, 0).exists():
                steps, since = steps + 1, time.monotonic()
            if time.monotonic() - since > command.timeout_seconds:
                return Run(
                    failure=f"did not finish step {steps + 1} in {command.timeout_seconds:g} s, "
                    "which --timeout can raise"
                )
            time.sleep(_POLL_SECONDS)


def _read_steps(settings: Settings) -> list[list[Step]]:
    """Returns the steps that every rank has finished."""
    steps: list[list[Step]] = []
    while (first := settings.step_file(len(steps) + 1, 0)).exists():
        records = [torch.load(first, weights_only=False)]
        files = [settings.step_file(len(steps) + 1, rank) for rank in range(1, records[0].ranks)]
        if not all(file.exists() for file in files):
            break
        steps.append(records + [torch.load(file, weights_only=False) for file in files])
    return steps


def launch(command: Command, settings: Settings) -> Run:
    guard = FileGuard(settings.run_folder, exempt=settings.folder)
    settings.records_folder.mkdir(parents=True)
    settings.weights_folder.mkdir()
    guard.make_folder()
    log = settings.run_folder / "output"
    process = _start(command, settings, log)
    try:
        run = _follow(process, command, settings, log)
    finally:
        _stop(process, settings)
        guard.remove_new_files()
        # A progress bar leaves its line open.
        print(file=sys.stderr)
    run.steps = _read_steps(settings)
    shutil.rmtree(settings.run_folder, ignore_errors=True)
    return run
