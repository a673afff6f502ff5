"""Exported models train as they do in PyTorch, with the same bits on any mesh."""

import copy
import json
import zipfile

import oracle
import pytest
import torch
import zoo
from exported import archive_job, export, widened
from harness import read_metrics, sweep
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

pytestmark = pytest.mark.usefixtures("shared_cluster")


def by_micro_batches(model, batch, loss):
    """Batch norm sees one micro-batch at a time, and keeps the running statistics of the first."""
    targets = list(batch.values())[-1] != 255
    total, buffers = 0, None
    for rows in torch.arange(len(targets)).tensor_split(3):
        value = loss(model, **{name: column[rows] for name, column in batch.items()})
        value = value * targets[rows].sum() / targets.sum()
        value.backward()
        total += value.item()
        buffers = buffers or {name: buffer.clone() for name, buffer in model.named_buffers()}
    model.load_state_dict(buffers, strict=False)
    return total


# The quick cases of cut_archives_test.py have four more of these models.
@pytest.mark.parametrize(
    "name", sweep(zoo.MODELS, quick=["mobilenet", "gemma2", "recurrent", "routed"])
)
def test_matches_pytorch_and_itself_on_three_ranks(cli, name):
    torch.manual_seed(0)
    model, data, loss = zoo.MODELS[name]()
    export(cli, model, data, loss)
    # Batch norm over three samples magnifies fp32's rounding within a step or two.
    has_batch_norm = any(isinstance(module, nn.BatchNorm2d) for module in model.modules())
    job = archive_job(cli, data, precision="fp64" if has_batch_norm else "fp32")
    result = cli.run(job | {"compare": {"candidates": [{"name": "sharded", "mesh": {"shard": 3}}]}})
    assert result["verdict"] == "IDENTICAL"

    if has_batch_norm:
        model, data = model.double(), widened(data)
    backward = by_micro_batches if has_batch_norm else oracle.whole_batch
    stock = oracle.optimizer_of(job, model.parameters())
    curves = oracle.train(model, data, job, stock, loss or oracle.own_loss, backward)
    oracle.assert_agrees(
        cli.folder / "out/sharded", curves, model, 1e-8 if has_batch_norm else 2e-5
    )
    model.load_state_dict(load_file(cli.folder / "out/sharded/model.safetensors"))


# The model has 3×4, 1×4 and scalar tensors, so shards are uneven or empty. Their padding must
# enter no mean, norm or export.
def test_awkward_tensors_on_two_three_and_four_ranks(cli):
    model, data, _ = zoo.awkward()
    export(cli, model, data)
    meshes = [{"shard": 2}, {"shard": 3}, {"shard": 4}, {"replicate": 2, "shard": 2}]
    optimizer = {"adamw": {"lr": 0.01, "weight_decay": 0.5}, "clip_norm": 0.01}
    job = archive_job(
        cli, data, optimizer=optimizer, compare={"candidates": [{"mesh": mesh} for mesh in meshes]}
    )
    assert cli.run(job)["verdict"] == "IDENTICAL"
    curves = oracle.train(model, data, job, oracle.optimizer_of(job, model.parameters()))
    oracle.assert_agrees(cli.folder / "out/candidate-3", curves, model)


class Net(nn.Module):
    """Three layers, with `middle` applied after the second."""

    def __init__(self, middle=lambda x: x):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(6, 6) for _ in range(3))
        self.middle = middle

    def forward(self, x, y):
        hidden = self.middle(self.layers[1](self.layers[0](x)))
        return functional.cross_entropy(self.layers[2](hidden), y)


def rows():
    return {"x": torch.randn(10, 6), "y": torch.randint(6, (10,))}


def save_plain(cli, model, data, size=5, decompose=False):
    program = torch.export.export(model, (data["x"][:size], data["y"][:size]))
    torch.export.save(
        program.run_decompositions({}) if decompose else program, cli.folder / "model.pt2"
    )


def test_a_static_archive_takes_exactly_the_micro_batch_that_it_was_exported_with(cli):
    model, data = Net(), rows()
    model.layers[0].weight.data = model.layers[0].weight.data.t()
    save_plain(cli, model, data)
    assert "micro-batch of 10 samples, but model.exported takes exactly 5" in cli.refusal(
        archive_job(cli, data)
    )
    job = archive_job(cli, data, mesh={"shard": 2})
    cli.run(job)
    curves = oracle.train(model, data, job, oracle.optimizer_of(job, model.parameters()))
    oracle.assert_agrees(cli.folder / "out", curves, model)


