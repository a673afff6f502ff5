"""Faults that are planted in a rank's arithmetic, and found through `lockstep run`."""

import re
from pathlib import Path

import numpy as np
import pytest
from fork_server import with_forked_ranks
from harness import BUILT, TINY_LLAMA, tiny_job
from safetensors.numpy import save_file

EMBEDDING, LAST = "model.embed_tokens.weight", "model.norm.weight"
FROZEN = "model.layers.0.input_layernorm.weight"
SHARDS, REPLICAS = {"mesh": {"shard": 2}}, {"mesh": {"replicate": 2}}
SLICES, SLABS = {"mesh": {"tensor": 2}}, {"mesh": {"spatial": 2}}

LANGUAGE = tiny_job(
    model={"llama": TINY_LLAMA | {"attention_dropout": 0.1, "tie_word_embeddings": True}},
    data={"tensors": "masked.safetensors", "shuffle": False},
    optimizer={
        "adamw": {"lr": 1e-2},
        "clip_norm": 0.5,
        "groups": [{"match": [FROZEN], "frozen_steps": 2}],
    },
    batch_size=8,
    steps=4,
    cut={"data": 4},
)
CONVOLUTIONS = tiny_job(
    model={
        "layers": [
            {"conv2d": {"in_channels": 2, "out_channels": 4, "kernel_size": 3, "padding": 1}},
            {"batch_norm": {"num_features": 4}},
            "relu",
            "global_avg_pool",
            {"linear": {"in_features": 4, "out_features": 3}},
        ]
    },
    data={"synthetic": {"samples": 20, "shape": [2, 9, 6]}},
    loss="cross_entropy",
    batch_norm={"sync": True},
    batch_size=5,
    cut={"data": 2, "spatial": 2},
)


def operator(name, module, direction="FORWARD"):
    return {"operator": {"name": name, "pass": direction, "module": module}}


def ratio(value):
    return {"pattern": "CONSTANT_RATIO", "ratio": pytest.approx(value, rel=1e-4)}


ONE_SHARD = {"pattern": "ONE_SHARD", "rank": 1}
ATTENTION = "model.layers.0.self_attn"
# For each fault of tests/planted: the settings of its run; the step, phase and tensor of its first
# difference; and the other fields that the difference must have.
IN_LANGUAGE = {
    "mean_of_means": (REPLICAS, 1, "LOSS", "loss", {"pattern": "MEAN_OF_MEANS"}),
    "pipeline_does_not_scale": ({"mesh": {"pipeline": 2}}, 1, "GRADIENT", LAST, ratio(4)),
    "norm_counts_replicas": (REPLICAS, 1, "NORM", "grad_norm", {}),
    "tied_weight_comes_apart": (SHARDS, 1, "GRADIENT", EMBEDDING, {}),
    "frozen_tensor_moves": (SHARDS, 1, "GRADIENT", FROZEN, {}),
    "padding_in_softmax": (
        SHARDS,
        1,
        "LOSS",
        "loss",
        operator("lockstep::cross_entropy_loss", "lm_head"),
    ),
    "initial_values_by_rank": (SHARDS, 0, "INITIAL_STATE", EMBEDDING, {}),
    "masks_repeat": (REPLICAS, 1, "LOSS", "loss", operator("lockstep::attention", ATTENTION)),
    "samples_replayed": (SHARDS, 3, "BATCH", "input_ids", {"pattern": "DIFFERENT_SAMPLES"}),
    "sum_in_bf16": (SHARDS, 1, "GRADIENT", LAST, {}),
    "last_micro_batch_only": (SHARDS, 1, "GRADIENT", LAST, {}),
    "divided_twice": (SHARDS, 1, "GRADIENT", LAST, ratio(0.5)),
    "recompute_draws_again": (
        SHARDS | {"recompute": True},
        1,
        "GRADIENT",
        "model.layers.1.mlp.down_proj.weight",
        operator("lockstep::attention", ATTENTION, "RECOMPUTE"),
    ),
    "wrong_rope_theta": (
        SHARDS,
        1,
        "LOSS",
        "loss",
        operator("aten::outer", "model.rotary_emb"),
    ),
    "wrong_backward": (
        SHARDS,
        1,
        "GRADIENT",
        "model.layers.0.mlp.gate_proj.weight",
        operator("lockstep::swiglu", "model.layers.0.mlp", "BACKWARD"),
    ),
    "flipped_bit": (
        SHARDS,
        3,
        "LOSS",
        "loss",
        operator("aten::linear", "model.layers.1.mlp.up_proj") | ONE_SHARD,
    ),
    "bit_flips_once": (SHARDS, 2, "PARAMETER", EMBEDDING, {"pattern": "NOT_REPRODUCED", "rank": 1}),
    "stale_shard": (SHARDS, 3, "PARAMETER", EMBEDDING, ONE_SHARD),
    "stale_gather": (
        SHARDS | {"sharding": "optimizer"},
        3,
        "LOSS",
        "loss",
        operator("aten::embedding", "model.embed_tokens"),
    ),
    "rate_decays": (SHARDS, 2, "PARAMETER", EMBEDDING, {}),
    "moment_is_lost": (SHARDS, 2, "OPTIMIZER_STATE", EMBEDDING + "@exp_avg_sq", ONE_SHARD),
}
IN_SLICES = {
    "norm_weight_drifts": (
        SLICES,
        2,
        "LOSS",
        "loss",
        operator("lockstep::rms_norm", "model.layers.1.input_layernorm") | ONE_SHARD,
    ),
    "missing_reduction": (
        SLICES,
        2,
        "LOSS",
        "loss",
        operator("sum over the slices", "model.embed_tokens"),
    ),
}
IN_CONVOLUTIONS = {
    "halo_off_by_one": (SLABS, 1, "LOSS", "loss", operator("halo exchange", "0") | ONE_SHARD),
    "batch_norm_ignores_sizes": (
        REPLICAS,
        1,
        "LOSS",
        "loss",
        operator("lockstep::gather_tiles", "1"),
    ),
    "running_mean_decays": (REPLICAS, 2, "BUFFER", "1.running_mean", {}),
}
SUITES = {
    "language": (LANGUAGE, IN_LANGUAGE),
    "slices": (LANGUAGE | {"cut": {"data": 2, "tensor": 2}}, IN_SLICES),
    "convolutions": (CONVOLUTIONS, IN_CONVOLUTIONS),
}


