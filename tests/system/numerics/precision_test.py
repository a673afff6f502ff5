"""Mixed precision, alone and together with the options that save memory."""

import math

import lockstep
import oracle
import pytest
import torch
import transformers
import zoo
from harness import TINY_LLAMA, assert_same_exports, read_metrics, sweep, tiny_job
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional
from vision_oracle import ROWS, START, save_start

pytestmark = pytest.mark.usefixtures("shared_cluster")

LLAMA = {"llama": TINY_LLAMA | {"attention_dropout": 0.1, "tie_word_embeddings": True}}
GPT2 = {"gpt2": {"vocab_size": 101, "n_positions": 16, "n_embd": 24, "n_layer": 2, "n_head": 2}}


def linear(inner, outer, **more):
    return {"linear": {"in_features": inner, "out_features": outer} | more}


# Dropout is on and the reference does not recompute, so a recomputation must draw the same masks.
@pytest.mark.parametrize("precision", sweep(["fp32", "bf16", "fp16"], quick=["bf16"]))
def test_no_mesh_and_no_memory_option_changes_a_bit(cli, precision):
    candidates = [
        {"mesh": {"shard": 3}, "recompute": True, "prefetch": False, "bucket_size": 1000},
        {
            "mesh": {"pipeline": 2, "shard": 2},
            "reshard_after_forward": False,
            "gather_groups": ["*.mlp"],
            "recompute": True,
        },
        {"mesh": {"shard": 2, "tensor": 2}, "sharding": "optimizer", "recompute": True},
    ]
    job = tiny_job(
        model=LLAMA if precision == "bf16" else GPT2,
        precision=precision,
        steps=6,
        cut={"data": 4, "tensor": 2},
        optimizer={"adamw": {"lr": 1e-2}, "clip_norm": 0.1},
        compare={"candidates": candidates},
    )
    assert_same_exports(cli, cli.run(job))
    assert 0 in read_metrics(cli.folder / "out/reference")["skipped"]


@pytest.mark.parametrize("family", sweep(["resnet", "bert"], quick=["bert"]))
def test_an_archive_is_recomputed_in_bf16(cli, family):
    model, data, loss = getattr(zoo, family)()
    lockstep.export(model, oracle.batch_of(data, 0, 4), cli.folder / "model.pt2", loss=loss)
    save_file(data, cli.folder / "rows.safetensors")
    job = tiny_job(
        model={"exported": "model.pt2"},
        data=ROWS,
        precision="bf16",
        steps=2,
        compare={"candidates": [{"mesh": {"shard": 2}, "recompute": True}]},
    )
    assert_same_exports(cli, cli.run(job))


class Twice(nn.Sequential):
    def forward(self, x):
        return self[2](self[1](self[0](x))) + self[2](self[0](-x))


@pytest.mark.parametrize(
    ("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)]
)
def test_autocast_and_the_loss_scaler_match_pytorch(cli, precision, dtype):
    torch.manual_seed(0)
    model = Twice(nn.Linear(6, 20), nn.GELU(), nn.Linear(20, 3))
    data = {"x": torch.randn(14, 6), "y": 30 * torch.randn(14, 3)}

    def loss(model, x, y):
        return functional.mse_loss(model(x), y)

    lockstep.export(model, data, cli.folder / "model.pt2", loss=loss)
    save_file(data, cli.folder / "rows.safetensors")
    job = tiny_job(
        model={"exported": "model.pt2"},
        data=ROWS,
        precision=precision,
        steps=10,
        optimizer={"sgd": {"lr": 1e-3}},
    )
    cli.run(job)

    optimizer = oracle.optimizer_of(job, model.parameters())
    scaler = torch.amp.GradScaler("cpu", enabled=precision == "fp16")
    curves = {"loss": [], "loss_scale": []}
    for step in range(10):
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype, cache_enabled=False):
            value = loss(model, **oracle.batch_of(data, step, 7))
        curves["loss"].append(value.item())
        curves["loss_scale"].append(scaler.get_scale() if scaler.is_enabled() else None)
        scaler.scale(value).backward()
        scaler.step(optimizer)
        scaler.update()
    oracle.assert_agrees(cli.folder / "out", curves, model, 1e-6)
    assert set(read_metrics(cli.folder / "out")["skipped"]) == (
        {0, 1} if precision == "fp16" else {0}
    )


