"""Traces each kind of layer once, and copies its nodes for the other layers of that kind.

Tracing takes about 5 ms an operator, so a model of 60 layers would take most of a minute.

A layer repeats an earlier one only if its Python code must take the same path: it has the same
modules and shapes, the same arguments, and the same value for each attribute that the earlier one
read. An earlier layer that changed any Python state, or made a size that depends on the data, is
never repeated.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch.fx.experimental import proxy_tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers.utils import output_capturing

from lockstep._export.weightless import named_tensors

# The layer's modules and tensors are compared on their own, and `forward` is ours.
_NOT_COMPARED = {"_modules", "_parameters", "_buffers", "forward"}
_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device)


def _is_collecting_hook(value: Any) -> bool:
    """Transformers gathers outputs, such as the routers' logits, through such hooks."""
    return inspect.isfunction(value) and value.__name__ == "output_capturing_hook"


def _describe_input(tensor: torch.Tensor, inputs: list[torch.Tensor]) -> Any:
    """Adds a tensor to those that a copy of the layer's nodes may have others for."""
    inputs.append(tensor)
    first = next(index for index, one in enumerate(inputs) if one is tensor)
    return first, tensor.dtype, tensor.requires_grad, str(tensor.shape), str(tensor.stride())


def _describe(value: Any, inputs: list[torch.Tensor] | None) -> Any:
    """Returns something that is equal for two values if a layer's code cannot tell them apart.

    Given `inputs`, the tensors that have a gradient join them. Any other tensor, such as a mask, is
    equal only to itself.
    """
    if isinstance(value, torch.Tensor) and value.requires_grad and inputs is not None:
        return _describe_input(value, inputs)
    if isinstance(value, Mapping):
        return type(value), [(key, _describe(item, inputs)) for key, item in value.items()]
    if isinstance(value, functools.partial):
        return _describe([value.func, value.args, value.keywords], inputs)
    if _is_collecting_hook(value):
        return _describe(inspect.getclosurevars(value).nonlocals, inputs)
    if isinstance(value, set):
        return frozenset(value)
    if isinstance(value, list | tuple):
        return type(value), [_describe(item, inputs) for item in value]
    return (type(value), value) if isinstance(value, _PLAIN) else _Identity(value)


@dataclass(eq=False)
class _Identity:
    value: object

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


class _Call:
    """A call of a layer, as it stands at one moment."""

    def __init__(self, layer: torch.nn.Module, arguments: object) -> None:
        self.tensors: list[torch.Tensor] = []
        self.outline = (
            _describe(arguments, self.tensors),
            [(name, _describe_input(one, self.tensors)) for name, one in named_tensors(layer)],
            [(name, type(module), list(vars(module))) for name, module in layer.named_modules()],
        )
        self.attributes = {
            # The keys of the hooks are serial numbers.
            (name, key): _describe(list(value.values()) if key == "_forward_hooks" else value, None)
            for name, module in layer.named_modules()
            for key, value in vars(module).items()
            if key not in _NOT_COMPARED
        }


@dataclass
class _Template:
    path: str
    call: _Call
    reads: set[tuple[str, str]]
    # The nodes of `call.tensors`, the layer's own, and those of the tensors in the next two.
    starts: list[torch.fx.Node]
    nodes: list[torch.fx.Node]
    ends: list[torch.fx.Node]
    result: Any
    # What the layer's hooks have given to Transformers' collector of outputs, by the output's name.
    collected: dict[str, list[torch.Tensor]]

    def fits(self, call: _Call) -> bool:
        return call.outline == self.call.outline and all(
            call.attributes[read] == self.call.attributes[read] for read in self.reads
        )


@contextlib.contextmanager
def _noting_reads(layer: torch.nn.Module) -> Iterator[set[tuple[str, str]]]:
    """Yields a set that comes to hold each module within the layer with each attribute read."""
    names = {id(module): name for name, module in layer.named_modules()}
    reads = set()

    def read(module: torch.nn.Module, key: str) -> Any:
        if id(module) in names:
            reads.add((names[id(module)], key))
        return object.__getattribute__(module, key)

    with mock.patch.object(torch.nn.Module, "__getattribute__", read):
        yield reads