@pytest.fixture
def planted(cli):
    cli.programs = with_forked_ranks(BUILT / "tests/planted/dist/bin")
    ids = np.random.default_rng(0).integers(101, size=(32, 9))
    labels = np.where(np.arange(9) <= 1 + np.arange(32)[:, None] % 8, ids, -100)
    save_file({"input_ids": ids, "labels": labels}, cli.folder / "masked.safetensors")
    return cli


def find(cli, job, faults, reference):
    candidates = [{"name": name, "labels": {"fault": name}} | faults[name][0] for name in faults]
    sound = {"name": "sound"} | next(iter(faults.values()))[0]
    done = cli.json(
        "run",
        cli.write(job | {"compare": {"reference": reference, "candidates": [sound, *candidates]}}),
        code=1,
    )
    assert done["runs"][1]["verdict"] == ("EQUIVALENT" if reference else "IDENTICAL")
    assert [run["name"] for run in done["runs"][2:] if run["verdict"] != "DIVERGED"] == []
    found = {run["name"]: run["first_difference"] for run in done["runs"][2:]}
    places = {name: (at["step"], at["phase"], at["tensor"]) for name, at in found.items()}
    assert places == {name: expected[1:4] for name, expected in faults.items()}
    assert all(at["explanation"] for at in found.values())
    return found


# The quick cases are faults that only an operator trace explains. tests/coordinator checks the
# other explanations on constructed observations.
QUICK = {"recompute_draws_again", "flipped_bit", "missing_reduction", "halo_off_by_one"}


@pytest.mark.parametrize("suite", SUITES)
@pytest.mark.parametrize("is_quick", [True, pytest.param(False, marks=pytest.mark.full)])
def test_each_fault_is_found_and_explained(planted, suite, is_quick):
    job, faults = SUITES[suite]
    faults = {name: fault for name, fault in faults.items() if (name in QUICK) == is_quick}
    found = find(planted, job, faults, {})
    said = {name: {key: found[name].get(key) for key in faults[name][4]} for name in faults}
    assert said == {name: expected[4] for name, expected in faults.items()}


