"""Tensor, pipeline and spatial cuts: the same bits on any mesh, and PyTorch's maths."""

import oracle
import pytest
import torch
import transformers
import yaml
from harness import ROOT, TINY_LLAMA, assert_same_exports, on_meshes, read_metrics, tiny_job
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional

pytestmark = pytest.mark.usefixtures("shared_cluster")

LLAMA = TINY_LLAMA | {"hidden_size": 32, "num_attention_heads": 8, "num_key_value_heads": 4}
GPT2 = {"vocab_size": 101, "n_positions": 16, "n_embd": 24, "n_layer": 2, "n_head": 3}
CLIPPED = {"adamw": {"lr": 1e-2}, "clip_norm": 0.05}
MESHES = [
    {"tensor": 3},
    {"pipeline": 2, "shard": 2, "tensor": 2},
    {"pipeline": 3},
    {"replicate": 2, "shard": 2, "tensor": 2},
    {"tensor": 4},
    {"pipeline": 4},
    {"pipeline": 2, "replicate": 3},
    {"pipeline": 2, "shard": 3},
    {"shard": 2, "tensor": 3},
]


# Clipping fires at every step, the first and the last stage share a tied weight, attention has
# dropout, and the vocabulary of 101 makes four uneven slices.
@pytest.mark.parametrize(
    ("steps", "meshes"), [(3, MESHES[:2]), pytest.param(100, MESHES, marks=pytest.mark.full)]
)
def test_a_llama_exports_the_same_bytes_on_every_mesh(cli, steps, meshes):
    model = {"llama": LLAMA | {"attention_dropout": 0.1, "tie_word_embeddings": True}}
    job = tiny_job(
        model=model, steps=steps, batch_size=6, optimizer=CLIPPED, cut={"data": 5, "tensor": 4}
    )
    assert_same_exports(cli, cli.run(on_meshes(job, *meshes)))
    assert min(read_metrics(cli.folder / "out/reference")["grad_norm"]) > 0.05


def test_dropout_and_initial_weights_do_not_depend_on_the_cut(cli):
    candidates = [{"name": "cut", "mesh": {"tensor": 3}}]
    job = cli.run(
        tiny_job(model={"gpt2": GPT2}, precision="fp64", compare={"candidates": candidates})
    )
    assert job["verdict"] == "EQUIVALENT"
    assert job["runs"][1]["first_difference"]["step"] == 1
    whole, cut = (read_metrics(cli.folder / "out" / name) for name in ("reference", "cut"))
    assert cut["loss"] == pytest.approx(whole["loss"], rel=1e-12)
    assert cut["grad_norm"] == pytest.approx(whole["grad_norm"], rel=1e-12)


def widen(model):
    """Takes Transformers' casts to fp32 out of its norms and its rotary embedding."""
    for module in model.double().modules():
        if type(module).__name__.endswith("RMSNorm"):
            module.forward = lambda x, m=module: functional.rms_norm(
                x, m.weight.shape, m.weight, m.variance_epsilon
            )
        if type(module).__name__.endswith("RotaryEmbedding"):
            size = len(module.inv_freq)
            frequencies = 10000.0 ** -(torch.arange(size, dtype=torch.float64) / size)

            def tables(x, position_ids, frequencies=frequencies):
                angles = position_ids[..., None] * frequencies.repeat(2)
                return angles.cos(), angles.sin()

            module.forward = tables
    return model


def next_token_loss(model, input_ids, labels):
    return functional.cross_entropy(
        model(input_ids).logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
    )


NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
SGD = {"sgd": {"lr": 0.1}}
ADAMW = {"adamw": {"lr": 1e-2, "eps": 1e-4}, "clip_norm": 0.5}


