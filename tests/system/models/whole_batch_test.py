"""An exported loss has the whole batch's value on every cut and mesh, or the user is told."""

import copy

import pytest
import torch
from exported import archive_job, assert_trains_as_eager, export, widened
from harness import assert_same_exports, on_meshes, read_metrics, sweep
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional

pytestmark = pytest.mark.usefixtures("shared_cluster")

WHOLE = {"whole_batch": True}


class Encoder(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(
            [nn.Conv1d(2, 4, 3, padding=1), nn.Conv1d(4, 4, 3, padding=1), nn.Linear(4, 6)]
        )
        self.drop = nn.Dropout(dropout)

    def forward(self, x):
        return self.blocks[2](self.drop(self.blocks[1](self.blocks[0](x).tanh()).mean(2)))


def in_batch_negatives(model, x, other, y):
    return functional.cross_entropy(model(x) @ model(other).T, torch.arange(len(x)))


def with_z_loss(model, x, other, y):
    logits = model(x)
    z_loss = logits.logsumexp(1)[y != -100].square().mean()
    return functional.cross_entropy(logits, y) + 0.1 * z_loss + 0.01 * logits.square().mean()


def both(model, **batch):
    return in_batch_negatives(model, **batch) + with_z_loss(model, **batch)


def pairs(rows=16):
    generator = torch.Generator().manual_seed(rows)
    x, other = 3 * torch.randn(2, rows, 2, 6, generator=generator)
    labels = torch.tensor([0, 2, -100, -100, 5, -100, -100, -100]).repeat(rows)[:rows]
    return {"x": x, "other": other, "y": labels}


def test_in_batch_negatives_get_the_warning_or_the_whole_batch(cli):
    model, data = Encoder(), pairs()
    export(cli, model, data, in_batch_negatives)
    job = archive_job(cli, data, batch_size=8, mesh={"shard": 2})
    (warning,) = cli.run(job)["warnings"]
    line = in_batch_negatives.__code__.co_firstlineno + 1
    assert (
        f"may depend on cut.data, as aten::matmul ({__file__}:{line}) relates the rows" in warning
    )
    assert "whole_batch: true" in warning
    halves = [
        in_batch_negatives(model, **{name: rows[at : at + 4] for name, rows in data.items()}).item()
        for at in (0, 4)
    ]
    assert read_metrics(cli.folder / "out")["loss"][0] == pytest.approx(sum(halves) / 2)

    assert "warnings" not in cli.run(job | {"loss": WHOLE})
    assert_trains_as_eager(cli, job, model, data, in_batch_negatives)


def test_each_term_has_its_own_count_although_a_micro_batch_has_no_target(cli):
    model, data = Encoder(), pairs()
    export(cli, model, data, with_z_loss)
    job = archive_job(cli, data, batch_size=4, mesh={"shard": 2})
    assert "warnings" not in cli.run(job)
    assert_trains_as_eager(cli, job, model, data, with_z_loss)


def test_a_term_with_no_target_in_the_whole_batch_is_0(cli):
    model, data = Encoder(), pairs()
    export(cli, model, data, with_z_loss)
    data["y"][:] = -100
    job = archive_job(cli, data, cut={"data": 3})
    cli.run(job)
    assert_trains_as_eager(cli, job, model, data, lambda m, x, **_: 0.01 * m(x).square().mean())


CUT = {"data": 6, "tensor": 2, "spatial": 2}
MESHES = {
    "data": [{"shard": 3}, {"replicate": 2, "shard": 2}],
    "model": [{"pipeline": 2, "tensor": 2}, {"spatial": 2, "shard": 2}],
    "six": [{"shard": 6}, {"pipeline": 3, "replicate": 2}],
}


def cut_job(cli, data, **changes):
    job = archive_job(cli, data, batch_size=8, cut=CUT, **changes)
    job["model"]["tensor_plan"] = {"column": ["blocks.0", "blocks.2"], "row": ["blocks.1"]}
    return job


@pytest.mark.parametrize("meshes", sweep(MESHES, quick=["data", "model"]))
@pytest.mark.parametrize("loss", [both, with_z_loss])
def test_the_bits_are_the_same_on_every_mesh(cli, loss, meshes):
    model, data, held_out = Encoder(), pairs(), pairs(11)
    export(cli, model, data, loss)
    save_file(
        {name: rows.clone() for name, rows in held_out.items()}, cli.folder / "held.safetensors"
    )
    job = cut_job(
        cli, data, loss=WHOLE if loss is both else None, recompute=True, audit={"every": 2}
    )
    job["validation"] = {"data": {"tensors": "held.safetensors"}}
    result = cli.run(on_meshes(job, *MESHES[meshes]))
    assert_same_exports(cli, result)
    assert_trains_as_eager(cli, job, model, data, loss, "out/reference")

    # The last batch has three rows, which are fewer than the micro-batches.
    model.load_state_dict(load_file(cli.folder / "out/reference/model.safetensors"))
    batches = [
        {name: rows[part] for name, rows in held_out.items()} for part in (slice(8), slice(8, 11))
    ]
    # With exactly one cross-entropy a batch is weighted by its targets, and otherwise by its rows.
    weights = [len(one["y"]) if loss is both else int((one["y"] != -100).sum()) for one in batches]
    losses = [loss(model, **batch).item() for batch in batches]
    wanted = (losses[0] * weights[0] + losses[1] * weights[1]) / sum(weights)
    found = {
        read_metrics(cli.folder / "out" / run["name"])["val_loss"][-1] for run in result["runs"]
    }
    assert list(found) == [pytest.approx(wanted, rel=2e-5)]


def test_a_resume_on_another_mesh_gives_the_same_bits(cli):
    data = pairs()
    export(cli, Encoder(dropout=0.2), data, both)
    job = cut_job(cli, data, loss=WHOLE, precision="bf16", steps=4, mesh={"shard": 2})
    wanted = cli.run(job)["runs"][0]["fingerprint"]
    half = cli.run(job | {"steps": 2})
    resumed = cli.json("resume", half["id"], "--steps", 4, "--mesh", "pipeline=2,tensor=2")
    assert resumed["runs"][0]["fingerprint"] == wanted


def drops_out_everywhere(model, x, other, y):
    """Drops from time-major rows, from two joined views, from weights, and from the whole batch."""
    x = model.drop(x.permute(2, 0, 1)).permute(1, 2, 0)
    views = model.drop(model(torch.cat([x, other])) + model.drop(model.blocks[2].bias))
    scores = model.drop(views[: len(x)] @ views[len(x) :].T)
    return functional.cross_entropy(scores, torch.arange(len(x)))


def test_dropout_draws_the_same_masks_for_every_cut_wherever_the_rows_lie(cli):
    model, data = Encoder(dropout=0.3).double(), widened(pairs())
    export(cli, model, data, drops_out_everywhere)
    job = archive_job(cli, data, batch_size=8, precision="fp64", loss=WHOLE)
    losses = []
    for tiles in (1, 3):
        assert "warnings" not in cli.run(job | {"cut": {"data": tiles}})
        losses.append(read_metrics(cli.folder / "out")["loss"])
    assert losses[1] == pytest.approx(losses[0], rel=1e-10)
    first = {name: rows[:8] for name, rows in data.items()}
    assert losses[0][0] != pytest.approx(
        drops_out_everywhere(copy.deepcopy(model).eval(), **first).item()
    )


def test_batch_norm_gets_the_warning_unless_it_is_synchronised(cli):
    model, data = nn.Sequential(Encoder(), nn.BatchNorm1d(6)), pairs()
    export(cli, model, data, with_z_loss)
    job = archive_job(cli, data, batch_size=8, cut={"data": 2})
    (warning,) = cli.json("plan", cli.write(job))["warnings"]
    assert "may depend on cut.data, as batch norm sees only some of the batch" in warning
    assert "warnings" not in cli.json("plan", cli.write(job | {"batch_norm": {"sync": True}}))
    assert "warnings" not in cli.json("plan", cli.write(job | {"cut": {"data": 1}}))


class Fixed(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.model, self.loss = Encoder(), loss

    def forward(self, x, other, y):
        return self.loss(self.model, x, other, y)


def test_an_archive_with_a_fixed_batch_is_analysed_too(cli):
    data = pairs()

    def save(loss):
        example = tuple(rows[:5].clone() for rows in data.values())
        torch.export.save(torch.export.export(Fixed(loss), example), cli.folder / "model.pt2")

    job = archive_job(cli, data, mesh={"shard": 2})
    save(with_z_loss)
    assert "warnings" not in cli.run(job)
    assert_trains_as_eager(cli, job, Fixed(with_z_loss), data)
    for loss in (in_batch_negatives, lambda model, x, other, y: model(x).sum() / len(x)):
        save(loss)
        (warning,) = cli.json("plan", cli.write(job))["warnings"]
        assert "export the model with a dynamic batch" in warning
    assert "dynamic batch" in cli.refusal(job | {"loss": WHOLE})


def test_whole_batch_is_never_ignored_in_silence(cli):
    data = pairs()
    export(cli, Encoder(), data, with_z_loss)
    job = archive_job(cli, data, loss=WHOLE)
    (warning,) = cli.json("plan", cli.write(job))["warnings"]
    assert "loss.whole_batch is not needed" in warning
    assert "brings its own" in cli.refusal(job | {"loss": WHOLE | {"mse": {}}})
    layers = {"layers": [{"linear": {"in_features": 2, "out_features": 2}}]}
    assert "only for model.exported" in cli.refusal(job | {"model": layers})


@pytest.mark.parametrize("factor", [None, 0.5])
def test_a_buffer_that_keeps_a_cross_entropy_gets_its_mean(cli, factor):
    def loss(model, x, other, y):
        mean = functional.cross_entropy(model(x), y)
        result = mean if factor is None else factor * mean
        model.total += mean.detach()
        return result

    model, data = Encoder(), pairs()
    model.total = nn.Buffer(torch.zeros(()))
    export(cli, model, data, loss)
    job = archive_job(cli, data, batch_size=8)
    cli.run(job)
    assert_trains_as_eager(cli, job, model, data, loss)


def test_a_statistic_in_a_buffer_leaves_the_loss_that_of_the_whole_batch(cli):
    def loss(model, x, other, y):
        model.peak = model(x).detach().max()
        return with_z_loss(model, x, other, y)

    model, data = Encoder(), pairs()
    model.peak = nn.Buffer(torch.zeros(()), persistent=False)
    export(cli, model, data, loss)
    job = archive_job(cli, data, batch_size=8, cut={"data": 4})
    result = cli.run(on_meshes(job, {"shard": 2, "pipeline": 2}))
    assert_same_exports(cli, result)
    assert f"aten::max ({__file__}:{loss.__code__.co_firstlineno + 1})" in result["warnings"][0]
    assert_trains_as_eager(cli, job, model, data, loss, folder="out/reference")
