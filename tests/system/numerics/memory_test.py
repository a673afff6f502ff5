"""What a rank keeps in memory, layer by layer and in all, and how well `plan` foresees it."""

import lockstep
import numpy as np
import pytest
import torch
import torchvision
import transformers
import zoo
from harness import TINY_LLAMA, on_meshes, sweep, tiny_job
from safetensors.torch import save_file

pytestmark = pytest.mark.usefixtures("shared_cluster")

DEEP = {"vocab_size": 101, "hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 48}
DEEP |= {"num_attention_heads": 4}


def peaks(cli, job):
    """Returns each run's plan and measured peak of memory, once it has checked that they agree."""
    plans = cli.json("plan", cli.write(job))["runs"]
    measured = [int(run["peak_tensor_bytes"]) for run in cli.json("run", "job.yaml")["runs"]]
    planned = [max(int(rank["peak_tensor_bytes"]) for rank in plan["ranks"]) for plan in plans]
    print(
        "planned / measured:",
        [round(one / other, 3) for one, other in zip(planned, measured, strict=True)],
    )
    assert planned == pytest.approx(measured, rel=0.2)
    return plans, measured


def test_each_sharding_keeps_what_the_docs_say(cli):
    candidates = [
        {"mesh": {"shard": 4}, "sharding": name}
        for name in ("optimizer", "gradients", "parameters")
    ]
    data = {"tokens": "tokens.npy", "sequence_length": 2}
    job = tiny_job(model={"llama": DEEP}, data=data, steps=2, batch_size=4)
    plans, measured = peaks(
        cli, job | {"compare": {"reference": {"mesh": {"replicate": 4}}, "candidates": candidates}}
    )
    model_bytes = 4 * int(plans[0]["parameters"])
    # Sharding the optimizer keeps a whole gradient only until its bucket is summed.
    at_most = [1 + 1 + 2, 1 + 1 + 2 / 4, 1 + 1 / 4 + 2 / 4, 1 / 4 + 1 / 4 + 2 / 4]
    at_least = [at_most[0], at_most[2], at_most[2], at_most[3]]
    for peak, least, most in zip(measured, at_least, at_most, strict=True):
        assert least <= peak / model_bytes <= most + 0.12


def test_no_rank_holds_the_whole_model_even_as_it_loads(cli):
    job = tiny_job(model={"llama": DEEP}, steps=1, batch_size=6, optimizer={"sgd": {}})
    cli.run(job)
    data = {"tokens": "tokens.npy", "sequence_length": 2}
    run = cli.json(
        "run",
        cli.write(job | {"model": {"hugging_face": "out"}, "data": data, "mesh": {"shard": 6}}),
    )["runs"][0]
    assert (
        int(run["peak_tensor_bytes"]) < 0.5 * (cli.folder / "out/model.safetensors").stat().st_size
    )


@pytest.mark.parametrize(
    "model",
    [
        {"llama": DEEP | {"num_hidden_layers": 4, "vocab_size": 2000, "num_key_value_heads": 2}},
        {
            "gpt2": {
                "vocab_size": 2000,
                "n_embd": 128,
                "n_layer": 3,
                "n_head": 4,
                "n_positions": 128,
            }
        },
    ],
)
def test_plan_foresees_activations_and_partial_sums(cli, model):
    candidates = [{"mesh": {"shard": 2}}, {"mesh": {"replicate": 3}}]
    data = {"tokens": "tokens.npy", "sequence_length": 128}
    peaks(
        cli,
        tiny_job(
            model=model, data=data, steps=2, batch_size=12, compare={"candidates": candidates}
        ),
    )


@pytest.mark.parametrize("family", sweep(["resnet", "vit"], quick=["vit"]))
def test_plan_foresees_an_archive(cli, family):
    images, labels = torch.randn(32, 3, 64, 64), torch.randint(2, (32,))
    if family == "resnet":
        model = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [2, 1, 1, 1])
        data, loss = {"x": images, "y": labels}, zoo.classify
    else:
        sizes = {
            "hidden_size": 64,
            "intermediate_size": 256,
            "num_attention_heads": 4,
            "num_hidden_layers": 4,
        }
        model = transformers.ViTForImageClassification(
            transformers.ViTConfig(**sizes, image_size=64, patch_size=8)
        )
        data, loss = {"pixel_values": images, "labels": labels}, None
    lockstep.export(
        model,
        {name: column[:2] for name, column in data.items()},
        cli.folder / "model.pt2",
        loss=loss,
    )
    save_file(data, cli.folder / "rows.safetensors")
    job = tiny_job(
        model={"exported": "model.pt2"},
        data={"tensors": "rows.safetensors"},
        steps=2,
        batch_size=32,
    )
    peaks(cli, job | {"compare": {"candidates": [{"mesh": {"shard": 2}}]}})


