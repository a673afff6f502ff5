"""The same job and cut give the same bits on any mesh, and comparisons say where they do not."""

import math
import random

import numpy as np
import pytest
from class_jobs import warm
from harness import TINY_LLAMA, assert_same_exports, read_metrics, sweep, tiny_job
from mixtures import qwen_job, write_packed_rows

pytestmark = pytest.mark.usefixtures("shared_cluster")

SHARDINGS = ("optimizer", "gradients", "parameters")
GPT2 = {"vocab_size": 101, "n_positions": 16, "n_embd": 24, "n_layer": 2, "n_head": 3}
LLAMA = TINY_LLAMA | {"attention_dropout": 0.1, "tie_word_embeddings": True}


def candidate(replicate, shard, sharding):
    mesh = {"replicate": replicate, "shard": shard}
    return {"name": f"{replicate}x{shard}-{sharding}", "mesh": mesh, "sharding": sharding}


EVERY_MESH = [
    candidate(ranks // shard, shard, sharding)
    for ranks in (2, 3, 4, 6)
    for shard in range(1, ranks + 1)
    for sharding in (SHARDINGS if shard > 1 else SHARDINGS[:1])
    if ranks % shard == 0
]
SOME_MESHES = [
    candidate(2, 1, "parameters"),
    candidate(1, 3, "gradients"),
    candidate(2, 2, "optimizer"),
    candidate(3, 2, "parameters"),
]


# Clipping fires at every step, weights are tied, and there is dropout, also in attention. The
# vocabulary is 101, the micro-batches are uneven, and most ranks hold nothing of a norm's weight.
@pytest.mark.parametrize(
    ("model", "candidates", "steps", "loss_left"),
    [
        ({"gpt2": GPT2}, SOME_MESHES, 8, 1),
        pytest.param({"gpt2": GPT2}, EVERY_MESH, 100, 0.6, marks=pytest.mark.full),
        pytest.param({"llama": LLAMA}, EVERY_MESH, 100, 0.6, marks=pytest.mark.full),
    ],
)
def test_every_mesh_exports_the_same_bytes(cli, model, candidates, steps, loss_left):
    optimizer = {"adamw": {"lr": 1e-2}, "clip_norm": 0.05}
    job = tiny_job(model=model, steps=steps, batch_size=8, cut={"data": 6}, optimizer=optimizer)
    assert_same_exports(cli, cli.run(job | {"compare": {"candidates": candidates}}))
    metrics = read_metrics(cli.folder / "out/reference")
    assert min(metrics["grad_norm"]) > 0.05
    assert metrics["loss"][-1] < loss_left * metrics["loss"][0]


@pytest.mark.parametrize("seed", sweep(range(20), quick=[1]))
def test_random_jobs_agree_on_random_meshes(cli, seed):
    rng = random.Random(seed)
    micro_batches = rng.randint(6, 13)
    wide = {"hidden_size": rng.choice([8, 40, 136]), "intermediate_size": rng.randint(1, 700)}
    rules = [{"adamw": {"amsgrad": True}}, {"sgd": {"lr": 0.1, "momentum": 0.9}}, {"adamw": {}}]
    job = tiny_job(
        seed=seed,
        model={"llama": LLAMA | wide | {"mlp_bias": rng.random() < 0.5}},
        batch_size=micro_batches + rng.randint(0, 9),
        cut={"data": micro_batches},
        threads=1 + seed % 2,
        precision=rng.choice(["fp32", "fp64"]),
        optimizer=rules[seed % 3] | {"clip_norm": 0.1},
        compare={"candidates": rng.sample(EVERY_MESH, 2)},
    )
    assert_same_exports(cli, cli.run(job))


def random_mesh(rng, limits):
    """Draws up to 8 ranks. `limits` has the largest size of each axis, and "data" that of three."""
    while True:
        mesh = {axis: rng.choice([1, 1, rng.randint(1, most)]) for axis, most in limits.items()}
        del mesh["data"]
        data_ranks = mesh["replicate"] * mesh["shard"] * mesh["expert"]
        is_new = mesh["expert"] * mesh["context"] > 1
        if is_new and math.prod(mesh.values()) <= 8 and data_ranks <= limits["data"]:
            return mesh


@pytest.mark.parametrize("seed", sweep(range(24), quick=[2]))
def test_random_mixtures_agree_on_random_meshes_of_all_axes(cli, seed):
    rng = random.Random(seed)
    experts, tensor = rng.randint(2, 7), rng.randint(1, 2)
    cut = {"data": rng.randint(2, 9), "tensor": tensor, "context": rng.randint(1, 4 // tensor)}
    config = {
        "num_local_experts": experts,
        "num_experts_per_tok": rng.randint(1, experts),
        "moe_intermediate_size": rng.choice([2, 21, 64, 130]),
        "output_router_logits": rng.random() < 0.7,
        "attention_dropout": rng.choice([0.0, 0.2]),
        "tie_word_embeddings": rng.random() < 0.5,
    }
    limits = cut | {"expert": experts, "replicate": 3, "shard": 3, "pipeline": 3}
    frozen = rng.choice(["*.1.mlp.experts.down_proj", "*.0.mlp.*", "*.embed_tokens.weight"])
    job = qwen_job(
        cli.folder,
        config,
        batch_size=cut["data"] + rng.randint(0, 4),
        cut=cut,
        precision=rng.choice(["FP32", "FP64", "BF16"]),
        arithmetic=rng.choice(["PORTABLE", "VENDOR"]),
        validation={"data": {"tensors": "rows.safetensors"}},
    )
    job["optimizer"] |= rng.choice([{}, {"muon": {}}])
    job["optimizer"]["groups"] = [
        {"match": [frozen]} | rng.choice([{"frozen": True}, {"frozen_steps": 1}])
    ]
    write_packed_rows(cli.folder, rows=rng.randint(9, 16), length=rng.randint(8, 40))
    candidates = [
        {
            "name": f"candidate {number}",
            "mesh": random_mesh(rng, limits),
            "sharding": rng.choice(SHARDINGS).upper(),
            "recompute": rng.random() < 0.5,
        }
        for number in range(2)
    ]
    assert_same_exports(cli, cli.run(warm(cli, job | {"compare": {"candidates": candidates}})))


def test_a_difference_is_named_by_step_phase_and_tensor(cli):
    tokens = np.load(cli.folder / "tokens.npy")
    tokens[2 * 7 * 9] += 1
    np.save(cli.folder / "other.npy", tokens)
    data = {"tokens": "tokens.npy", "sequence_length": 9, "shuffle": False}
    group = {"match": ["model.layers.1.mlp.up_proj.weight"], "lr_scale": 2}
    candidates = [
        {"mesh": {"shard": 2}},
        {"seed": 8},
        {"data": data | {"tokens": "other.npy"}},
        {"optimizer": {"adamw": {"lr": 1e-2}, "groups": [group]}},
    ]
    job = cli.run(tiny_job(data=data, compare={"candidates": candidates}), code=1)
    assert (job["state"], job["verdict"]) == ("SUCCEEDED", "DIVERGED")
    assert job["runs"][1]["verdict"] == "IDENTICAL"
    found = [run["first_difference"] for run in job["runs"][2:]]
    assert [(one["step"], one["phase"], one["tensor"]) for one in found] == [
        (0, "INITIAL_STATE", "model.embed_tokens.weight"),
        (3, "BATCH", "input_ids"),
        (1, "PARAMETER", "model.layers.1.mlp.up_proj.weight"),
    ]
    assert len(job["warnings"]) == 3


def test_runs_that_round_differently_are_equivalent_and_close(cli):
    native = [candidate(2, 2, sharding) | {"reduction": "native"} for sharding in SHARDINGS]
    others = [{"name": "whole", "cut": {"data": 1}}, {"name": "wide", "precision": "fp64"}]
    job = tiny_job(model={"gpt2": GPT2}, cut={"data": 7}, compare={"candidates": native + others})
    job = cli.run(job)
    assert {run["verdict"] for run in job["runs"][1:]} == {"EQUIVALENT"}
    want = read_metrics(cli.folder / "out/reference")
    for run in job["runs"][1:]:
        got = read_metrics(cli.folder / "out" / run["name"])
        # Dropout is on, so this holds only if its masks do not depend on the cut.
        assert got["loss"] == pytest.approx(want["loss"], rel=1e-5)
        assert got["grad_norm"] == pytest.approx(want["grad_norm"], rel=1e-4)


def test_a_picked_seed_repeats_the_job(cli):
    first = cli.run(tiny_job(seed=None))
    again = cli.run(tiny_job(seed=int(first["seed"])))
    other = cli.run(tiny_job(seed=None))
    assert (
        first["runs"][0]["fingerprint"]
        == again["runs"][0]["fingerprint"]
        != other["runs"][0]["fingerprint"]
    )


def test_a_loss_that_is_not_finite_fails_the_run(cli):
    job = cli.run(tiny_job(steps=50, mesh={"shard": 2}, optimizer={"sgd": {"lr": 1e30}}), code=3)
    assert job["state"] == "FAILED"
    assert "is not finite" in job["error"]
