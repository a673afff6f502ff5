"""Exported models under tensor, pipeline and spatial cuts, against PyTorch in fp64."""

import random

import lockstep
import oracle
import pytest
import torch
import zoo
from harness import assert_same_exports, on_meshes, sweep, tiny_job
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional

pytestmark = pytest.mark.usefixtures("shared_cluster")


def cut_job(cli, model, data, plan, cut, loss=None):
    lockstep.export(model, oracle.batch_of(data, 0, 4), cli.folder / "model.pt2", loss=loss)
    save_file(data, cli.folder / "rows.safetensors")
    return tiny_job(
        model={"exported": "model.pt2", "tensor_plan": plan},
        data={"tensors": "rows.safetensors", "shuffle": False},
        precision="fp64",
        optimizer={"sgd": {"lr": 0.05, "momentum": 0.9}, "clip_norm": 1.0},
        cut=cut,
    )


def assert_matches(cli, job, model, data, loss=None, tolerance=1e-9):
    assert_same_exports(cli, cli.run(job))
    data = {
        name: column.double() if column.is_floating_point() else column
        for name, column in data.items()
    }
    stock = oracle.optimizer_of(job, model.double().parameters())
    curves = oracle.train(model, data, job, stock, loss or oracle.own_loss)
    oracle.assert_agrees(cli.folder / "out/candidate-1", curves, model, tolerance)


def test_a_plan_by_names_cuts_bert(cli):
    model, data, _ = zoo.bert()
    plan = {
        "column": ["*.query", "*.key", "*.value", "*.intermediate.dense", "*.decoder"],
        "row": ["*.output.dense", "*.word_embeddings"],
    }
    job = on_meshes(
        cut_job(cli, model, data, plan, {"data": 3, "tensor": 2}), {"pipeline": 2, "tensor": 2}
    )
    assert "fallbacks" not in cli.json("plan", cli.write(job))["runs"][1]
    assert_matches(cli, job, model, data)
    assert "splits one of the 2 heads" in cli.refusal(job | {"cut": {"tensor": 3}})


def test_a_fused_projection_is_cut_by_heads(cli):
    model, data, _ = zoo.gpt_neox()
    plan = {
        "column": ["*.query_key_value", "*.dense_h_to_4h"],
        "row": ["*.dense", "*.dense_4h_to_h"],
    }
    job = on_meshes(cut_job(cli, model, data, plan, {"tensor": 2}), {"tensor": 2})
    assert "fallbacks" not in cli.json("plan", cli.write(job))["runs"][1]
    # Transformers takes this model's loss and rotation in fp32.
    assert_matches(cli, job, model, data, tolerance=1e-5)


def test_skip_connections_cross_stages_and_an_operator_with_no_rule_runs_on_all_gathered_inputs(
    cli,
):
    model, data, _ = zoo.unet()
    job = on_meshes(
        cut_job(cli, model, data, None, {"data": 3, "spatial": 2}),
        {"pipeline": 4},
        {"pipeline": 2, "spatial": 2},
    )
    assert "gathered first: aten::conv_transpose2d" in cli("plan", cli.write(job)).stdout
    assert_matches(cli, job, model, data)


def test_a_resnet_with_batch_norm_is_cut_in_space(cli):
    model, _, loss = zoo.resnet()
    data = zoo.images(64)
    job = on_meshes(
        cut_job(cli, model, data, None, {"data": 1, "spatial": 2}, loss),
        {"pipeline": 2, "spatial": 2},
    )
    assert "fallbacks" not in cli.json("plan", cli.write(job))["runs"][1]
    assert_matches(cli, job | {"steps": 2}, model, data, loss)


