"""Finds all that a model and its loss keep between calls, and puts it back as it was."""

import collections
import functools
import inspect
import itertools
import numbers
import pickle
import random
import sys
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from lockstep._export.refusal import is_users_file

_MOST_DEPTH = 64
# A larger container holds data, such as a vocabulary, and not the state of a model.
_MOST_ITEMS = 10_000
_SKIPPED_STEPS = 1000
_TABLES = ("_modules", "_parameters", "_buffers")
_CONTAINERS = (dict, list, set, collections.deque)


@dataclass
class Variable:
    """A global, a variable of a closure, or an attribute of a class."""

    read: Callable[[], Any]
    write: Callable[[Any], None]


def _variables_of(function: types.FunctionType) -> Iterator[tuple[str, Variable]]:
    def attribute(holder: object, name: str) -> Variable:
        return Variable(
            functools.partial(getattr, holder, name), functools.partial(setattr, holder, name)
        )

    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if cell != types.CellType():
            yield name, attribute(cell, "cell_contents")
    scope = function.__globals__
    for name in function.__code__.co_names:
        if name in scope:
            yield (
                name,
                Variable(
                    functools.partial(scope.get, name), functools.partial(scope.__setitem__, name)
                ),
            )
    owner = scope.get(function.__qualname__.partition(".")[0])
    for name in function.__code__.co_names if isinstance(owner, type) else ():
        if isinstance(vars(owner).get(name), numbers.Number):
            yield f"{owner.__name__}.{name}", attribute(owner, name)  # type: ignore[union-attr]


def _is_users_object(value: object) -> bool:
    package = type(value).__module__.partition(".")[0]
    return isinstance(value, types.SimpleNamespace) or (
        hasattr(value, "__dict__")
        and not isinstance(value, type | types.ModuleType | torch.Tensor)
        and package not in (*sys.stdlib_module_names, "torch", "numpy")
    )


