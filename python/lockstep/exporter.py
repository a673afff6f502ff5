"""Writes a model and its loss as an archive that a job's `model.exported` names."""

import functools
import inspect
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch

LossFunction = Callable[..., torch.Tensor]


class _WithLoss(torch.nn.Module):
    """Wraps a model so that its forward returns the loss.

    It shares the model's own tables of children and tensors, so that their names gain no prefix.
    """

    def __init__(self, model: torch.nn.Module, loss: LossFunction) -> None:
        super().__init__()
        for table in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
            self.__dict__[table] = model.__dict__[table]
        self._compute = functools.partial(loss, model)

    def forward(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        result = self._compute(**batch)
        if not isinstance(result, torch.Tensor) or result.dim() != 0:
            found = (
                tuple(result.shape) if isinstance(result, torch.Tensor) else type(result).__name__
            )
            raise ValueError(f"the loss must be a tensor with no dims, not {found}")
        return result


def _own_loss(model: torch.nn.Module, /, **batch: torch.Tensor) -> torch.Tensor:
    accepts_cache = "use_cache" in inspect.signature(model.forward).parameters
    output: Any = model(**batch, **({"use_cache": False} if accepts_cache else {}))
    if isinstance(output, Mapping):
        if "loss" not in output:
            raise ValueError(
                "the model gave no loss; add its labels to the example, or pass `loss`"
            )
        output = output["loss"]
    result: torch.Tensor = output[0] if isinstance(output, tuple | list) else output
    return result


def export(
    model: torch.nn.Module,
    example: Mapping[str, torch.Tensor],
    path: str | os.PathLike[str],
    *,
    loss: LossFunction | None = None,
) -> None:
    """Saves `model` and its loss as an archive, in training mode and for batches of any size.

    Args:
        model: The model to train. Its train and eval modes are restored afterwards. The weights
            that the job exports can be loaded into it with `load_state_dict`.
        example: A batch of at least two samples, named as the tensors in the job's data.
        path: The archive to write, whose name should end in `.pt2`.
        loss: Called as `loss(model, **example)`. By default the model is called with the example,
            and must return the loss: alone, as its first output, or under the key `loss`.
    """
    rows = {name: len(tensor) if tensor.dim() else 0 for name, tensor in example.items()}
    if len(set(rows.values())) != 1 or min(rows.values()) < 2:
        raise ValueError(f"the example's tensors need the same number of rows, at least 2: {rows}")
    # Without copies, torch.export would treat a tensor that has two names as a single input.
    batch = {name: tensor.clone() for name, tensor in example.items()}
    modes = {module: module.training for module in model.modules()}
    model.train()
    try:
        program = torch.export.export(
            _WithLoss(model, loss or _own_loss),
            (batch,),
            dynamic_shapes={"batch": {name: {0: torch.export.Dim.DYNAMIC} for name in batch}},
            strict=False,
        )
    finally:
        for module, mode in modes.items():
            module.training = mode
    program.example_inputs = None
    torch.export.save(program, os.fspath(path))