@pytest.mark.parametrize("decompose", [False, True])
def test_buffers_are_written_in_training_and_only_read_in_validation(cli, decompose):
    model, data = Net(nn.BatchNorm1d(6)), rows()
    save_plain(cli, model, data, 10, decompose)
    job = archive_job(cli, data, validation={"data": {"tensors": "rows.safetensors"}})
    cli.run(job)
    curves = oracle.train(model, data, job, oracle.optimizer_of(job, model.parameters()))
    curves["val_loss"] = [None, None, model.eval()(**data).item()]
    oracle.assert_agrees(cli.folder / "out", curves, model)


def test_every_rank_validates_with_the_buffers_of_the_first_micro_batch(cli):
    model, data = Net(nn.BatchNorm1d(6)), rows()
    export(cli, model, data)
    cli.run(
        archive_job(
            cli,
            data,
            batch_size=9,
            mesh={"shard": 3},
            validation={"data": {"tensors": "rows.safetensors"}},
        )
    )
    model.load_state_dict(load_file(cli.folder / "out/model.safetensors"))
    assert read_metrics(cli.folder / "out")["val_loss"][-1] == pytest.approx(
        model.eval()(**data).item(), rel=1e-5
    )


class Noise(nn.Module):
    """Each weight's gradient is the mean or the mean square of one random operator."""

    def __init__(self):
        super().__init__()
        self.weights = nn.Parameter(torch.zeros(2, 12))

    def forward(self, x):
        draws = [
            functional.dropout(x, 0.25),
            functional.dropout(x.clone(), 0.5, inplace=True),
            functional.dropout1d(x, 0.5),
            torch.rand_like(x),
            torch.rand(x.shape),
            torch.randn_like(x),
            torch.randint(2, 6, x.shape).float(),
            torch.empty_like(x).uniform_(-1, 3),
            torch.empty_like(x).normal_(1, 0.5),
            torch.empty_like(x).bernoulli_(0.3),
            torch.bernoulli(x * 0.6),
            functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
        ]
        flat = torch.stack(draws).flatten(1)
        return (self.weights * torch.stack([flat.mean(1), flat.square().mean(1)])).sum()


def test_random_operators_have_their_distributions_on_any_mesh(cli):
    model, data = Noise(), {"x": torch.ones(60, 300, 2)}
    export(cli, model, data)
    candidates = [{"mesh": {"shard": 3}}]
    job = archive_job(
        cli,
        data,
        steps=1,
        batch_size=60,
        optimizer={"sgd": {"lr": 1}},
        compare={"candidates": candidates},
    )
    result = cli("run", cli.write(job), "--out", "out")
    assert "IDENTICAL" in result.stdout
    assert "warning" not in result.stderr
    model(**data).backward()
    moments = -load_file(cli.folder / "out/reference/model.safetensors")["weights"]
    torch.testing.assert_close(moments, model.weights.grad, rtol=0.04, atol=0.04)


def test_writes_in_place_do_not_merge_units(cli):
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = nn.Linear(6, 6)
            self.blocks = nn.ModuleList(nn.Sequential(nn.Tanh(), nn.Linear(6, 6)) for _ in range(3))

        def forward(self, x, y):
            x = self.first(x)
            for block in self.blocks:
                x += block(x)
            return 0.5 * functional.cross_entropy(x, y)

    model, data = Residual(), rows()
    data["y"][:3] = -100
    export(cli, model, data)
    job = archive_job(cli, data, mesh={"shard": 2})
    assert cli.json("plan", cli.write(job))["runs"][0]["units"] == [
        "first",
        "blocks.0",
        "blocks.1",
        "blocks.2",
    ]
    cli.run(job)
    curves = oracle.train(model, data, job, oracle.optimizer_of(job, model.parameters()))
    oracle.assert_agrees(cli.folder / "out", curves, model)


@torch.library.custom_op("tests::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return x * 2


double.register_fake(torch.empty_like)


def in_autocast(x):
    with torch.autocast("cpu"):
        return (x @ x.t() @ x).float()


@pytest.mark.parametrize(
    ("middle", "named"),
    [
        (lambda x: x[:, torch.randperm(6)], "aten::randperm"),
        (lambda x: x + double(x.detach()), "tests.double"),
        (lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), "higher_order.cond"),
        (in_autocast, "autocast"),
    ],
)
def test_a_refusal_names_the_operator_and_the_source_line(cli, middle, named):
    data = rows()
    save_plain(cli, Net(middle), data, 10)
    error = cli.refusal(archive_job(cli, data))
    assert named in error
    assert "archives_test.py:" in error


def rewrite(cli, edit):
    """Applies `edit` to the archive's entries, by name, with those in JSON parsed."""
    path = cli.folder / "model.pt2"
    with zipfile.ZipFile(path) as archive:
        entries = {name.split("/", 1)[1]: archive.read(name) for name in archive.namelist()}
    entries = {
        name: json.loads(content) if name.endswith(".json") else content
        for name, content in entries.items()
    }
    edit(entries)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in entries.items():
            archive.writestr(
                f"model/{name}", json.dumps(content) if name.endswith(".json") else content
            )


