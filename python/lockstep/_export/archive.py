"""Saves a traced program with the notes that worker/engine/archive/notes.cc reads."""

import json
import os
import warnings
from typing import Any

import torch


def _has_autocast_block(program: torch.export.ExportedProgram) -> bool:
    return any(
        node.target is torch.ops.higher_order.wrap_with_autocast
        for module in program.graph_module.modules()
        for node in module.graph.nodes
    )


def save(
    program: torch.export.ExportedProgram, notes: dict[str, Any], path: str | os.PathLike[str]
) -> None:
    # An archive that needs nothing of version 2 also loads in the releases that know only 1.
    is_plain = notes.keys() <= {
        "eval_difference",
        "eval_ignores_draws",
    } and not _has_autocast_block(program)
    text = json.dumps({"version": 1 if is_plain else 2, **notes})
    with warnings.catch_warnings():
        if "absent" in notes:
            warnings.filterwarnings("ignore", "No complete tensor found|.*FakeTensor")
        torch.export.save(program, os.fspath(path), extra_files={"lockstep.json": text})
