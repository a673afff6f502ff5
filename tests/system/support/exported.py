"""Jobs that train an exported model."""

import copy

import lockstep
import oracle
from harness import tiny_job
from safetensors.torch import save_file

SGD = {"sgd": {"lr": 0.02, "momentum": 0.9, "weight_decay": 0.01}, "clip_norm": 2.0}


def archive_job(cli, data, **changes):
    save_file(
        {name: column.contiguous() for name, column in data.items()},
        cli.folder / "rows.safetensors",
    )
    usual = {
        "model": {"exported": "model.pt2"},
        "data": {"tensors": "rows.safetensors", "shuffle": False},
        "batch_size": 10,
        "optimizer": SGD,
    }
    return tiny_job(**usual | changes)


def export(cli, model, data, loss=None):
    lockstep.export(model, oracle.batch_of(data, 0, 4), cli.folder / "model.pt2", loss=loss)


def widened(data):
    return {
        name: column.double() if column.is_floating_point() else column
        for name, column in data.items()
    }


def assert_trains_as_eager(cli, job, model, data, loss=None, folder="out", tolerance=2e-5):
    """Checks an `--out` folder against a copy of the model that PyTorch trains on whole batches."""
    model = copy.deepcopy(model)
    # The oracle would put every module in training mode.
    model.train = lambda: None
    stock = oracle.optimizer_of(job, model.parameters())
    curves = oracle.train(model, data, job, stock, loss or oracle.own_loss)
    oracle.assert_agrees(cli.folder / folder, curves, model, tolerance)
