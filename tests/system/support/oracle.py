"""The same training in stock PyTorch."""

import pytest
import torch
from harness import read_metrics
from safetensors.torch import load_file


def own_loss(model, **batch):
    output = model(**batch)
    return output if isinstance(output, torch.Tensor) else output.loss


def batch_of(data, step, rows):
    """The rows of `step`, from 0, when nothing is shuffled."""
    picks = torch.arange(step * rows, (step + 1) * rows)
    return {name: column[picks % len(column)] for name, column in data.items()}


def samples_of(tokens, length):
    rows = torch.as_tensor(tokens)[: len(tokens) // length * length].long().view(-1, length)
    return {"input_ids": rows, "labels": rows}


def whole_batch(model, batch, loss):
    value = loss(model, **batch)
    value.backward()
    return value.item()


def train(
    model, data, job, optimizer, loss=own_loss, backward=whole_batch, before=None, after=None
):
    """Returns the metrics of each step. `before` and `after` are called with the step, from 1."""
    curves = {"loss": [], "grad_norm": [], "lr": []}
    for step in range(job["steps"]):
        model.train()
        if before:
            before(step + 1)
        optimizer.zero_grad()
        curves["loss"].append(backward(model, batch_of(data, step, job["batch_size"]), loss))
        limit = job["optimizer"].get("clip_norm", float("inf"))
        curves["grad_norm"].append(torch.nn.utils.clip_grad_norm_(model.parameters(), limit).item())
        curves["lr"].append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        if after:
            after(step + 1)
    return curves


def optimizer_of(job, parameters):
    settings = job["optimizer"]
    if "adamw" in settings:
        return torch.optim.AdamW(parameters, **settings["adamw"])
    return torch.optim.SGD(parameters, **settings["sgd"])


def assert_agrees(folder, curves, model, tolerance=2e-5):
    """Checks an `--out` folder against PyTorch's metrics and final weights."""
    metrics = read_metrics(folder)
    for name, want in curves.items():
        assert metrics[name] == pytest.approx(want, rel=tolerance), name
    weights = load_file(folder / "model.safetensors")
    want = model.state_dict()
    assert set(want) - set(weights) <= {"lm_head.weight"}
    torch.testing.assert_close(
        weights, {name: want[name] for name in weights}, rtol=tolerance, atol=tolerance
    )
