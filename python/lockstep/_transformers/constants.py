"""Keeps the client's processor out of the constants that a class computes, such as its frequencies.

PyTorch's fp32 functions differ in their last bit from one instruction set to another. Its fp64
functions do too, but by so little that they round to the same fp32, except for about one value in
10⁸.
"""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

# These give the same bits on every processor already. They are left alone, because in fp64 they
# would not round a Python number to fp32 first, and so would differ from Transformers' values.
_EXACT = {
    *("add", "clamp", "div", "mul", "rand", "rsub", "sub"),
    *("_to_copy", "clone", "copy", "fill", "full", "zero", "zeros", "zeros_like"),
    *("empty", "empty_like", "empty_strided", "new_empty"),
}


def _is_fp32_on_cpu(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype == torch.float32 and value.is_cpu


def _widened(value: Any) -> Any:
    if value is torch.float32:
        return torch.float64
    return value.double() if _is_fp32_on_cpu(value) else value


class RoundedOnce(TorchDispatchMode):
    """Computes each fp32 result on the CPU in fp64, and rounds it."""

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func._schema.name.removeprefix("aten::").removesuffix("_")
        if func.is_view or (name in _EXACT and kwargs.get("alpha", 1) == 1):
            return func(*args, **kwargs)
        # An operator may write to its arguments, so they are copied before it runs.
        wide_args, wide_kwargs = tree_map(_widened, (args, kwargs))
        results = func(*args, **kwargs)
        if not any(map(_is_fp32_on_cpu, tree_leaves(results))):
            return results
        if any(
            argument.name == "dtype" and argument.kwarg_only for argument in func._schema.arguments
        ):
            wide_kwargs["dtype"] = torch.float64
        exact = func(*wide_args, **wide_kwargs)
        for result, wide in zip(tree_leaves(results), tree_leaves(exact), strict=True):
            if _is_fp32_on_cpu(result):
                result.copy_(wide)
        return results
