"""Lockstep for PyTorch users: `export`, `write_chat`, `Recorder`, `counted` and `Client`."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lockstep._counted import counted
    from lockstep._job_file import JobError
    from lockstep.chat import write_chat
    from lockstep.client import Client
    from lockstep.exporter import ExportError, export
    from lockstep.recorder import Recorder

__all__ = ["Client", "ExportError", "JobError", "Recorder", "counted", "export", "write_chat"]

_MODULES = {
    "Client": "client",
    "ExportError": "exporter",
    "JobError": "_job_file",
    "Recorder": "recorder",
    "counted": "_counted",
    "export": "exporter",
    "write_chat": "chat",
}


def __getattr__(name: str) -> object:
    # Each part loads on first use, so the client needs no PyTorch.
    if name not in _MODULES:
        raise AttributeError(f"module 'lockstep' has no attribute {name!r}")
    return getattr(importlib.import_module(f"lockstep.{_MODULES[name]}"), name)
