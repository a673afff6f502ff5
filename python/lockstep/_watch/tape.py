"""Records how a script gets from its batch to its loss, so that the reference can repeat it.

A call of a module with parameters is one entry, and so is each function of PyTorch outside such
calls whose result needs a gradient. All other tensors, such as the batch, are kept as constants.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode, _pop_mode_temporarily
from torch.utils.weak import WeakIdKeyDictionary

from lockstep._watch.nested import leaves, with_leaves
from lockstep._watch.patching import is_a
from lockstep._watch.plain import Snapshot, take_snapshot
from lockstep._watch.surroundings import Origin, RandomState, autocast_types, hash_of_stack
from lockstep._watch.wrappers import is_identity


class Operand:
    """Stands for a tensor in a recorded call."""


class Constant(Operand):
    def __init__(self, tensor: torch.Tensor) -> None:
        if is_a(tensor, "DTensor"):
            tensor = tensor.full_tensor()
        self.tensor, self.requires_grad = tensor.detach().clone(), tensor.requires_grad


class Parameter(Operand):
    """A parameter that is read outside a module's call. `owner` is its module and attribute."""

    def __init__(self, tensor: torch.Tensor, owner: tuple[torch.nn.Module, str] | None) -> None:
        self.tensor, self.owner = tensor, owner


class Unseen(Operand):
    """A tensor whose history the tape lacks. `maker` names its last operation."""

    def __init__(self, maker: str) -> None:
        self.maker = maker


class Result(Operand):
    """An output of a call. With no path, it is the first argument, which the call changed."""

    def __init__(self, call: "Call", path: tuple[Any, ...] | None) -> None:
        self.call, self.path = call, path


@dataclass(eq=False)
class Call:
    number: int
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    origin: Origin
    autocast: dict[str, torch.dtype]
    random_state: RandomState
    # Set if `function` is a module.
    snapshot: Snapshot | None = None
    is_in_place: bool = False

    def operands(self) -> list[Operand]:
        return [operand for _, operand in leaves((self.args, self.kwargs), Operand)]


def calls_behind(operands: list[Operand]) -> list[Call]:
    """Returns the calls on which the operands depend, in the order in which they were made."""
    found: set[Call] = set()
    waiting = list(operands)
    while waiting:
        operand = waiting.pop()
        if isinstance(operand, Result) and operand.call not in found:
            found.add(operand.call)
            waiting += operand.call.operands()
    return sorted(found, key=lambda call: call.number)


def _needs_gradient(value: Any) -> bool:
    return any(tensor.requires_grad for _, tensor in leaves(value, torch.Tensor))


def _is_in_place(function: Any, kwargs: dict[str, Any]) -> bool:
    name = getattr(function, "__name__", "")
    operators = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__")
    is_method = name.endswith("_") and not name.endswith("__")
    return is_method or name in (*operators, "__ipow__") or kwargs.get("inplace") is True


class Tape(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.is_paused = False
        self.is_started = False
        self._numbers = itertools.count()
        # By tensor, its operand, and its version when that was recorded.
        self._known: dict[torch.Tensor, tuple[Operand, int]] = WeakIdKeyDictionary()
        self._owners = WeakIdKeyDictionary()
        # By their numbers, the calls of models in training mode, each with its model and its stack.
        self._forwards: dict[int, tuple[int, int]] = {}

    def start(self) -> None:
        if not self.is_started:
            self.is_started = True
            self.__enter__()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        was_paused, self.is_paused = self.is_paused, True
        is_on_top = _get_current_function_mode() is self
        try:
            with _pop_mode_temporarily() if is_on_top else contextlib.nullcontext():
                yield
        finally:
            self.is_paused = was_paused

    def take_dropped_forwards(self, used: list[Call]) -> list[Origin]:
        """Returns the calls of models since the last time that led to no backward, although
        another call from the same place did."""
        forwards, self._forwards = self._forwards, {}
        origins = {forwards.pop(c.number): c.origin for c in used if c.number in forwards}
        return [origins[place] for place in forwards.values() if place in origins]

    def operand(self, tensor: torch.Tensor) -> Operand:
        if not tensor.requires_grad:
            return Constant(tensor)
        known = self._known.get(tensor)
        if known is not None and known[1] == tensor._version:
            return known[0]
        if isinstance(tensor, torch.nn.Parameter) or tensor in self._owners:
            return Parameter(tensor, self._owners.get(tensor))
        if tensor.grad_fn is not None:
            return Unseen(tensor.grad_fn.name())
        self._known[tensor] = (Constant(tensor), tensor._version)
        return self._known[tensor][0]

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or self.is_paused or not torch.is_grad_enabled():
            return function(*args, **kwargs)
        name = getattr(function, "__name__", "")
        is_attribute = name == "__get__" and function.__self__.__name__ not in ("T", "mT", "real")
        if is_attribute or name in ("backward", "__set__", "requires_grad_", "register_hook"):
            return function(*args, **kwargs)
        return self.record(function, function, args, kwargs)

    def record_function(self, kind: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Runs and records a custom autograd function."""
        if kind.__module__.startswith("torch._functorch"):
            with self.paused():
                return run(*args, **kwargs)
        if not is_identity(kind):
            return self.record(kind.apply, run, args, kwargs)
        with self.paused():
            inputs = [self.operand(arg) for arg in args if isinstance(arg, torch.Tensor)]
            result = run(*args, **kwargs)
            for (_, tensor), operand in zip(leaves(result, torch.Tensor), inputs, strict=False):
                self._known[tensor] = (operand, tensor._version)
        return result

    def record(self, function: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Returns `run(*args, **kwargs)`, which the reference repeats by calling `function`."""
        is_module = isinstance(function, torch.nn.Module)
        with self.paused():
            if not is_module and not _needs_gradient((args, kwargs)):
                return run(*args, **kwargs)
            call = Call(
                next(self._numbers),
                function,
                with_leaves(args, torch.Tensor, self.operand),
                with_leaves(kwargs, torch.Tensor, self.operand),
                Origin.of_caller(),
                autocast_types(),
                RandomState(),
                take_snapshot(function) if is_module else None,
                not is_module and bool(args) and _is_in_place(function, kwargs),
            )
            result = run(*args, **kwargs)
            outputs = [(None, args[0])] if call.is_in_place else leaves(result, torch.Tensor)
            for path, tensor in outputs:
                if isinstance(tensor, torch.Tensor) and tensor.grad_fn is not None:
                    self._known[tensor] = (Result(call, path), tensor._version)
            if is_module and function.training and _needs_gradient(result):
                self._forwards[call.number] = (id(function), hash_of_stack())
            if is_module:
                # After a forward, FSDP may show whole copies in place of a module's parameters.
                for module in function.modules():
                    for name, tensor in module._parameters.items():
                        if tensor is not None:
                            self._owners[tensor] = (module, name)
        return result