def first_weight(entries):
    return entries["data/weights/model_weights_config.json"]["config"]["layers.0.weight"]


def read_a_file(entries):
    nodes = entries["models/model.json"]["graph_module"]["graph"]["nodes"]
    inputs = [{"name": "filename", "arg": {"as_string": "tokens.npy"}}]
    nodes.insert(
        0,
        copy.deepcopy(nodes[0]) | {"target": "torch.ops.aten.from_file.default", "inputs": inputs},
    )


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (read_a_file, "aten::from_file"),
        (lambda entries: first_weight(entries).update(use_pickle=True), "pickle"),
        (
            lambda entries: first_weight(entries)["tensor_meta"]["sizes"][0].update(as_int=1 << 62),
            "more than 2^40 elements",
        ),
        (
            lambda entries: first_weight(entries)["tensor_meta"]["sizes"][0].update(as_int=1 << 30),
            "needs more than",
        ),
        (
            lambda entries: entries.update({"data/weights/weight_0": b"1234"}),
            "needs more than the 4 bytes",
        ),
        (
            lambda entries: entries["models/model.json"]["schema_version"].update(major=9),
            "version 9",
        ),
        (lambda entries: entries.pop("models/model.json"), "not an archive"),
    ],
)
def test_a_tampered_archive_is_refused(cli, edit, named):
    data = rows()
    save_plain(cli, Net(), data, 10)
    rewrite(cli, edit)
    assert named in cli.refusal(archive_job(cli, data))


def test_data_that_does_not_fit_the_archive_is_refused(cli):
    data = rows()
    export(cli, Net(), data)
    assert "has no y; the model takes x, y" in cli.refusal(archive_job(cli, {"x": data["x"]}))
    assert "takes exactly 6" in cli.refusal(archive_job(cli, data | {"x": torch.randn(10, 7)}))
    assert "takes 0 to 5" in cli.refusal(archive_job(cli, data | {"y": data["y"] + 6}))
    assert "takes integers" in cli.refusal(archive_job(cli, data | {"y": data["y"].float()}))
    torch.export.save(torch.export.export(nn.Linear(6, 6), (data["x"],)), cli.folder / "model.pt2")
    assert "first output must be the loss" in cli.refusal(archive_job(cli, {"input": data["x"]}))
    path = cli.folder / "model.pt2"
    path.write_bytes(path.read_bytes()[:-100])
    assert "model.pt2: it is truncated" in cli.refusal(archive_job(cli, data))


class NearlyFusable(nn.Module):
    """Each of the first three lines of `forward` has a fused form, and no later one does."""

    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(6, 6), nn.RMSNorm(6, eps=0.1)
        self.weight = nn.Parameter(torch.rand(6) + 0.5)

    def forward(self, x, y):
        x = self.norm(self.linear(x))
        x = self.weight * (x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 0.1)).float()
        x = self.linear(x) * functional.silu(x)
        x = self.weight * (x * torch.rsqrt(x.pow(2).mean(-2, keepdim=True) + 0.1))
        x = self.weight * (x * torch.rsqrt(x.pow(4).mean(-1, keepdim=True) + 0.1))
        x = self.weight * (x * torch.rsqrt(x.cos().pow(2).mean(-1, keepdim=True) + 0.1))
        x = self.weight[:1] * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.1))
        gate = self.linear(x)
        opened = functional.silu(gate.detach())
        gate += 1
        return functional.cross_entropy((opened * gate).sum(1), y)


def test_only_what_equals_a_fused_operator_is_fused(cli):
    torch.manual_seed(0)
    model, data = NearlyFusable(), {"x": torch.randn(20, 6, 6), "y": torch.randint(6, (20,))}
    data["y"][3] = -100
    export(cli, model, data)
    job = archive_job(cli, data, profile={"steps": [2, 2]})
    cli.run(job)
    events = json.loads((cli.folder / "out/profile.json").read_text())["traceEvents"]
    fused = [event["name"] for event in events if event["name"].startswith("lockstep::")]
    wanted = ["rms_norm", "rms_norm", "swiglu", "cross_entropy_loss"]
    assert fused[:4] == [f"lockstep::{name}" for name in wanted]
    # The operators after the forward only sum and clip the gradients.
    assert set(fused[4:]) <= {
        f"lockstep::{name}" for name in ("pack_", "measure", "roots", "scale_")
    }
    curves = oracle.train(model, data, job, oracle.optimizer_of(job, model.parameters()))
    oracle.assert_agrees(cli.folder / "out", curves, model)
