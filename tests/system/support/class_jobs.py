"""Jobs that train a class of Transformers from its folder, and their check against Transformers."""

import contextlib
import os
from unittest import mock

import oracle
import pytest
import torch
from harness import read_metrics, tiny_job
from lockstep._errors import PreparationError
from lockstep._prepare.job import prepare_job
from safetensors.torch import load_file, save_file
from small_models import VOCABULARY, next_token_loss

MODEL = {"hugging_face": "model", "implementation": "TRANSFORMERS"}


def class_job(**changes):
    usual = {
        "model": MODEL,
        "data": {"tensors": "rows.safetensors", "shuffle": False},
        "steps": 2,
        "optimizer": {"sgd": {"lr": 0.05}},
    }
    return tiny_job(**usual | changes)


def tensor_split(model_type):
    """Returns the `model` of a job on the tensor axis. The config of gpt-oss has no plan."""
    column = ["*.q_proj", "*.k_proj", "*.v_proj", "*.gate_up_proj"]
    plan = {"tensor_plan": {"column": column, "row": ["*.o_proj", "*.down_proj"]}}
    return MODEL | plan if model_type == "gpt_oss" else MODEL


def write_rows(folder, rows=14, length=9):
    """Writes samples of which some end in padding, and some have labels that are left out."""
    generator = torch.Generator().manual_seed(1)
    ids = torch.randint(3, VOCABULARY - 1, (rows, length), generator=generator)
    mask = (torch.arange(length) < length - torch.arange(rows)[:, None] % 4).long()
    labels = ids.masked_fill(mask == 0, -100)
    labels[::3, :3] = -100
    data = {"input_ids": ids * mask, "attention_mask": mask, "labels": labels}
    save_file(data, folder / "rows.safetensors")
    return data


def warm(cli, job):
    """Fills the client's cache from this process, which has imported Transformers already.

    The command line would take five seconds for that. The job must have its enums in upper case.
    """
    with (
        mock.patch.dict(os.environ, LOCKSTEP_CACHE=cli.env["LOCKSTEP_CACHE"]),
        contextlib.suppress(PreparationError),
    ):
        prepare_job(job, cli.folder)
    return job


def tensor_shapes(folder):
    files = folder.glob("*.safetensors")
    return {name: one.shape for file in files for name, one in load_file(file).items()}


def assert_same_updates(out, trained, model, data, job, loss=next_token_loss, tolerance=1e-3):
    """Trains `model` in PyTorch, and compares each tensor's change with that in `trained`.

    `trained` is the model that was loaded from the folder `out`.
    """
    start = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    curves = oracle.train(model, data, job, oracle.optimizer_of(job, model.parameters()), loss)
    metrics = read_metrics(out)
    for name in ("loss", "grad_norm"):
        assert metrics[name] == pytest.approx(curves[name], rel=tolerance / 10), name
    found = trained.state_dict()
    for name, wanted in model.state_dict().items():
        change = (wanted.double() - start[name].double()).norm()
        error = (found[name].double() - wanted.double()).norm()
        # The second term is the rounding of the weights themselves.
        assert error <= tolerance * change + 1e-6 * wanted.double().norm(), name
