"""The head runs in blocks, and the validation counts right predictions."""

import answers
import exported
import lockstep
import numpy as np
import pytest
import torch
from answers import answers_job, packed_job, write_answers
from class_jobs import MODEL, warm
from harness import TINY_LLAMA, read_metrics, tiny_job
from model_folders import folder_job, load, save_model, tokens
from small_models import save_small
from torch import nn
from torch.nn import functional as F

pytestmark = pytest.mark.usefixtures("shared_cluster")


@pytest.mark.parametrize("mesh", [{}, {"tensor": 2}])
def test_a_large_vocabulary_never_has_all_logits_at_once(cli, mesh):
    vocabulary, length = 50_000, 2048
    model = save_model(
        cli, settings=TINY_LLAMA | {"vocab_size": vocabulary, "num_hidden_layers": 1}
    )
    ids = np.random.default_rng(0).integers(0, vocabulary, length)
    np.save(cli.folder / "tokens.npy", ids)
    data = {"tokens": "tokens.npy", "sequence_length": length}
    job = folder_job(data=data, batch_size=1, steps=1, optimizer=answers.SGD, mesh=mesh)

    done = cli.run(job)

    assert int(done["runs"][0]["peak_tensor_bytes"]) < vocabulary * length * 4 / 3
    samples = [(torch.from_numpy(ids),) * 2]
    curves = answers.train(model, job, lambda: answers.mean_loss(model, samples))
    answers.assert_curves(cli.folder / "out", curves)
    torch.testing.assert_close(load(cli.folder / "out").state_dict(), model.state_dict())


class Tiny(nn.Module):
    """Shifts its logits and not its labels, as older language models do."""

    def __init__(self, penalises):
        super().__init__()
        self.table, self.head = nn.Embedding(101, 8), nn.Linear(8, 101)
        self.penalises = penalises

    def forward(self, input_ids, labels):
        logits = (self.head(self.table(input_ids).cumsum(1)) / 2).float()
        shifted = logits[:, :-1].contiguous().view(-1, 101)
        loss = F.cross_entropy(shifted, labels[:, 1:].reshape(-1))
        return loss + logits.square().mean() if self.penalises else loss


@pytest.mark.parametrize("penalises", [False, True])
def test_an_exported_model_gets_the_blocks_unless_it_needs_its_logits(cli, penalises):
    torch.manual_seed(0)
    model = Tiny(penalises)
    samples = write_answers(cli.folder / "answers", [32] * 6)
    data = dict(
        zip(("input_ids", "labels"), map(torch.stack, zip(*samples, strict=True)), strict=True)
    )
    lockstep.export(model, {name: one[:4] for name, one in data.items()}, cli.folder / "model.pt2")
    job = answers_job(model={"exported": "model.pt2"}, batch_size=6, mesh={"shard": 3})

    done = cli.run(job | {"profile": {"steps": [1, 1]}})

    exported.assert_trains_as_eager(cli, job, model, data)
    cli("profile", done["id"], "--out", "trace.json")
    assert ("lockstep::head_loss" in (cli.folder / "trace.json").read_text()) != penalises
    packed = job | {"data": job["data"] | {"packing": True}}
    assert "not known to keep the documents of a row apart" in cli.refusal(packed)


def accuracy(model, samples):
    with torch.no_grad():
        right = [
            (answers.logits_of(model, ids).argmax(1) == labels[1:])[labels[1:] != -100]
            for ids, labels in samples
        ]
    return torch.cat(right).double().mean().item()


@pytest.mark.parametrize("mesh", [{"shard": 3}, {"tensor": 2, "pipeline": 2}])
@pytest.mark.parametrize("is_packed", [True, False])
def test_the_accuracy_is_that_of_the_exported_model(cli, mesh, is_packed):
    save_model(cli)
    if is_packed:
        samples, job = write_answers(cli.folder / "answers"), packed_job(batch_size=4)
    else:
        samples, job = [(row, row) for row in tokens(cli)["input_ids"]], folder_job()
    job |= {"steps": 12, "optimizer": {"adamw": {"lr": 0.03}}, "mesh": mesh}
    held_out = {key: value for key, value in job["data"].items() if key in ("tokens", "prepared")}

    done = cli.run(job | {"validation": {"data": held_out}})

    wanted = accuracy(load(cli.folder / "out"), samples)
    assert 0.1 < wanted < 1
    assert read_metrics(cli.folder / "out")["val_accuracy"][-1] == pytest.approx(wanted, abs=1e-9)
    assert cli.run(job)["runs"][0]["fingerprint"] == done["runs"][0]["fingerprint"]


def test_a_routers_loss_leaves_the_validation_a_mean_over_targets(cli):
    settings = {"output_router_logits": True, "router_aux_loss_coef": 1e-7}
    model = save_small("mixtral", cli.folder / "model", **settings)
    samples = write_answers(cli.folder / "answers")
    held_out = {"data": {"prepared": "answers"}}
    job = answers_job(model=MODEL, batch_size=3, steps=1, optimizer={"sgd": {"lr": 0}})

    done = cli.run(warm(cli, job | {"validation": held_out}))

    wanted = answers.mean_loss(model, samples).item()
    assert done["runs"][0]["latest"]["val_loss"] == pytest.approx(wanted, rel=1e-5)


def test_a_classifier_has_an_accuracy_on_slabs_and_a_regression_has_none(cli):
    convolution = {"conv1d": {"in_channels": 2, "out_channels": 3, "kernel_size": 3, "padding": 1}}
    torch.manual_seed(0)
    data = {"input": torch.randn(11, 2, 12), "target": torch.randint(3, (11, 12))}
    data["target"][::2, :5] = -100
    job = exported.archive_job(cli, data, model={"layers": [convolution]}, loss="cross_entropy")
    job |= {
        "validation": {"data": {"tensors": "rows.safetensors"}},
        "mesh": {"spatial": 2, "shard": 2},
    }

    cli.run(job)

    weights = exported.oracle.load_file(cli.folder / "out/model.safetensors")
    classes = F.conv1d(data["input"], weights["0.weight"], weights["0.bias"], padding=1).argmax(1)
    wanted = (classes == data["target"])[data["target"] != -100].double().mean().item()
    assert read_metrics(cli.folder / "out")["val_accuracy"][-1] == pytest.approx(wanted, abs=1e-9)

    synthetic = {"synthetic": {"samples": 9, "shape": [2, 12]}}
    regression = {"model": job["model"], "loss": "mse", "validation": {"data": synthetic}}
    last = cli.run(tiny_job(data=synthetic, **regression))["runs"][0]["latest"]
    assert "val_loss" in last
    assert "val_accuracy" not in last
