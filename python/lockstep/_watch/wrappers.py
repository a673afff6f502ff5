"""What is known of the wrappers that PyTorch and the trainers put around a model."""

import functools
from typing import Any

import torch

from lockstep._watch.patching import is_a

FSDP1 = "FullyShardedDataParallel"
_INNER = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "OptimizedModule": "_orig_mod",
    FSDP1: "_fsdp_wrapped_module",
}
# Custom autograd functions that only move a tensor between ranks, or mark it for a wrapper.
_IDENTITIES = ("_DDPSink", "_ToTorchTensor", "Redistribute")


def inner_name(module: torch.nn.Module) -> str | None:
    """Returns the name of the child that the module wraps, if it is a wrapper."""
    return next((child for kind, child in _INNER.items() if is_a(module, kind)), None)


def unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    while name := inner_name(module):
        module = module._modules[name]
    return module


def is_redirected(module: torch.nn.Module) -> bool:
    """Whether `forward` runs a whole training step for now, as Lightning has it do under DDP."""
    return getattr(vars(unwrapped(module)).get("forward"), "__name__", "") == "wrapped_forward"


def is_identity(function: type) -> bool:
    return function.__name__ in _IDENTITIES


def library_of(hook: Any) -> str:
    while isinstance(hook, functools.partial):
        hook = hook.func
    return getattr(hook, "__module__", None) or ""


def is_tensor_parallel(module: torch.nn.Module) -> bool:
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    return any(library_of(hook).startswith("torch.distributed.tensor") for hook in hooks)


def policy_type(module: torch.nn.Module) -> torch.dtype | None:
    """Returns the type to which FSDP's mixed precision casts this module's parameters."""
    if is_a(module, FSDP1):
        return module.mixed_precision.param_dtype
    if is_a(module, "FSDPModule"):
        return module._get_fsdp_state()._mp_policy.param_dtype
    return None
