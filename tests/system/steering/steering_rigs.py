"""Jobs and questions that the tests of this folder share."""

import json

import numpy as np
from harness import tiny_job

HELD_OUT = {"data": {"tokens": "tokens.npy"}, "every": 2}
# With this rate the weights never change, so a step's loss tells which samples it had.
STILL = {"sgd": {"lr": 0}}


def flags(settings):
    return [
        part
        for path, value in settings.items()
        for part in ("--set", f"{path}={json.dumps(value)}")
    ]


def fork(cli, job, settings, *more):
    return cli.json("fork", job["id"], *flags(settings), *more)


def refused_fork(cli, job, settings, *more):
    result = cli("fork", job["id"], *flags(settings), *more, code=2)
    assert "a fork of j-" not in result.stderr
    return result.stderr


def column(cli, job, name, *more):
    rows = cli.json("metrics", job["id"], *more).get("metrics", [])
    return {row["step"]: row[name] for row in rows if name in row}


def bits(job, run=0):
    return job["runs"][run]["fingerprint"]


def overfitting_job(cli, **changes):
    """A job whose validation loss first falls, as it learns which tokens occur, and then rises."""
    random = np.random.default_rng(1)
    np.save(cli.folder / "few.npy", random.integers(0, 20, 63))
    np.save(cli.folder / "other.npy", random.integers(0, 20, 180))
    usual = {
        "data": {"tokens": "few.npy", "sequence_length": 9},
        "validation": {"data": {"tokens": "other.npy"}, "every": 3},
        "optimizer": {"adamw": {"lr": 2e-2}},
        "checkpoint": {"keep": 1, "keep_best": True},
        "steps": 60,
    }
    return tiny_job(**usual | changes)
