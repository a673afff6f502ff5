"""Makes PyTorch compute in a wider type than the code asks for."""

from collections.abc import Callable, Set
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

SIXTEEN_BITS = frozenset({torch.bfloat16, torch.float16})

_aten = torch.ops.aten
# The product of grouped matrices has no kernel for doubles. The others would draw other numbers
# for doubles than the script drew.
_IN_FP32 = {
    _aten._grouped_mm,
    _aten.bernoulli,
    _aten.bernoulli_,
    _aten.exponential_,
    _aten.native_dropout,
    _aten.normal,
    _aten.normal_,
    _aten.rand,
    _aten.rand_like,
    _aten.randn,
    _aten.randn_like,
    _aten.uniform_,
}


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    return type(value)(map(change, value)) if type(value) in (list, tuple) else change(value)


def _cast(value: Any, dtypes: Set[torch.dtype], to: torch.dtype) -> Any:
    def cast(item: Any) -> Any:
        return item.to(to) if isinstance(item, torch.Tensor) and item.dtype in dtypes else item

    return _mapped(value, cast)


def _has(args: Any, dtype: torch.dtype) -> bool:
    return any(
        _has(arg, dtype) if type(arg) in (list, tuple) else getattr(arg, "dtype", None) is dtype
        for arg in args
    )


def _run_in_fp32(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if any(argument.name == "dtype" for argument in function._schema.arguments):
        kwargs = kwargs | {"dtype": torch.float32}
    result = function(*(_cast(arg, {torch.float64}, torch.float32) for arg in args), **kwargs)
    if function._schema.is_mutable:
        return args[0].copy_(result)
    return _cast(result, {torch.float32}, torch.float64)


class Widened(TorchDispatchMode):
    """Gives `wide` wherever a type of `narrow` is asked for, or meets a wide operand."""

    supports_higher_order_operators = True

    def __init__(self, narrow: Set[torch.dtype], wide: torch.dtype) -> None:
        super().__init__()
        self._narrow, self._wide = narrow, wide

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        # torch.load makes an empty tensor of a storage's type, and then gives it that storage.
        is_loading = function is _aten.empty.memory_format and list(args[0]) == [0]
        if is_loading or getattr(function, "namespace", "") != "aten" or function.is_view:
            return function(*args, **kwargs)
        asks = kwargs.get("dtype")
        if asks in self._narrow:
            kwargs = kwargs | {"dtype": self._wide}
        is_of_doubles = self._wide is torch.float64 and (asks is None or asks.is_floating_point)
        if is_of_doubles and function.overloadpacket in _IN_FP32:
            return _run_in_fp32(function, args, kwargs)
        if _has(args, self._wide):
            args = [
                arg if formal.is_write else _cast(arg, self._narrow, self._wide)
                for arg, formal in zip(args, function._schema.arguments, strict=False)
            ]
        return function(*args, **kwargs)