# Two stages take four micro-batches, so a pipeline that scaled only the logged loss would show.
# Qwen3 ties its weights across the stages. Both tensor ranks hold a copy of the weight of its q/k
# norm, and a copy that drifted would make the next step differ from the one-rank reference's.
@pytest.mark.parametrize(
    ("family", "settings", "slices", "optimizer"),
    [
        ("llama", LLAMA | {"attention_bias": True, "mlp_bias": True, "pad_token_id": 60}, 4, SGD),
        ("qwen3", LLAMA | {"head_dim": 4, "tie_word_embeddings": True}, 2, ADAMW),
        ("gpt2", GPT2 | NO_DROPOUT, 3, ADAMW),
    ],
)
def test_cut_language_models_match_uncut_pytorch(cli, family, settings, slices, optimizer):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **settings, initializer_range=0.3)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(cli.folder / "model")
    ids = torch.randint(101, (16, 9))
    data = {"input_ids": ids, "labels": ids.masked_fill(torch.rand(16, 9) < 0.3, -100)}
    save_file(data, cli.folder / "rows.safetensors")
    rows = {"tensors": "rows.safetensors"}
    job = tiny_job(
        model={"hugging_face": "model"},
        data=rows | {"shuffle": False},
        validation={"data": rows},
        precision="fp64",
        optimizer=optimizer,
        cut={"data": 4, "tensor": slices},
    )
    job = on_meshes(job, {"pipeline": 2, "tensor": 2})
    assert "fallbacks" not in cli.json("plan", cli.write(job))["runs"][1]
    assert_same_exports(cli, cli.run(job))
    curves = oracle.train(
        widen(model), data, job, oracle.optimizer_of(job, model.parameters()), next_token_loss
    )
    curves["val_loss"] = [None, None, next_token_loss(model, **data).item()]
    oracle.assert_agrees(cli.folder / "out/candidate-1", curves, model, 1e-9)


@pytest.mark.parametrize("model", [{"llama": LLAMA}, {"gpt2": GPT2 | {"n_embd": 32, "n_head": 4}}])
def test_tensor_slices_all_reduce_as_much_as_in_megatron(cli, model):
    rank = cli.json("plan", cli.write(tiny_job(model=model, mesh={"tensor": 4})))["runs"][0][
        "ranks"
    ][0]
    # Each layer has two all-reduces in forward and two in backward. The embedding and the head
    # have one each.
    payload = (4 * 2 + 2) * (7 * 9 * 32) * 4
    assert int(rank["tensor_all_reduce_bytes"]) == payload
    # A rank sends what it would in a ring, and two numbers a token for the loss.
    assert int(rank["sent_bytes_by_axis"]["tensor"]) == payload * 2 * 3 // 4 + 3 * 2 * (7 * 9) * 4


def conv(dims, inner, outer, kernel=3, **more):
    return {
        f"conv{dims}d": {
            "in_channels": inner,
            "out_channels": outer,
            "kernel_size": kernel,
            "padding": (kernel - 1) // 2,
        }
        | more
    }


NETWORK = [
    conv(2, 2, 6, padding_mode="circular"),
    "relu",
    {"dropout": {"p": 0.2}},
    conv(2, 6, 4, stride=2),
    {"group_norm": {"num_groups": 2, "num_channels": 4}},
    {"max_pool": {"kernel_size": 2}},
    conv(2, 4, 4, groups=2),
    "global_avg_pool",
    {"linear": {"in_features": 4, "out_features": 3}},
]


def network_job(**changes):
    usual = {
        "model": {"layers": NETWORK, "tensor_plan": {"column": ["0"], "row": ["3"]}},
        "data": {"synthetic": {"samples": 20, "shape": [2, 4, 20]}},
        "loss": "cross_entropy",
        "optimizer": CLIPPED,
        "cut": {"data": 5, "tensor": 3, "spatial": 5, "spatial_dim": 3},
    }
    return tiny_job(**usual | changes)


@pytest.mark.parametrize(
    ("steps", "meshes"),
    [
        (3, [{"spatial": 3}, {"pipeline": 2, "tensor": 2, "spatial": 2}]),
        pytest.param(
            100,
            [{"spatial": 2}, {"spatial": 5}, {"shard": 2, "spatial": 3}],
            marks=pytest.mark.full,
        ),
        pytest.param(
            3,
            [dict.fromkeys(("pipeline", "replicate", "shard", "tensor", "spatial"), 2)],
            marks=pytest.mark.full,
        ),
    ],
)
def test_a_convolutional_network_exports_the_same_bytes(cli, steps, meshes):
    job = on_meshes(network_job(steps=steps), *meshes)
    assert "fallbacks" not in cli.json("plan", cli.write(job))["runs"][1]
    assert_same_exports(cli, cli.run(job))