def test_plan_needs_no_weights_and_counts_the_traffic(cli):
    large = {
        "hidden_size": 8192,
        "intermediate_size": 28672,
        "num_hidden_layers": 80,
        "num_attention_heads": 64,
    }
    job = tiny_job(
        model={"llama": large | {"num_key_value_heads": 8}}, batch_size=64, mesh={"shard": 64}
    )
    plan = cli.json("plan", cli.write(job))["runs"][0]
    assert int(plan["parameters"]) == 68_976_648_192
    # Every parameter is all-gathered twice and reduce-scattered once.
    assert int(plan["ranks"][0]["sent_bytes"]) == pytest.approx(
        3 * 4 * int(plan["parameters"]) * 63 / 64, rel=0.01
    )


def test_memory_does_not_grow_with_a_tokens_file(cli):
    def peak(count):
        np.save(cli.folder / "tokens.npy", np.ones(count, np.uint16))
        return int(cli.json("run", cli.write(tiny_job()))["runs"][0]["peak_memory_bytes"])

    assert peak(30_000_000) < peak(3_000_000) + 10_000_000


def test_the_memory_of_each_layer_is_recorded(cli):
    linear = {"linear": {"in_features": 10, "out_features": 10}}
    layers = [linear, "relu", linear, "relu", linear]
    job = tiny_job(
        model={"layers": layers},
        data={"synthetic": {"samples": 32, "shape": [10]}},
        loss="mse",
        steps=1,
        batch_size=32,
        gather_groups=["2", "4"],
        prefetch=False,
        mesh={"shard": 2},
    )
    done = cli.run(job)
    profile = cli.json("memory", done["id"])
    records = profile["records"]
    names = [*"01234", "loss"]
    assert [record["name"] for record in records] == names + names[::-1]
    gathers = [
        (r["direction"], r["name"], int(r["gathered_bytes"]), int(r["cumulative_bytes"]))
        for r in records
    ]
    assert [gather for gather in gathers if gather[2] > 0] == [
        ("FORWARD", "0", 440, 440),
        ("FORWARD", "2", 440, 880),
        ("FORWARD", "4", 440, 880),
        ("BACKWARD", "4", 440, 0),
        ("BACKWARD", "2", 440, 0),
    ]
    assert [int(record["parameter_bytes"]) for record in records[:5]] == [440, 0, 440, 0, 440]
    assert [int(record["activation_bytes"]) for record in records] == [640] * 5 + [4] + [
        640
    ] * 5 + [0]
    summary = profile["summary"]
    assert int(summary["total_activation_bytes"]) == 5 * 640 + 4
    assert (
        0
        < int(summary["peak_allocated_bytes"])
        <= int(done["runs"][0]["peak_tensor_bytes"])
        < int(summary["peak_reserved_bytes"])
    )
    assert summary["largest_activations"][-1]["name"] == "loss"
    assert "CUMULATIVE" in cli("memory", done["id"]).stdout
    assert "stages 0 to 0" in cli("memory", done["id"], "--stage", "1", code=2).stderr


def test_recompute_saves_the_memory_that_plan_foresees(cli):
    model = {"llama": TINY_LLAMA | {"num_hidden_layers": 8}}
    job = on_meshes(
        tiny_job(model=model, data={"tokens": "tokens.npy", "sequence_length": 128}, steps=2), {}
    )
    job["compare"]["candidates"][0]["recompute"] = True
    kept, recomputed = (int(run["peak_tensor_bytes"]) for run in cli.run(job)["runs"])
    assert recomputed < 0.4 * kept
    assert int(
        cli.json("plan", "job.yaml")["runs"][1]["ranks"][0]["peak_tensor_bytes"]
    ) == pytest.approx(recomputed, rel=0.2)
