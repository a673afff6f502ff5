"""A job that is resumed on another mesh ends as one that never stopped."""

import pytest
from harness import BIN, TINY_LLAMA, read_metrics, sweep, tiny_job

pytestmark = pytest.mark.usefixtures("forked_ranks")

LLAMA = TINY_LLAMA | {"attention_dropout": 0.1, "tie_word_embeddings": True}
RECIPE = {
    "adamw": {"lr": 1e-2, "amsgrad": True},
    "clip_norm": 0.5,
    "schedule": {"warmup_steps": 2, "decay": "cosine", "total_steps": 20},
    "groups": [{"match": ["*.mlp.*"], "frozen_steps": 4}, {"match": ["*.norm.*"], "frozen": True}],
}
CONVOLUTIONS = {
    "model": {
        "layers": [
            {"conv2d": {"in_channels": 2, "out_channels": 4, "kernel_size": 3, "padding": 1}},
            {"batch_norm": {"num_features": 4}},
            "relu",
            "global_avg_pool",
            {"linear": {"in_features": 4, "out_features": 3}},
        ]
    },
    "data": {"synthetic": {"samples": 20, "shape": [2, 9, 6]}},
    "loss": "cross_entropy",
    "optimizer": {"sgd": {"lr": 0.1, "momentum": 0.9, "dampening": 0.1}},
    "cut": {"data": 3, "spatial": 3},
}
SWAV = {
    "model": {
        "regnet": {"depth": 2, "w_0": 8, "w_a": 8, "w_m": 2, "group_width": 4},
        "head": {"swav": {"widths": [12, 6], "batch_norm": True, "prototypes": [5]}},
    },
    "data": {"synthetic": {"samples": 20}, "crops": [{"size": 16, "count": 2}]},
    "loss": {"swav": {"queue_length": 12, "queue_start": 1}},
    "optimizer": {"sgd": {"lr": 0.1, "momentum": 0.9}, "larc": {}},
    "batch_norm": {"sync": True},
    "batch_size": 6,
    "cut": {"data": 3},
}
# For each case: the job's fields, the mesh on which it starts, and the meshes on which it resumes.
CASES = {
    # 222 samples make an epoch of 3.7 steps, so every resume falls within an epoch, and must
    # neither lose nor repeat a sample.
    "fewer_ranks": (
        {"model": {"llama": LLAMA}, "optimizer": RECIPE, "cut": {"data": 4}, "batch_size": 60},
        {"shard": 4},
        ["shard=3", "replicate=2", "shard=1"],
    ),
    "tensor_and_pipeline": (
        {"model": {"llama": LLAMA}, "optimizer": RECIPE, "cut": {"data": 3, "tensor": 2}},
        {"tensor": 2, "shard": 2},
        ["pipeline=2,tensor=2", "shard=3", "pipeline=3"],
    ),
    "spatial_with_buffers": (CONVOLUTIONS, {"spatial": 3}, ["shard=2, spatial=2", "replicate=3"]),
    "swav_queue": (SWAV, {"shard": 3}, ["replicate=2"]),
    "loss_scaler": (
        {"precision": "fp16", "sharding": "optimizer", "cut": {"data": 2}},
        {"shard": 2},
        ["shard=1", "replicate=2", "shard=2"],
    ),
}


def exported(cli, folder="out"):
    return (cli.folder / folder / "model.safetensors").read_bytes()


def curves(cli):
    return str({k: v for k, v in read_metrics(cli.folder / "out").items() if k != "step_seconds"})


@pytest.mark.usefixtures("shared_cluster")
@pytest.mark.parametrize("case", sweep(CASES, quick=["fewer_ranks", "spatial_with_buffers"]))
def test_a_resume_on_any_mesh_gives_the_uninterrupted_bits(cli, case):
    changes, first, later = CASES[case]
    whole = cli.run(tiny_job(steps=3 + 3 * len(later), **changes))
    expected = whole["runs"][0]["fingerprint"], exported(cli), curves(cli)
    job = cli.run(tiny_job(steps=3, mesh=first, **changes))
    for mesh in later:
        steps = job["runs"][0]["step"] + 3
        job = cli.json("resume", job["id"], "--mesh", mesh, "--steps", steps, "--out", "out")
    assert (job["runs"][0]["fingerprint"], exported(cli), curves(cli)) == expected
    starts = [int(text.split()[2]) for text in cli.events(job["id"], "ATTEMPT_STARTED")]
    assert starts == list(range(0, 3 * len(later) + 1, 3))