def test_a_gradient_penalty_matches_pytorch(cli):
    job = yaml.safe_load((ROOT / "examples/spatial.yaml").read_text())
    model = nn.Sequential(
        nn.Conv3d(1, 8, 3, padding=1, padding_mode="circular"),
        nn.GroupNorm(2, 8),
        nn.Tanh(),
        nn.Conv3d(8, 8, 3, 2, 1),
        nn.GELU(),
        nn.Conv3d(8, 1, 1),
    ).double()
    data = {
        "input": torch.randn(4, 1, 8, 4, 4).double(),
        "target": torch.randn(4, 1, 4, 2, 2).double(),
    }
    save_file(data, cli.folder / "rows.safetensors")
    save_file(model.state_dict(), cli.folder / "start.safetensors")
    job["model"]["weights"] = {"from": "start.safetensors"}
    rows = {"tensors": "rows.safetensors"}
    job |= {
        "data": rows | {"shuffle": False},
        "validation": {"data": rows},
        "precision": "fp64",
        "steps": 3,
        "optimizer": SGD,
    }
    assert_same_exports(cli, cli.run(on_meshes(job, {"replicate": 2, "spatial": 3})))

    def loss(model, input, target):
        output = model(input.requires_grad_())
        (slope,) = torch.autograd.grad(output.sum(), input, create_graph=True)
        return functional.mse_loss(output, target) + 0.1 * slope.square().mean()

    curves = oracle.train(model, data, job, oracle.optimizer_of(job, model.parameters()), loss)
    curves["val_loss"] = [None, None, loss(model, **data).item()]
    oracle.assert_agrees(cli.folder / "out/candidate-1", curves, model, 1e-9)


def test_activation_memory_falls_with_the_slabs(cli):
    layers = [
        conv(3, 1, 16),
        "tanh",
        conv(3, 16, 16),
        "tanh",
        conv(3, 16, 16),
        "tanh",
        conv(3, 16, 1),
    ]
    job = tiny_job(
        model={"layers": layers},
        data={"synthetic": {"samples": 2, "shape": [1, 128, 16, 16]}},
        loss="mse",
        batch_size=2,
        steps=2,
    )
    peaks = []
    for slabs in (1, 2, 4):
        run = cli.json("run", cli.write(job | {"mesh": {"spatial": slabs}}))["runs"][0]
        peaks.append(int(run["peak_tensor_bytes"]))
    print("MiB:", [round(peak / 2**20, 1) for peak in peaks])
    assert peaks[1] < 0.8 * peaks[0]
    assert peaks[2] < 0.6 * peaks[1]


def test_a_pipeline_holds_no_more_for_more_micro_batches(cli):
    data = {"tokens": "tokens.npy", "sequence_length": 256}
    job = tiny_job(
        model={"llama": LLAMA}, data=data, steps=2, micro_batch_size=2, mesh={"pipeline": 2}
    )
    few, many = (
        int(cli.json("run", cli.write(job | {"batch_size": size}))["runs"][0]["peak_tensor_bytes"])
        for size in (8, 32)
    )
    assert many < 1.15 * few
    ranks = cli.json("plan", "job.yaml")["runs"][0]["ranks"]
    assert max(int(rank["peak_tensor_bytes"]) for rank in ranks) == pytest.approx(many, rel=0.2)


@pytest.mark.parametrize(
    ("job", "named"),
    [
        (
            tiny_job(model={"gpt2": GPT2}, mesh={"tensor": 2}),
            "cut.tensor 2 splits one of the model's 3 key/value heads; "
            "for cut.tensor and mesh.tensor, these sizes work: 1, 3",
        ),
        (tiny_job(mesh={"pipeline": 5}), "use 1 to 4"),
        (
            network_job(cut={"spatial": 4, "spatial_dim": 3}),
            "which the stride 2 of aten::conv2d in 3 does not divide",
        ),
        (
            network_job(model={"layers": [conv(2, 2, 3, 7)]}, cut={"spatial": 8, "spatial_dim": 3}),
            "these sizes work: 1, 2, 3, 4, 5, 6\n",
        ),
        (network_job(cut={"spatial": 2, "spatial_dim": 1}), "cut.spatial_dim is 1"),
        (network_job(model={"layers": NETWORK}), "needs a model.tensor_plan"),
        (
            network_job(model={"layers": NETWORK, "tensor_plan": {"row": ["9"]}}),
            "for 9 of model.tensor_plan",
        ),
        (
            network_job(data={"synthetic": {"samples": 9, "shape": [3, 4, 20]}}),
            "aten::conv2d in 0: it takes 4 dims with 2 channels",
        ),
        (network_job(loss=None), "loss is missing"),
        (network_job(loss="mes"), "did you mean mse?"),
    ],
)
def test_a_cut_that_cannot_work_is_refused_with_those_that_can(cli, job, named):
    assert named in cli.refusal(job)
