"""Exported models, whose operators have other kernels and strides than on the exporter's CPU."""

import lockstep
import pytest
import torch
import zoo
from harness import tiny_job
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional

full = pytest.mark.full


def job_of(cli, model, data, loss=None, **changes):
    batch = {name: column[:4] for name, column in data.items()}
    lockstep.export(model, batch, cli.folder / "model.pt2", loss=loss)
    save_file(
        {name: rows.contiguous() for name, rows in data.items()}, cli.folder / "rows.safetensors"
    )
    return tiny_job(
        model={"exported": "model.pt2"},
        data={"tensors": "rows.safetensors", "shuffle": False},
        batch_size=10,
        optimizer={"sgd": {"lr": 0.001}},
        **changes,
    )


def assert_trains(cli, job):
    """Trains in bf16 and in fp32. Only fp32 follows a CPU closely enough to be compared."""
    for precision in ("bf16", "fp32"):
        done = cli.train(job | {"precision": precision})
        assert done.get("verdict", "IDENTICAL") == "IDENTICAL"
        assert done["state"] == "SUCCEEDED"
    cli.assert_follows_cpu(job, done, 1e-2)


@full
@pytest.mark.zoo
@pytest.mark.parametrize("name", zoo.MODELS)
def test_zoo(cli, name):
    torch.manual_seed(0)
    model, data, loss = zoo.MODELS[name]()
    assert_trains(
        cli, job_of(cli, model, data, loss, compare={"candidates": [{"mesh": {"shard": 2}}]})
    )


class Hostile(nn.Module):
    """Each line of `forward` would fail on CUDA unless Lockstep rewrote it."""

    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(16, 2, batch_first=True)
        self.dropping = nn.MultiheadAttention(16, 2, dropout=0.1, batch_first=True)
        self.linear = nn.Linear(16, 16)
        self.convolution = nn.Conv2d(1, 2, 3, padding=1, padding_mode="reflect")
        self.recurrent = nn.GRU(16, 16, batch_first=True)
        self.embedding = nn.Embedding(9, 16, sparse=True)

    def forward(self, x, y):
        x = x + self.embedding(y[:, :1])
        for attention in (self.attention, self.dropping):
            x = x + attention(x, x, x, need_weights=False)[0]
        h = self.linear(self.recurrent(x)[0])
        h[x > 1] = 0.0
        h = h.index_add(1, torch.arange(2), x[:, :2].to(h.dtype))
        heads = h.unflatten(2, (2, 8)).transpose(1, 2).contiguous()
        mixed = functional.scaled_dot_product_attention(heads, heads, heads)
        mixed = mixed * 2
        mixed.view(-1, 8)[:, 0] = 1
        image = self.convolution(mixed.flatten(1, 2)[:, None])
        image = functional.interpolate(image, scale_factor=1.5, mode="bilinear")
        # The CPU, on which this test is rehearsed, antialiases only in fp32.
        image = functional.interpolate(
            image.float(), scale_factor=1.5, mode="bicubic", antialias=True
        )
        image = functional.adaptive_avg_pool2d(image, 7) + functional.adaptive_max_pool2d(image, 7)
        volume = functional.interpolate(image[:, None], (4, 6, 6), mode="trilinear")
        volume = functional.pad(volume, (1, 1, 1, 1, 1, 1), mode="replicate")
        volume = functional.avg_pool3d(volume, 2, 1) + functional.max_pool3d(volume, 2, 1)
        volume = functional.adaptive_avg_pool3d(volume, 3) + functional.adaptive_max_pool3d(
            volume, 3
        )
        logits = functional.interpolate(volume.flatten(1, 3).cumsum(1), 5, mode="linear")
        chances = functional.fractional_max_pool2d(image, 2, 4).sigmoid()
        return functional.cross_entropy(logits, y) + functional.binary_cross_entropy(
            chances, torch.ones_like(chances)
        )


def test_operators_that_stock_cuda_kernels_fail_on(cli):
    torch.manual_seed(0)
    assert_trains(
        cli, job_of(cli, Hostile(), {"x": torch.randn(12, 6, 16), "y": torch.randint(9, (12, 5))})
    )


class Through(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.function = function

    def forward(self, x):
        return self.function(self.linear(x), x).square().mean()


def warp(image, grid):
    return functional.grid_sample(image[:, None], grid[:, None, :, :2], align_corners=False)


def through(cli, function, **changes):
    return job_of(cli, Through(function), {"x": torch.randn(12, 3, 4)}, device="cuda", **changes)


@pytest.mark.parametrize(
    ("function", "changes", "named"),
    [
        (warp, {}, "no deterministic kernel for the gradient of aten::grid_sampler"),
        (lambda h, x: h.median(1).values, {}, "no deterministic kernel for aten::median.dim"),
        (lambda h, x: h.cumprod(1), {"cuda_graphs": True}, "the gradient of aten::cumprod"),
        (lambda h, x: h[x > 0], {"cuda_graphs": True}, "aten::index.Tensor"),
        (
            lambda h, x: functional.dropout(h, 0.1),
            {"cuda_graphs": True},
            "draws new random numbers",
        ),
    ],
)
def test_what_a_gpu_cannot_do_is_refused_at_submission(cli, function, changes, named):
    assert named in cli("plan", cli.write(through(cli, function, **changes)), code=2).stderr


@pytest.mark.graphs
def test_cuda_graphs_take_dropout_that_is_switched_off_and_a_warp_of_the_data(cli):
    def function(h, x):
        return functional.dropout(h, 0.1, training=False)[:, torch.arange(2)] + warp(x, x).mean()

    assert cli.train(through(cli, function, cuda_graphs=True, steps=5))["state"] == "SUCCEEDED"


def two_means(model, x, y):
    logits = model(x)
    z_loss = (logits.logsumexp(1).square() * (y != -100)).sum() / (y != -100).sum().clamp(min=1)
    return functional.cross_entropy(logits, y) + 0.1 * z_loss


def with_negatives(model, x, y):
    scores = model(x) @ model(x.flip(1)).T
    return two_means(model, x, y) + functional.cross_entropy(scores, torch.arange(len(x)))


def job_with_loss(cli, loss, **changes):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6))
    data = {"x": torch.randn(20, 4), "y": torch.tensor([0, 2, 5, -100, -100]).repeat(4)}
    whole = {"loss": {"whole_batch": True}} if loss is with_negatives else {}
    return job_of(cli, model, data, loss, cut={"data": 4}, **changes) | whole


@pytest.mark.parametrize("loss", [pytest.param(two_means, marks=full), with_negatives])
def test_a_loss_has_the_whole_batchs_value(cli, loss):
    meshes = [{"mesh": {"shard": 3}}, {"mesh": {"pipeline": 2, "replicate": 2}}]
    assert_trains(cli, job_with_loss(cli, loss, compare={"candidates": meshes}))


@full
@pytest.mark.graphs
@pytest.mark.parametrize("loss", [two_means, with_negatives])
def test_cuda_graphs_take_a_loss_of_the_whole_batch(cli, loss):
    job = job_with_loss(cli, loss, steps=6, mesh={"shard": 2})
    captured = cli.train(job | {"cuda_graphs": True})
    if cli.dry:
        assert cli.dry.counts(5)[0]["graph_launches"] == 1
    else:
        assert captured["runs"][0]["fingerprint"] == cli.train(job)["runs"][0]["fingerprint"]
