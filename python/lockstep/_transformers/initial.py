"""Follows what Transformers does to initialise a model, without memory for the weights.

A tensor that it fills with one number or from one distribution gets a *rule*, by which the ranks
later fill their shards. Any other tensor, such as a table of frequencies, gets its values here.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import initialization

from lockstep._export import weightless
from lockstep._transformers.constants import RoundedOnce

Rule = dict[str, Any]

# A larger tensor of the state dict gets no memory, unless Transformers copies values into it.
_MOST_ELEMENTS = 1 << 16
# The engine's normal numbers never lie further from the mean than this many deviations.
_REACH = 7
_SCALED_KEYS = ("value", "low", "high", "mean", "deviation", "bound")


def _storage(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _rule_of(operator: str, arguments: dict[str, Any]) -> Rule | None:
    if operator == "normal_":
        return {"kind": "normal", "mean": arguments["mean"], "deviation": arguments["std"]}
    if operator == "uniform_":
        return {"kind": "uniform", "low": arguments["from"], "high": arguments["to"]}
    value = 0 if operator == "zero_" else arguments["value"] if operator == "fill_" else None
    is_finite = isinstance(value, int | float) and math.isfinite(value)
    return {"kind": "constant", "value": value} if is_finite else None


class _Writes(TorchDispatchMode):
    """Notes the writes to the tensors of a model."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self._sizes = {_storage(one): one.numel() for _, one in weightless.named_tensors(model)}
        # By storage, for each tensor that has been written. None means that no rule describes it.
        self.rules: dict[int, Rule | None] = {}
        self.copies: dict[int, torch.Tensor] = {}

    def _note(self, operator: str, target: torch.Tensor, arguments: dict[str, Any]) -> None:
        storage = _storage(target)
        earlier, rule = self.rules.get(storage), _rule_of(operator, arguments)
        self.copies.pop(storage, None)
        factor = arguments.get("other")
        if target.numel() < self._sizes[storage]:
            # As for the padding token's row of an embedding.
            is_plain = earlier and earlier.keys() <= {"kind", "mean", "deviation", "bound"}
            clears = rule == {"kind": "constant", "value": 0} and target.is_contiguous()
            begin = target.storage_offset()
            rule = None
            if earlier and is_plain and clears and earlier.get("mean") == 0:
                rule = earlier | {"zeros_begin": begin, "zeros_end": begin + target.numel()}
        elif earlier and operator in ("mul_", "div_") and isinstance(factor, float) and factor > 0:
            factor = factor if operator == "mul_" else 1 / factor
            rule = earlier | {key: earlier[key] * factor for key in _SCALED_KEYS if key in earlier}
        elif operator == "copy_" and target.is_meta and not arguments["src"].is_meta:
            self.copies[storage] = arguments["src"].to(target.dtype).expand(target.shape).clone()
        self.rules[storage] = rule

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        schema = func._schema
        if not schema.is_mutable or _storage(args[0]) not in self._sizes:
            return func(*args, **kwargs or {})
        names = [argument.name for argument in schema.arguments]
        defaults = {argument.name: argument.default_value for argument in schema.arguments}
        arguments = defaults | dict(zip(names, args, strict=False)) | (kwargs or {})
        self._note(schema.name.removeprefix("aten::"), args[0], arguments)
        return args[0] if args[0].is_meta else func(*args, **kwargs or {})

    def truncated_normal(
        self, tensor: torch.Tensor, mean: float, std: float, a: float, b: float, generator: Any
    ) -> torch.Tensor:
        _TRUNCATED_NORMAL(tensor, mean, std, a, b, generator)
        if tensor.numel() == self._sizes.get(_storage(tensor)):
            rule = {"kind": "normal", "mean": mean, "deviation": std}
            if min(mean - a, b - mean) >= _REACH * std:
                self.rules[_storage(tensor)] = rule
            elif mean == 0 and a == -b:
                self.rules[_storage(tensor)] = rule | {"bound": b}
        return tensor


_TRUNCATED_NORMAL = initialization.TORCH_INIT_FUNCTIONS["trunc_normal_"]


@contextlib.contextmanager
def _untied(model: Any) -> Iterator[None]:
    """Transformers initialises a model before it ties it, so a head does not fill its embedding."""
    tied = dict(model.named_parameters(remove_duplicate=False))
    with contextlib.ExitStack() as stack:
        for target, source in model.all_tied_weights_keys.items():
            if target in tied and tied[target] is tied.get(source):
                path, _, attribute = target.rpartition(".")
                own = torch.nn.Parameter(torch.empty_like(tied[target], device="meta"))
                parameters = model.get_submodule(path)._parameters
                stack.enter_context(mock.patch.dict(parameters, {attribute: own}))
        yield


def initialise(model: Any) -> dict[str, Rule]:
    """Initialises a model that is on the meta device, and returns the rules by the tensors' names.

    A tensor stays on the meta device if it has a rule, or if its values are unknown.
    """
    saved = model.state_dict().keys()

    def with_memory(name: str, tensor: torch.Tensor) -> torch.Tensor:
        is_kept = not tensor.is_meta or (name in saved and tensor.numel() > _MOST_ELEMENTS)
        return tensor if is_kept else torch.zeros_like(tensor, device="cpu")

    given = {name for name, tensor in weightless.named_tensors(model) if not tensor.is_meta}
    weightless.replace_tensors(model, with_memory)
    for module in model.modules():
        module._is_hf_initialized = False
    writes = _Writes(model)
    with (
        _untied(model),
        torch.random.fork_rng(devices=[]),
        mock.patch.dict(initialization.TORCH_INIT_FUNCTIONS, trunc_normal_=writes.truncated_normal),
        RoundedOnce(),
        writes,
    ):
        torch.default_generator.manual_seed(0)
        model.initialize_weights()
    rules = {}

    def settled(name: str, tensor: torch.Tensor) -> torch.Tensor:
        storage = _storage(tensor)
        if (rule := writes.rules.get(storage)) and name in saved and tensor.is_floating_point():
            rules[name] = rule
        elif storage in writes.rules or name in given:
            return writes.copies.get(storage, tensor)
        return torch.empty_like(tensor, device="meta")

    weightless.replace_tensors(model, settled)
    return rules


def fill_unsaved_buffers(model: Any) -> None:
    """Gives values to the buffers that are in no state dict, and leaves all else as it is."""
    saved = model.state_dict(keep_vars=True)
    weightless.replace_tensors(
        model, lambda name, one: torch.empty_like(one, device="meta") if name in saved else one
    )
    initialise(model)
    weightless.replace_tensors(model, saved.get)
