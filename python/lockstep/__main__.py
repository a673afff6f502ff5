"""Prepares a job or checks a script for the command line, whose side is client/job/python.cc.

It reads one JSON object on standard input, and writes one on standard output.
"""

import contextlib
import gc
import json
import os
import signal
import sys
from pathlib import Path
from typing import Any

from lockstep._errors import PreparationError

_VERSION = 1


def _prepare(request: dict[str, Any]) -> dict[str, Any]:
    from lockstep._prepare.job import prepare_job

    prepared = prepare_job(request["job"], Path(request["folder"]), request["use"])
    return {
        "job": prepared.job,
        "locations": {path: str(location) for path, location in prepared.locations.items()},
        "warnings": prepared.warnings,
    }


def _check(request: dict[str, Any]) -> dict[str, Any]:
    from lockstep._check.command import answer_check

    return answer_check(request)


def _answer(request: dict[str, Any]) -> dict[str, Any]:
    if request["version"] != _VERSION:
        return {"error": "the Python package is of another release than the command line"}
    try:
        return _check(request) if request["use"] == "checking" else _prepare(request)
    except PreparationError as error:
        return {"error": str(error).encode(errors="replace").decode()}


def main() -> None:
    if sys.stdin.isatty() or len(sys.argv) > 1:
        sys.exit("the `lockstep` command runs this module for you; see `lockstep prepare --help`")
    # Python 3.10 has no PYTHONSAFEPATH, and would import from a model's folder.
    if not getattr(sys.flags, "safe_path", False):
        sys.path[:] = [entry for entry in sys.path if entry not in ("", os.getcwd())]
    # An exception lets the cache remove what is half written.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    # Importing PyTorch and tracing make millions of objects that stay, and little garbage.
    gc.set_threshold(1_000_000)
    with contextlib.redirect_stdout(sys.stderr):
        answer = _answer(json.load(sys.stdin.buffer))
    json.dump(answer, sys.stdout)


if __name__ == "__main__":
    main()
