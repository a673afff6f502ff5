"""Prepares a process of the checked command. One that never imports PyTorch pays nothing for it."""

import importlib.machinery
import importlib.util
import os
import sys

from lockstep._watch.file_guard import FileGuard
from lockstep._watch.patching import when_imported
from lockstep._watch.settings import Settings


def _run_hidden_sitecustomize(settings: Settings) -> None:
    others = [entry for entry in sys.path if entry != str(settings.python_path)]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


def _watch(settings: Settings) -> None:
    from lockstep._watch.hooks import install_hooks
    from lockstep._watch.lifting import lift

    if settings.lifts:
        lift()
    install_hooks(settings)


def start() -> None:
    settings = Settings.from_environment(os.environ)
    FileGuard(settings.run_folder, exempt=settings.folder).install()
    when_imported("torch", lambda _: _watch(settings))
    _run_hidden_sitecustomize(settings)
