"""Lifts what would hide a small fault in a script: 16-bit types, dropout and torch.compile."""

import functools
import inspect
from types import ModuleType
from typing import Any

import torch

from lockstep._watch.patching import when_imported, wrap
from lockstep._watch.widening import SIXTEEN_BITS, Widened

# PyTorch's stack of modes does not keep a mode alive while it is popped.
_WIDENED = Widened(SIXTEEN_BITS, torch.float32)
_DROPOUTS = (
    "alpha_dropout",
    "dropout",
    "dropout1d",
    "dropout2d",
    "dropout3d",
    "feature_alpha_dropout",
)


def _wide(value: Any) -> Any:
    return torch.float32 if isinstance(value, torch.dtype) and value in SIXTEEN_BITS else value


def _with_wide_types(original: Any, *args: Any, **kwargs: Any) -> Any:
    return original(*map(_wide, args), **{name: _wide(value) for name, value in kwargs.items()})


def _with_argument(name: str, value: Any, original: Any, *args: Any, **kwargs: Any) -> Any:
    bound = inspect.signature(original).bind(*args, **kwargs)
    bound.arguments[name] = value
    return original(*bound.args, **bound.kwargs)


def _attend_without_dropout(original: Any, *args: Any, **kwargs: Any) -> Any:
    kwargs.pop("dropout_p", None)
    return original(*(0.0 if place == 4 else arg for place, arg in enumerate(args)), **kwargs)


def _widen_in_place(module: torch.nn.Module, name: str, tensor: torch.Tensor | None) -> None:
    """A loader may hand a module the 16-bit tensor that it read, with no cast to catch."""
    if tensor is not None and tensor.dtype in SIXTEEN_BITS:
        tensor.data = tensor.data.float()


def _lift_policies(fsdp: ModuleType) -> None:
    for policy in (fsdp.MixedPrecision, fsdp.MixedPrecisionPolicy):
        wrap(policy, "__init__", _with_wide_types)


def lift() -> None:
    """Call this right after PyTorch is imported. It holds for the rest of the process."""
    _WIDENED.__enter__()
    wrap(torch, "set_default_dtype", _with_wide_types)
    wrap(torch.autocast, "__init__", functools.partial(_with_argument, "enabled", False))
    torch.nn.modules.module.register_module_parameter_registration_hook(_widen_in_place)
    torch.nn.modules.module.register_module_buffer_registration_hook(_widen_in_place)
    when_imported("torch.distributed.fsdp", _lift_policies)

    functional = torch.nn.functional
    for name in _DROPOUTS:
        wrap(functional, name, functools.partial(_with_argument, "p", 0.0))
    wrap(functional, "scaled_dot_product_attention", _attend_without_dropout)
    wrap(torch.nn.RNNBase, "__init__", functools.partial(_with_argument, "dropout", 0.0))

    when_imported("torch._dynamo", lambda _: torch.compiler.set_stance("force_eager"))