class IndirectNet(nn.Module):
    """The trunk reaches the sliced layers only through a view or through complex numbers."""

    def __init__(self, through):
        super().__init__()
        self.through = through
        self.trunk, self.up, self.down = nn.Linear(4, 4), nn.Linear(4, 6), nn.Linear(6, 1)

    def forward(self, x):
        hidden = self.trunk(x)
        if self.through == "view":
            padded = x.new_zeros(x.shape[0], 5, 4)
            padded[:, :3] = hidden
            hidden = padded
        else:
            hidden = torch.fft.irfft(torch.fft.rfft(hidden))
        return self.down(self.up(hidden).tanh()).square().mean()


@pytest.mark.parametrize("through", ["view", "complex"])
def test_a_gradient_is_summed_over_the_slices_however_it_reaches_the_trunk(cli, through):
    torch.manual_seed(0)
    model, data = IndirectNet(through), {"x": torch.randn(8, 3, 4)}
    plan = {"column": ["up"], "row": ["down"]}
    job = cut_job(cli, model, data, plan, {"data": 2, "tensor": 3})
    assert_matches(cli, on_meshes(job, {"tensor": 3}, {"tensor": 2}), model, data)


class RandomNet(nn.Module):
    """Blocks of two convolutions around random operators, with skips from any earlier block."""

    def __init__(self, rng, dims):
        super().__init__()
        convolution = getattr(nn, f"Conv{dims}d")

        def conv(inner, outer):
            kernel = rng.choice([1, 3, 5])
            mode = rng.choice(["zeros", "circular"])
            return convolution(
                inner,
                outer,
                kernel,
                padding=kernel // 2,
                padding_mode=mode,
                bias=rng.random() < 0.7,
            )

        between = [
            nn.Tanh(),
            nn.GELU(),
            nn.Sequential(nn.SiLU(), nn.LeakyReLU(inplace=True)),
            nn.Softmax(1),
            nn.Softmax(2),
            getattr(nn, f"InstanceNorm{dims}d")(6, affine=True),
            getattr(nn, f"AvgPool{dims}d")(3, 1, 1),
            getattr(nn, f"MaxPool{dims}d")(3, 1, 1),
            nn.GroupNorm(6, 6),
        ]
        self.blocks = nn.ModuleList(
            nn.Sequential(conv(3, 6), *rng.sample(between, 2), conv(6, 3)) for _ in range(3)
        )
        self.skips = [rng.randint(0, index) for index in range(3)]
        self.is_dense = rng.random() < 0.5

    def forward(self, x, y):
        seen = [x]
        for block, skip in zip(self.blocks, self.skips, strict=True):
            seen.append(block(seen[-1]) + seen[skip])
        if self.is_dense:
            return functional.cross_entropy(seen[-1], y)
        return functional.mse_loss(seen[-1].flatten(2).mean(2), x.flatten(2).sum(2))


@pytest.mark.parametrize("seed", sweep(range(15), quick=[0]))
def test_random_graphs_cuts_and_meshes(cli, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    dims = 1 + seed % 3
    sizes = [rng.randint(8, 11) for _ in range(dims)]
    model = RandomNet(rng, dims)
    data = {"x": torch.randn(8, 3, *sizes), "y": torch.randint(3, (8, *sizes))}
    cut = {
        "data": rng.randint(2, 5),
        "tensor": rng.randint(1, 3),
        "spatial": rng.randint(2, 4),
        "spatial_dim": rng.randint(2, 1 + dims),
    }
    limits = {
        "pipeline": 3,
        rng.choice(["shard", "replicate"]): 2,
        "tensor": cut["tensor"],
        "spatial": cut["spatial"],
    }
    meshes = [
        {axis: min(limits[axis], rng.choice([2, 2, 3])) for axis in rng.sample(sorted(limits), 2)}
        for _ in range(2)
    ]
    job = cut_job(cli, model, data, {"column": ["blocks.?.0"], "row": ["blocks.?.3"]}, cut)
    job["sharding"] = rng.choice(["optimizer", "gradients", "parameters"])
    assert_matches(cli, on_meshes(job, *meshes), model, data)
