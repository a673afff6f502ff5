"""Lets the script's own modules run as one plain model, without wrappers, shards or compilation.

The modules are not copied, since a patched `forward` may refer to its module in a closure. Each
gets other attributes for a while, and has its own back afterwards.
"""

import contextlib
import weakref
from collections import OrderedDict
from collections.abc import Iterator, MutableMapping
from typing import Any

import torch
import torch.utils.checkpoint

from lockstep._watch.patching import is_a
from lockstep._watch.weight_store import WeightReader
from lockstep._watch.wrappers import is_tensor_parallel, library_of, unwrapped

# The attributes of some modules at one moment.
Snapshot = list[tuple[torch.nn.Module, dict[str, Any]]]

_MOST_COPIED_ELEMENTS = 1 << 20
_FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
_first_numbers: weakref.WeakKeyDictionary[Any, dict[str, int]] = weakref.WeakKeyDictionary()


def note_first_numbers(parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
    """Keeps the integer attributes that a module has when it is first put into another."""
    if child is not None and type(child).__hash__ is not None and child not in _first_numbers:
        _first_numbers[child] = {k: value for k, value in vars(child).items() if type(value) is int}


def _undivided_numbers(module: torch.nn.Module) -> dict[str, int]:
    """A script with tensor parallelism may divide an attribute, such as the number of heads."""
    parts = [part for part in module.modules() if part is not module]
    if module not in _first_numbers or not any(map(is_tensor_parallel, parts)):
        return {}
    meshes = [p.device_mesh for p in module.parameters() if is_a(p, "DTensor")]
    sizes = {size for mesh in meshes for size in mesh.shape}
    now = vars(module)
    return {
        name: first
        for name, first in _first_numbers[module].items()
        if any(first == now.get(name, 0) * size for size in sizes if type(now.get(name)) is int)
    }


def _copied(attributes: dict[str, Any]) -> dict[str, Any]:
    containers = (list, set, dict, OrderedDict)
    return {
        k: value.copy() if type(value) in containers else value for k, value in attributes.items()
    }


def take_snapshot(root: torch.nn.Module) -> Snapshot:
    def kept(buffer: torch.Tensor | None) -> torch.Tensor | None:
        if buffer is None:
            return None
        buffer = (buffer.full_tensor() if is_a(buffer, "DTensor") else buffer).detach()
        # A large buffer is a table, such as a mask, which a forward does not write.
        return buffer.clone() if buffer.numel() <= _MOST_COPIED_ELEMENTS else buffer

    is_split = any(map(is_tensor_parallel, root.modules()))
    snapshot = []
    for module in root.modules():
        buffers = {name: kept(buffer) for name, buffer in module._buffers.items()}
        attributes = _copied(vars(module)) | {"_buffers": buffers}
        snapshot.append((module, attributes | (_undivided_numbers(module) if is_split else {})))
    return snapshot


class _Parameters(MutableMapping[str, torch.Tensor | None]):
    """Stands in for a module's `_parameters`, and reads each only when the module asks for it."""

    def __init__(self, entries: dict[str, Any], reader: WeightReader) -> None:
        self._entries, self._reader = entries, reader

    def __getitem__(self, name: str) -> torch.Tensor | None:
        entry = self._entries[name]
        return entry if entry is None or isinstance(entry, torch.Tensor) else self._reader(entry)

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __setitem__(self, name: str, value: torch.Tensor | None) -> None:
        self._entries[name] = value

    def __delitem__(self, name: str) -> None:
        del self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


class PlainModules(contextlib.ExitStack):
    """A context at whose end every module that was made plain has its own attributes back."""

    def __init__(self, reader: WeightReader, is_exact: bool) -> None:
        super().__init__()
        self._reader, self._is_exact = reader, is_exact

    def __enter__(self) -> "PlainModules":
        super().__enter__()
        self.enter_context(torch.compiler.set_stance("force_eager"))
        # Checkpointing stays, as the activations may not fit otherwise. But it is always the kind
        # that loses no gradient and repeats its random numbers.
        library = torch.utils.checkpoint
        generator = library._checkpoint_without_reentrant_generator
        self._replace(
            library,
            "_checkpoint_without_reentrant_generator",
            lambda function, _, *args, **kwargs: generator(function, True, *args, **kwargs),
        )
        self._replace(
            library.CheckpointFunction,
            "apply",
            lambda function, _, *args: library.checkpoint(function, *args, use_reentrant=False),
        )
        return self

    def _replace(self, owner: object, name: str, value: object) -> None:
        if name in vars(owner):
            self.callback(setattr, owner, name, vars(owner)[name])
        else:
            self.callback(delattr, owner, name)
        setattr(owner, name, value)

    def apply(self, snapshot: Snapshot) -> None:
        plain = [(module, self._plain_attributes(module, state)) for module, state in snapshot]
        for module, attributes in plain:
            self.callback(object.__setattr__, module, "__dict__", vars(module))
            object.__setattr__(module, "__dict__", attributes)

    def _buffer(self, buffer: torch.Tensor | None) -> torch.Tensor | None:
        if buffer is None:
            return None
        is_widened = self._is_exact and buffer.is_floating_point()
        return buffer.to(torch.float64 if is_widened else buffer.dtype, copy=True)

    def _plain_attributes(self, module: torch.nn.Module, state: dict[str, Any]) -> dict[str, Any]:
        weights = self._reader.weights.of_module[id(module)]
        absent = {name: None for name, value in state["_parameters"].items() if value is None}
        attributes = {name: value for name, value in _copied(state).items() if name not in weights}
        attributes |= {
            "_parameters": _Parameters(absent | weights, self._reader),
            "_buffers": {name: self._buffer(value) for name, value in state["_buffers"].items()},
            "_modules": {
                name: None if child is None else unwrapped(child)
                for name, child in state["_modules"].items()
            },
            "_backward_hooks": OrderedDict(),
            "_backward_pre_hooks": OrderedDict(),
            "_compiled_call_impl": None,
        }
        for kind in _FORWARD_HOOKS:
            attributes[kind] = OrderedDict(
                (key, hook)
                for key, hook in state[kind].items()
                if not library_of(hook).startswith("torch.distributed")
            )
        return attributes