def test_a_llama_in_bf16_follows_transformers_and_all_gathers_its_matrices_in_bf16(cli):
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**TINY_LLAMA, initializer_range=0.2)
    )
    model.save_pretrained(cli.folder / "model")
    data = oracle.samples_of(torch.randint(101, (200,)), 9)
    save_file({name: rows.clone() for name, rows in data.items()}, cli.folder / "rows.safetensors")
    job = tiny_job(
        model={"hugging_face": "model"},
        data=ROWS,
        precision="bf16",
        mesh={"shard": 2},
        optimizer={"sgd": {"lr": 0.1}},
        prefetch=False,
    )
    done = cli.run(job)
    loss = torch.autocast("cpu", torch.bfloat16)(oracle.own_loss)
    oracle.assert_agrees(
        cli.folder / "out",
        oracle.train(model, data, job, oracle.optimizer_of(job, model.parameters()), loss),
        model,
        1e-2,
    )

    records = cli.json("memory", done["id"])["records"]
    gathered = sum(
        int(record["gathered_bytes"]) for record in records if record["direction"] == "FORWARD"
    )
    assert gathered == sum(
        p.numel() * (4 if "norm" in name or "embed" in name else 2)
        for name, p in model.named_parameters()
    )


def one_weight_job(cli, inputs, targets, **changes):
    model = nn.Sequential(nn.Linear(inputs.shape[1], 1, bias=False))
    nn.init.zeros_(model[0].weight)
    save_start(cli, model, {"input": inputs, "target": targets})
    return tiny_job(
        model={"layers": [linear(inputs.shape[1], 1, bias=False)]} | START,
        data=ROWS,
        loss="mse",
        **changes,
    )


# One large term and four small ones make a gradient of 257, which bf16 cannot hold.
@pytest.mark.parametrize("micro_batches", [2, 8])
def test_sums_and_weights_stay_in_fp32(cli, micro_batches):
    inputs = torch.tensor([256, 0, 0, 0, 0.25, 0.25, 0.25, 0.25])[:, None]
    cli.run(
        one_weight_job(
            cli,
            inputs,
            torch.full((8, 1), -4.0),
            precision="bf16",
            steps=1,
            batch_size=8,
            optimizer={"sgd": {"lr": 1.0}},
            cut={"data": micro_batches},
            mesh={"shard": 2},
        )
    )
    assert load_file(cli.folder / "out/model.safetensors")["0.weight"].item() == -257


# In step 1 only the last of 512 gradients overflows, and it lies in rank 1's shard.
def test_an_inf_in_one_shard_makes_every_rank_skip(cli):
    inputs = torch.ones(4, 512)
    inputs[0, -1] = 60000
    job = one_weight_job(
        cli,
        inputs,
        torch.full((4, 1), 2.0**-4),
        precision="fp16",
        steps=2,
        batch_size=2,
        optimizer={"sgd": {"lr": 1.0}},
        mesh={"shard": 2},
    )
    done = cli.run(job)
    metrics = read_metrics(cli.folder / "out")
    assert (metrics["skipped"], metrics["loss_scale"]) == ([1, 0], [65536, 32768])
    assert math.isinf(metrics["grad_norm"][0])
    assert "step 1 is skipped" in cli("logs", done["id"]).stdout
    assert load_file(cli.folder / "out/model.safetensors")["0.weight"].unique().tolist() == [
        2.0**-3
    ]


def test_a_loss_that_no_scale_can_make_finite_fails_the_run(cli):
    job = one_weight_job(
        cli,
        torch.full((2, 1), torch.nan),
        torch.ones(2, 1),
        precision="fp16",
        steps=40,
        batch_size=2,
    )
    assert "step 3: the loss is not finite" in cli.run(job, code=3)["error"]


def test_a_gradient_that_overflows_at_the_least_scale_fails_the_run(cli):
    def loss(model, x):
        return model(x).mul(0).sum().sqrt()

    save_file(data := {"x": torch.ones(2, 1)}, cli.folder / "rows.safetensors")
    lockstep.export(nn.Linear(1, 1), data, cli.folder / "model.pt2", loss=loss)
    job = tiny_job(model={"exported": "model.pt2"}, data=ROWS, precision="fp16", steps=40)
    assert "step 31: the gradient is not finite" in cli.run(job, code=3)["error"]
