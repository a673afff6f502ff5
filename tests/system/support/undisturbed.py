"""A job with all kinds of state, and the check that faults leave its result unchanged."""

import tempfile
from pathlib import Path

import numpy as np
from fork_server import with_forked_ranks
from harness import ENDLESS, TINY_LLAMA, Cli, tiny_job

_CALM = {}


def endless_job(**changes):
    job = {
        "model": {"llama": TINY_LLAMA | {"attention_dropout": 0.1, "num_hidden_layers": 1}},
        "optimizer": {"adamw": {"lr": 1e-3}, "clip_norm": 0.5},
        "cut": {"data": 4},
        "mesh": {"shard": 3},
        "checkpoint": {"every": 5},
        "steps": ENDLESS,
    }
    return tiny_job(**job | changes)


def outcome(cli, job):
    """Returns a finished job's fingerprint, weights and metrics, which no fault may change."""
    cli("export", job["id"], f"export-{job['id']}")
    rows = [line.split(",")[:4] for line in cli("metrics", job["id"]).stdout.splitlines()[1:]]
    assert [int(row[0]) for row in rows] == list(range(1, job["runs"][0]["step"] + 1))
    weights = (cli.folder / f"export-{job['id']}/model.safetensors").read_bytes()
    return job["runs"][0]["fingerprint"], weights, rows


def assert_undisturbed(cli, job):
    """Compares a finished job with the same one on a single rank that nothing happened to."""
    assert job["state"] == "SUCCEEDED", job.get("error")
    key = job["runs"][0]["step"], job["seed"]
    if key not in _CALM:
        with tempfile.TemporaryDirectory(dir=cli.folder) as folder:
            calm = Cli(Path(folder))
            calm.programs = with_forked_ranks()
            np.save(calm.folder / "tokens.npy", np.load(cli.folder / "tokens.npy"))
            same = endless_job(steps=key[0], seed=int(key[1]), mesh=None, checkpoint=None)
            _CALM[key] = outcome(calm, calm.run(same))
    assert outcome(cli, job) == _CALM[key]


def finish(cli, job_id, *flags):
    """Ends an endless job a few steps after its next checkpoint, and checks it."""
    run = cli.first_run(job_id)
    if run["state"] in ("QUEUED", "RUNNING"):
        cli.await_run(job_id, lambda now: now.get("checkpoint_step", 0) > run["step"])
    steps = cli.json("cancel", job_id)["runs"][0].get("checkpoint_step", 0) + 3
    assert_undisturbed(cli, cli.json("resume", job_id, "--steps", steps, *flags))
    assert cli.processes("lockstep-rank") == []