def _has_only_known_objects(description: Any) -> bool:
    """Whether a change to the described arguments would show in their description."""
    objects = (one.value for one in tree_leaves(description) if isinstance(one, _Identity))
    return all(isinstance(one, torch.Tensor | torch.SymInt) for one in objects)


def _collector() -> dict[str, list[Any]]:
    """Returns the lists in which Transformers gathers outputs."""
    lists = output_capturing._active_collector.get() or {}
    return {name: one for name, one in lists.items() if isinstance(one, list)}


def _has_unknown_hooks(layer: torch.nn.Module) -> bool:
    return any(
        not _is_collecting_hook(hook)
        for module in layer.modules()
        if module is not layer
        for hook in module._forward_hooks.values()
    )


class _Repeater:
    def __init__(self, before_layer: Callable[[], None]) -> None:
        self._before_layer = before_layer
        self._templates: list[_Template] = []

    def run(self, path: str, layer: Any, *arguments: Any, **named: Any) -> Any:
        self._before_layer()
        tracer = proxy_tensor.get_proxy_mode().tracer
        call = _Call(layer, (arguments, named))
        for template in self._templates:
            if template.fits(call):
                return _copy(template, path, call, tracer)
        starts = [_node_of(one, tracer) for one in call.tensors]
        count = len(tracer.graph.nodes)
        lengths = {name: len(one) for name, one in _collector().items()}
        with _noting_reads(layer) as reads:
            result = type(layer).forward(layer, *arguments, **named)
        nodes = list(tracer.graph.nodes)[count:]
        collected = {name: one[lengths[name] :] for name, one in _collector().items()}
        outputs = tree_leaves((result, collected))
        after = _Call(layer, (arguments, named))
        if (
            (after.outline, after.attributes) == (call.outline, call.attributes)
            and _has_only_known_objects(call.outline[0])
            and all(isinstance(one, torch.Tensor | None) for one in outputs)
            and not any("unbacked_bindings" in node.meta for node in nodes)
            and not _has_unknown_hooks(layer)
        ):
            ends = [_node_of(one, tracer) for one in outputs if one is not None]
            if all(end in nodes for end in ends):
                self._templates.append(
                    _Template(
                        path,
                        call,
                        reads & call.attributes.keys(),
                        starts,
                        nodes,
                        ends,
                        result,
                        collected,
                    )
                )
        return result


def _node_of(tensor: torch.Tensor, tracer: Any) -> torch.fx.Node:
    return proxy_tensor.get_proxy_slot(tensor, tracer).proxy.node


def _copy(template: _Template, path: str, call: _Call, tracer: Any) -> Any:
    """Appends the template's nodes for another layer, and returns that layer's result."""
    copies = dict(
        zip(template.starts, (_node_of(one, tracer) for one in call.tensors), strict=True)
    )
    for node in template.nodes:
        copy = copies[node] = tracer.graph.node_copy(node, lambda read: copies.get(read, read))
        copy.meta["nn_module_stack"] = {
            key.replace(template.path, path, 1): (inner.replace(template.path, path, 1), kind)
            for key, (inner, kind) in node.meta.get("nn_module_stack", {}).items()
        }
    ends = iter(template.ends)

    def result_like(tensor: torch.Tensor) -> torch.Tensor:
        with proxy_tensor.disable_proxy_modes_tracing():
            result = tensor.clone()
        proxy = torch.fx.Proxy(copies[next(ends)], tracer)
        return proxy_tensor.track_tensor_tree(result, proxy, constant=None, tracer=tracer)

    outputs = template.result, template.collected
    result, collected = tree_map_only(torch.Tensor, result_like, outputs)
    for name, tensors in collected.items():
        _collector()[name] += tensors
    return result


@contextlib.contextmanager
def repeating(model: torch.nn.Module, before_layer: Callable[[], None]) -> Iterator[None]:
    """Covers one trace of the model. Its layers are the items of its outermost module lists."""
    repeater = _Repeater(before_layer)
    lists = [
        f"{path}." for path, one in model.named_modules() if isinstance(one, torch.nn.ModuleList)
    ]
    with contextlib.ExitStack() as stack:
        for path, layer in model.named_modules():
            if [outer for outer in lists if path.startswith(outer)] == [
                f"{path.rpartition('.')[0]}."
            ]:
                run = functools.partial(repeater.run, path, layer)
                stack.enter_context(mock.patch.object(layer, "forward", run))
        yield