def _parts_of(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yields what `value` refers to, with names as the user would write them."""
    if isinstance(value, Variable):
        yield name, value.read()
    elif isinstance(value, torch.nn.Module) or _is_users_object(value):
        attributes = vars(value)
        for key, item in attributes.items():
            for inner, part in item.items() if key in _TABLES else [(key, item)]:
                yield f"{name}.{inner}".removeprefix("."), part
        yield from ((name, attributes[table]) for table in _TABLES if table in attributes)
        yield name, attributes
        for method in ("forward", "__call__"):
            yield name, inspect.unwrap(getattr(type(value), method, len))
    if isinstance(value, functools.partial):
        yield from ((name, part) for part in (value.func, value.args, value.keywords))
    elif isinstance(value, types.MethodType):
        yield from ((name, value.__self__), (name, value.__func__))
    elif isinstance(value, types.FunctionType) and is_users_file(value.__code__.co_filename):
        yield from _variables_of(value)
    elif isinstance(value, (*_CONTAINERS, tuple)) and len(value) <= _MOST_ITEMS:
        items = value.items() if isinstance(value, dict) else enumerate(value)
        yield from ((f"{name}[{key!r}]", item) for key, item in items)


def walk(model: torch.nn.Module, loss: object) -> Iterator[tuple[str, Any]]:
    """Yields each object that the model or the loss can reach, once, and the nearest first."""
    seen = {}  # It holds the objects too, so that their ids stay theirs.
    level: list[tuple[str, Any]] = [("", model), ("the loss", loss)]
    for _ in range(_MOST_DEPTH):
        below: list[tuple[str, Any]] = []
        for name, value in level:
            if isinstance(value, numbers.Number):
                yield name, value
            elif id(value) not in seen:
                seen[id(value)] = value
                yield name, value
                below += _parts_of(name, value)
        level = below


def _is_small_array(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.size <= _MOST_ITEMS and value.flags.writeable


def as_numbers(value: Any) -> str:
    """Returns the text of a value that may serve as a counter, or else ""."""
    if _is_small_array(value):
        return repr(value.tolist())
    return repr(value) if isinstance(value, numbers.Number | itertools.count) else ""


def lengths(model: torch.nn.Module, loss: object) -> list[tuple[str, Any, int]]:
    found = walk(model, loss)
    return [(name, value, len(value)) for name, value in found if isinstance(value, _CONTAINERS)]


def grow_further(before: list[tuple[str, Any, int]]) -> list[str]:
    """Names the containers that have grown since `lengths`.

    Each such list or queue gets its new items many more times, as if many steps had passed.
    """
    grown = [(name, value, length) for name, value, length in before if len(value) > length]
    for _, value, length in grown:
        if isinstance(value, list | collections.deque):
            value.extend(list(value)[length:] * _SKIPPED_STEPS)
    return [name for name, _, _ in grown]


def _generator(value: object) -> Variable | None:
    """Returns the state of a generator of random numbers that is not PyTorch's."""
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return Variable(value.getstate, value.setstate)
    if isinstance(value, np.random.RandomState):
        return Variable(value.get_state, value.set_state)
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return Variable(lambda: bits.state, functools.partial(setattr, bits, "state"))
    return None


def generators(model: torch.nn.Module, loss: object) -> dict[str, Variable]:
    found = {name: state for name, value in walk(model, loss) if (state := _generator(value))}
    return found | {
        "Python's random": Variable(random.getstate, random.setstate),
        "NumPy's random": Variable(np.random.get_state, np.random.set_state),
    }


def frozen(state: Variable) -> bytes:
    """Returns a generator's state in a form that can be compared."""
    return pickle.dumps(state.read())


def same_values(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a.shape != b.shape or a.dtype != b.dtype or a.device != b.device:
        return False
    return bool(a.is_meta or torch.isclose(a, b, rtol=0, atol=0, equal_nan=True).all())


@dataclass
class SavedTensor:
    name: str
    tensor: torch.Tensor
    memory: torch.Tensor
    values: torch.Tensor
    grad: torch.Tensor | None
    requires_grad: bool
    had_hooks: bool

    def has_changed(self) -> bool:
        return not same_values(self.tensor.data, self.values)

    def restore(self) -> None:
        if self.tensor.is_leaf or not self.requires_grad:
            if not self.tensor.is_leaf:
                self.tensor.detach_()
            self.tensor.data = self.memory
            self.tensor.requires_grad_(self.requires_grad).grad = self.grad
        if self.has_changed():
            self.memory.copy_(self.values)
        if self.tensor._backward_hooks and not self.had_hooks:
            self.tensor._backward_hooks.clear()


class Snapshot:
    """The attributes, tensors and random generators of a model and its loss, at one moment.

    A snapshot shares the copies of unchanged tensors with an `earlier` one.
    """

    def __init__(
        self, model: torch.nn.Module, loss: object, earlier: "Snapshot | None" = None
    ) -> None:
        copies = {id(saved.tensor): saved for saved in (earlier.tensors if earlier else ())}
        self.tensors: list[SavedTensor] = []
        self._containers: list[tuple[Any, list[Any]]] = []
        variables = [
            *generators(model, loss).values(),
            Variable(torch.get_rng_state, torch.set_rng_state),
        ]
        if torch.cuda.is_initialized():
            variables.append(Variable(torch.cuda.get_rng_state_all, torch.cuda.set_rng_state_all))
        for name, value in walk(model, loss):
            if isinstance(value, Variable):
                variables.append(value)
            elif _is_small_array(value):
                variables.append(Variable(value.copy, functools.partial(np.copyto, value)))
            elif isinstance(value, _CONTAINERS) and len(value) <= _MOST_ITEMS:
                self._containers.append((value, self._items(value)))
            elif isinstance(value, torch.Tensor) and value.layout == torch.strided:
                copy = copies.get(id(value))
                values = copy.values if copy and not copy.has_changed() else value.data.clone()
                grad = value.grad if value.is_leaf else None
                hooks = bool(value._backward_hooks)
                self.tensors.append(
                    SavedTensor(name, value, value.data, values, grad, value.requires_grad, hooks)
                )
        self._variables = [(variable, variable.read()) for variable in variables]

    @staticmethod
    def _items(container: Any) -> list[Any]:
        if isinstance(container, dict):
            return [part for item in dict.items(container) for part in item]
        return list(container)

    def restore(self) -> None:
        for container, items in self._containers:
            now = self._items(container)
            if len(now) == len(items) and all(a is b for a, b in zip(now, items, strict=True)):
                continue
            container.clear()
            if isinstance(container, dict):
                container.update(zip(items[::2], items[1::2], strict=True))
            else:
                (container.update if isinstance(container, set) else container.extend)(items)
        for variable, value in self._variables:
            if variable.read() is not value:
                variable.write(value)
        # An expanded tensor cannot be written to, and gets its values back through its base.
        for saved in sorted(self.tensors, key=lambda saved: 0 in saved.memory.stride()):
            saved.restore()
