"""Muon against torch.optim.Muon, and on every axis."""

import oracle
import pytest
import torch
from class_jobs import class_job, warm, write_rows
from harness import TINY_LLAMA, assert_same_exports, on_meshes, sweep, tiny_job
from mixtures import qwen_job
from model_folders import GPT2, load, save_model
from safetensors.torch import load_file
from small_models import load_eager, next_token_loss, save_small

pytestmark = pytest.mark.usefixtures("shared_cluster")

ADAMW = {"lr": 1e-3, "eps": 1e-4}
OTHER_SETTINGS = {
    "lr": 0.003,
    "momentum": 0.8,
    "nesterov": False,
    "weight_decay": 2.0,
    "ns_steps": 3,
    "ns_coefficients": [3.0, -3.2, 1.2],
    "adjust_lr_fn": "match_rms_adamw",
}


class Both:
    """torch.optim.Muon beside AdamW. Muon gets each expert of a stack as a matrix of its own."""

    def __init__(self, model, is_for_muon, settings):
        named = dict(model.named_parameters())
        self.whole = [one for name, one in named.items() if is_for_muon(name, one)]
        self.matrices = [part for one in self.whole for part in self.parts(one.detach())]
        self.muon = torch.optim.Muon(self.matrices, **settings)
        others = [one for name, one in named.items() if not is_for_muon(name, one)]
        self.adamw = torch.optim.AdamW(others, **ADAMW)
        self.param_groups, self.zero_grad = self.adamw.param_groups, model.zero_grad

    @staticmethod
    def parts(tensor):
        return [tensor] if tensor.dim() == 2 else tensor.unbind()

    def step(self):
        gradients = [part for one in self.whole for part in self.parts(one.grad)]
        for matrix, gradient in zip(self.matrices, gradients, strict=True):
            matrix.grad = gradient
        self.muon.step()
        self.adamw.step()


def is_hidden(name, tensor):
    return tensor.dim() > 1 and ("layers." in name or ".h." in name)


def assert_updates_alike(model, trained, data, job, is_for_muon=is_hidden):
    start = {name: one.clone() for name, one in model.state_dict().items()}
    both = Both(model, is_for_muon, job["optimizer"]["muon"])
    oracle.train(model, data, job, both, next_token_loss)
    for name, wanted in model.state_dict().items():
        error = (trained.state_dict()[name] - wanted).norm() / (wanted - start[name]).norm()
        # The iterations run in bf16, where one other rounding spreads over a whole matrix.
        assert error < 0.05, name


@pytest.mark.parametrize("settings", [{"lr": 0.002}, OTHER_SETTINGS], ids=["usual", "other"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_it_updates_the_hidden_matrices_as_pytorch_does(cli, family, settings):
    model = save_model(cli, family, TINY_LLAMA if family == "llama" else GPT2)
    data = write_rows(cli.folder)
    optimizer = {"muon": settings, "adamw": ADAMW, "clip_norm": 0.5}
    job = class_job(model={"hugging_face": "model"}, steps=3, optimizer=optimizer)

    cli.run(job | {"mesh": {"shard": 3}})

    assert_updates_alike(model, load(cli.folder / "out"), data, job)


def test_each_expert_is_a_matrix_and_a_group_may_choose_the_rule(cli):
    groups = [
        {"match": ["*.mlp.gate.weight"], "muon": False},
        {"match": ["lm_head.weight"], "muon": True},
    ]
    optimizer = {"muon": {"lr": 0.002}, "adamw": ADAMW, "groups": groups}
    job = qwen_job(cli.folder, {"output_router_logits": False}, optimizer=optimizer)
    data = write_rows(cli.folder)

    cli.run(warm(cli, job | {"mesh": {"expert": 2, "tensor": 2}}))

    def is_for_muon(name, tensor):
        return name == "lm_head.weight" or (is_hidden(name, tensor) and ".gate." not in name)

    trained = load_eager(cli.folder / "out")
    assert_updates_alike(load_eager(cli.folder / "model"), trained, data, job, is_for_muon)


MESHES = [
    {"expert": 3, "tensor": 2},
    {"replicate": 2, "shard": 3},
    {"pipeline": 2, "context": 2},
    {"expert": 2, "shard": 2, "replicate": 2},
]


@pytest.mark.parametrize("arithmetic", sweep(["PORTABLE", "VENDOR"], quick=["PORTABLE"]))
def test_it_has_the_same_bits_on_every_axis(cli, arithmetic):
    groups = [{"match": ["*.o_proj.weight"], "frozen_steps": 1, "lr_scale": 2}]
    job = qwen_job(
        cli.folder,
        optimizer={"muon": {"lr": 0.02}, "adamw": {}, "groups": groups},
        arithmetic=arithmetic,
        batch_size=8,
        steps=3,
        cut={"data": 8, "tensor": 2, "context": 2},
    )
    assert_same_exports(cli, cli.run(warm(cli, on_meshes(job, *MESHES))))


def test_its_momentum_goes_through_a_checkpoint_to_another_mesh(cli):
    job = tiny_job(optimizer={"muon": {}, "adamw": {}}, cut={"data": 3, "tensor": 2}, steps=4)
    cli.run(job)
    first = cli.json("run", cli.write(job | {"steps": 2, "mesh": {"shard": 3}}))

    cli("resume", first["id"], "--steps", 4, "--mesh", "tensor=2", "--out", "resumed")

    wanted, found = (
        load_file(cli.folder / name / "model.safetensors") for name in ("out", "resumed")
    )
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)
    change = ["--set", 'optimizer.groups=[{match: ["*.q_proj.weight"], muon: false}]']
    assert "gives to `muon` cannot change" in cli("fork", first["id"], *change, code=2).stderr


def test_another_cut_is_equivalent(cli):
    job = tiny_job(optimizer={"muon": {"lr": 0.02}, "adamw": {}})
    done = cli.run(job | {"compare": {"candidates": [{"mesh": {"context": 2, "tensor": 2}}]}})
    assert done["verdict"] == "EQUIVALENT"


@pytest.mark.parametrize(
    ("optimizer", "words"),
    [
        ({"muon": {}}, "give optimizer.adamw beside it"),
        ({"muon": {}, "sgd": {}}, "give optimizer.adamw beside it"),
        ({"muon": {"ns_coefficients": [1, 2]}, "adamw": {}}, "must be three numbers"),
        ({"muon": {"momentum": 2}, "adamw": {}}, "optimizer.muon.momentum is 2"),
        ({"adamw": {}, "groups": [{"match": ["*"], "muon": True}]}, "no effect without"),
        ({"muon": {}, "adamw": {}, "groups": [{"match": ["*"], "muon": True}]}, "only matrices"),
        (
            {"muon": {}, "adamw": {}, "groups": [{"match": ["*"], "muon": False}]},
            "no hidden matrix",
        ),
    ],
)
def test_settings_that_cannot_work_are_refused(cli, optimizer, words):
    assert words in cli.refusal(tiny_job(optimizer=optimizer))


def test_experts_that_muon_cannot_update_get_a_warning(cli):
    save_small("llama4_text", cli.folder / "model")
    write_rows(cli.folder)
    job = warm(cli, class_job(optimizer={"muon": {}, "adamw": {}}))
    said = cli("plan", cli.write(job)).stderr
    assert "AdamW, and not Muon" in said
    assert "experts.gate_up_proj" in said
    job["optimizer"]["groups"] = [{"match": ["*.experts.*"], "muon": False}]
    assert "Muon" not in cli("plan", cli.write(job)).stderr
