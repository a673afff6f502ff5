"""Puts functions of ours around those of other libraries."""

import functools
import importlib.abc
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _AfterImport(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self._name, self._action, self._is_finding = name, action, False

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._is_finding:
            return None
        self._is_finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_finding = False
        if spec is not None:
            wrap(spec.loader, "exec_module", self._execute)
        return spec

    def _execute(self, original: Callable[[ModuleType], None], module: ModuleType) -> None:
        original(module)
        if module.__name__ == self._name:
            self._action(module)


def when_imported(name: str, action: Callable[[ModuleType], None]) -> None:
    """Calls `action` with a module once it is loaded, before its importer can take any name."""
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _AfterImport(name, action))


def wrap(owner: object, name: str, around: Callable[..., Any]) -> None:
    """Replaces a function or a method by one that calls `around(original, *arguments)`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, wrapped)


def is_a(value: object, class_name: str) -> bool:
    """Works as isinstance does, for a class whose library may be absent or slow to import."""
    return any(base.__name__ == class_name for base in type(value).__mro__)
