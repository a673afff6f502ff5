"""Walks the tensors in the nested arguments and results of a model."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch


def _is_record(value: Any) -> bool:
    is_dataclass = dataclasses.is_dataclass(value) and not isinstance(value, type)
    return is_dataclass or isinstance(value, torch.distributions.Distribution)


def leaves(value: Any, kinds: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[Any, Any]]:
    """Yields each instance of `kinds` in the value, after the keys and indexes that lead to it."""
    if isinstance(value, kinds):
        yield path, value
    elif isinstance(value, (list, tuple)):
        for index, item in enumerate(value):
            yield from leaves(item, kinds, (*path, index))
    elif isinstance(value, Mapping) or (_is_record(value) and hasattr(value, "__dict__")):
        for key, item in (value if isinstance(value, Mapping) else vars(value)).items():
            yield from leaves(item, kinds, (*path, key))


def with_leaves(value: Any, kinds: Any, change: Callable[[Any], Any]) -> Any:
    """Returns a copy of the value in which each instance of `kinds` is changed."""
    if isinstance(value, kinds):
        return change(value)
    if next(leaves(value, kinds), None) is None:
        return value
    if isinstance(value, (list, tuple)):
        items = [with_leaves(item, kinds, change) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        value = dict(value)
    changed = copy.copy(value)
    entries = changed if isinstance(changed, MutableMapping) else vars(changed)
    for key, item in list(entries.items()):
        entries[key] = with_leaves(item, kinds, change)
    return changed