def find_by_twins(cli, suite, names):
    job, faults = SUITES[suite]
    found = find(cli, job, {name: faults[name] for name in names}, {"cut": {"data": 1}})
    distances = {name: at["distance"] for name, at in found.items()}
    print({name: f"{distance:.0e}" for name, distance in distances.items()})
    # These are the margins that the docs give. One bit of one activation barely moves the loss.
    if "flipped_bit" in names:
        assert distances.pop("flipped_bit") == pytest.approx(8e-8, rel=0.1)
    assert min(distances.values()) > 1e-6
    return found


@pytest.mark.full
def test_a_twin_tells_faults_from_the_rounding_of_another_cut(planted):
    found = find_by_twins(planted, "language", ["mean_of_means", "wrong_backward", "stale_shard"])
    assert found["mean_of_means"]["pattern"] == "MEAN_OF_MEANS"
    assert IN_LANGUAGE["wrong_backward"][4].items() <= found["wrong_backward"].items()
    assert ONE_SHARD.items() <= found["stale_shard"].items()
    found = find_by_twins(planted, "convolutions", ["halo_off_by_one"])
    assert found["halo_off_by_one"]["operator"]["module"] == "0"


@pytest.mark.full
@pytest.mark.parametrize("suite", SUITES)
def test_a_twin_finds_every_fault(planted, suite):
    find_by_twins(planted, suite, SUITES[suite][1])


def test_an_operator_of_an_archive_is_named_with_its_source_line(planted):
    import lockstep
    import torch

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = torch.nn.Linear(3, 4), torch.nn.Linear(4, 1)

        def forward(self, x):
            hidden = self.first(x).tanh()  # The faulty line.
            return self.second(hidden).square().mean()

    data = torch.randn(8, 3)
    lockstep.export(Net(), {"x": data}, planted.folder / "net.pt2")
    save_file({"x": data.numpy()}, planted.folder / "x.safetensors")
    job = tiny_job(model={"exported": "net.pt2"}, data={"tensors": "x.safetensors"}, batch_size=8)
    faulty = {"labels": {"fault": "wrong_archive_operator"}} | SHARDS
    out = planted("run", planted.write(job | {"compare": {"candidates": [faulty]}}), code=1).stdout
    line = int(re.findall(r"differs is aten::tanh \(\S*faults_test.py:(\d+)\)", out)[0])
    assert Path(__file__).read_text().splitlines()[line - 1].endswith("# The faulty line.")


AUDITED = LANGUAGE | {"steps": 10, "audit": {"every": 3}, "checkpoint": {"every": 4}}


@pytest.mark.parametrize(
    ("fault", "mesh"),
    [
        ("bad_device", {"shard": 3}),
        pytest.param("bad_device", {"pipeline": 3}, marks=pytest.mark.full),
        ("passing_fault", {"replicate": 2}),
    ],
)
def test_an_audit_names_the_device_and_redoes_its_work(planted, fault, mesh):
    calm = planted.run(AUDITED | {"audit": {"every": 100}})
    planted.start_coordinator()
    planted.start_worker("one", 3)
    job = planted.run(AUDITED | {"mesh": mesh, "labels": {"fault": fault}})
    assert planted.events(job["id"], "ATTEMPT_FAILED") == [
        "rank 1 on worker one: its device gave a wrong result for aten::linear in "
        "model.layers.1.mlp.up_proj in step 6"
    ]
    assert planted.workers()["one"]["quarantined_slots"] == [1]
    assert job["runs"][0]["fingerprint"] == calm["runs"][0]["fingerprint"]


@pytest.mark.full
def test_two_devices_that_always_disagree_fail_the_job_before_it_saves_their_work(planted):
    job = planted.run(
        AUDITED | SHARDS | {"audit": {"every": 100}, "labels": {"fault": "bad_device"}}, code=3
    )
    assert "the devices of ranks 0 and 1 disagree on aten::linear" in job["error"]
    assert planted.checkpoints(job["id"]) == [4]


@pytest.mark.parametrize(
    ("job", "mesh"),
    [
        (CONVOLUTIONS, {"replicate": 2, "spatial": 2}),
        (
            LANGUAGE | {"cut": {"data": 3, "tensor": 2}, "precision": "fp16", "recompute": True},
            {"pipeline": 2, "tensor": 2},
        ),
    ],
)
@pytest.mark.full
def test_an_audit_of_sound_devices_changes_nothing(cli, planted, job, mesh):
    done = cli.run(job | {"compare": {"candidates": [{"mesh": mesh, "audit": {"every": 1}}]}})
    assert (done["verdict"], done["runs"][1]["attempts"]) == ("IDENTICAL", 1)