def test_checkpoints_are_kept_listed_and_exported_by_step(cli):
    cli.run(tiny_job(steps=4, cut={"data": 2}))
    job = cli.json(
        "run", cli.write(tiny_job(steps=7, mesh={"shard": 2}, checkpoint={"every": 2, "keep": 3}))
    )
    assert cli.checkpoints(job["id"]) == [4, 6, 7]
    assert "shard=2" in cli("checkpoints", job["id"]).stdout
    assert len(list((cli.folder / "state/coordinator/shards").iterdir())) == 4
    cli("export", job["id"], "fourth", "--step", 4)
    assert exported(cli, "fourth") == exported(cli)
    assert "no checkpoint of step 2" in cli("export", job["id"], "x", "--step", 2, code=2).stderr
    assert "attempt succeeded" in cli("events", job["id"]).stdout


@pytest.mark.usefixtures("shared_cluster")
def test_a_comparison_is_extended_and_judged_again(cli):
    job = cli.run(tiny_job(compare={"candidates": [{"name": "fsdp", "mesh": {"shard": 3}}]}))
    assert "--run" in cli("resume", job["id"], "--steps", 6, "--mesh", "shard=2", code=2).stderr
    job = cli.json("resume", job["id"], "--steps", 6, "--mesh", "shard=2", "--run", "fsdp")
    assert job["verdict"] == "IDENTICAL"
    assert [(run["step"], run["mesh"]["shard"]) for run in job["runs"]] == [(6, 1), (6, 2)]


def test_a_resume_that_cannot_work_says_why(cli):
    optimizer = {"adamw": {}, "schedule": {"decay": "linear"}}
    job = cli.run(tiny_job(mesh={"shard": 2}, optimizer=optimizer, arithmetic="vendor"))
    for flags, cause in [
        ([], "give a larger total with --steps"),
        (["--steps", 2], "has a checkpoint of step 3"),
        (["--steps", 5, "--mesh", "shard=3"], "cut.data 2 leaves a rank without a tile"),
        (["--steps", 5, "--mesh", "tensor=2"], "cut.tensor 1 leaves a rank"),
        (["--steps", 5, "--mesh", "pipeline=9"], "use 1 to 4"),
        (["--steps", 5, "--mesh", "shards=2"], "did you mean shard"),
        (["--steps", 5, "--mesh", "2"], "as in replicate=2,shard=3"),
    ]:
        assert cause in cli("resume", job["id"], *flags, code=2).stderr
    assert cli.json("status", job["id"]) == job
    assert "decays towards step 5 instead of 3" in cli("resume", job["id"], "--steps", 5).stderr

    cli.programs = BIN
    cli.env["ATEN_CPU_CAPABILITY"] = "default"
    assert "--allow-other-numerics" in cli("resume", job["id"], "--steps", 6, code=2).stderr
    job = cli.json("resume", job["id"], "--steps", 6, "--allow-other-numerics")
    assert "after step 5, run main was allowed other numerics" in job["warnings"][-1]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"checkpoint": {"every": 0}}, "checkpoint.every is 0"),
        ({"checkpoint": {"keep": 0}}, "checkpoint.keep is 0"),
        ({"max_attempts": 0}, "max_attempts is 0"),
        ({"step_timeout": "soon"}, "such as 90s"),
        ({"step_timeout": 0.1}, "step_timeout is 100ms"),
        ({"min_mesh": {"shard": 2}}, "min_mesh.shard is 2, but mesh.shard is 1"),
    ],
)
def test_bad_recovery_settings_are_refused(cli, changes, cause):
    assert cause in cli.refusal(tiny_job(**changes))
