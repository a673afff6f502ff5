"""Lets a model on the meta device be traced as if it were on the CPU, without its weights."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode


def named_tensors(model: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields the parameters and the buffers, a tied one under each of its names."""
    yield from model.named_parameters(remove_duplicate=False)
    yield from model.named_buffers(remove_duplicate=False)


def first_names(model: torch.nn.Module) -> dict[str, str]:
    """Maps each name of a tensor to its first, which differs if the tensor is tied."""
    first: dict[int, str] = {}
    return {name: first.setdefault(id(tensor), name) for name, tensor in named_tensors(model)}


def replace_tensors(
    model: torch.nn.Module, replace: Callable[[str, torch.Tensor], torch.Tensor]
) -> None:
    """Puts `replace(name, tensor)` in the place of each tensor. Tied ones stay tied."""
    replaced: dict[int, torch.Tensor] = {}
    for name, tensor in list(named_tensors(model)):
        if id(tensor) not in replaced:
            new = replace(name, tensor)
            if new is not tensor and isinstance(tensor, torch.nn.Parameter):
                new = torch.nn.Parameter(new, tensor.requires_grad)
            replaced[id(tensor)] = new
        path, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(path), attribute, replaced[id(tensor)])


def make_fake(model: torch.nn.Module) -> None:
    """Replaces each tensor on the meta device by one that claims to be on the CPU.

    A trace on the meta device itself would miss code that looks at the device, and could not mix
    such tensors with buffers that have values.
    """
    mode = FakeTensorMode()

    def fake(_: str, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_meta:
            return tensor
        with mode:
            return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")

    replace_tensors(model, fake)


def absent_notes(model: torch.nn.Module) -> dict[str, dict[str, Any]]:
    """Returns the notes on the tensors that `make_fake` has replaced."""
    first = first_names(model)
    return {
        name: {"first_name": first[name]}
        for name, tensor in named_tensors(model)
        if isinstance(tensor, FakeTensor)
    }
