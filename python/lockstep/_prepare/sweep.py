"""Refuses a sweep over something that the preparation depends on, as a job is prepared once."""

import re
from typing import Any

from lockstep._errors import PreparationError
from lockstep._prepare.result import Message
from lockstep._prepare.sources import has_dataset

# What the tokens of a data set and the graph of a model are made from.
_SOURCES = r"model|data|validation|validation\.data|loss|loss\.dpo"
_WITHIN_SOURCES = r"(model|data|validation\.data)\..*"
# The settings within those that only the engine reads.
_ENGINE_ONLY = (
    r"model\.lora(\..*)?|model\.tensor_plan(\..*)?|"
    r"(validation\.)?data\.(sequence_length|truncate|shuffle|offset|workers|augment(\..*)?)|"
    r"data\.mix\.[0-9]+\.weight"
)
# The tokens are the same with and without packing, and a graph is not.
_PACKING = r"(validation\.)?data\.packing"


def _needs_preparing(key: str, value: Any) -> bool:
    if isinstance(value, dict):
        return any(_needs_preparing(inner, item) for inner, item in value.items())
    if isinstance(value, list):
        return any(_needs_preparing(key, item) for item in value)
    return isinstance(value, str) and (key == "dataset" or value.startswith("hf://"))


def check_values(job: Message) -> None:
    """Refuses a swept data set or hf:// name. It comes before the preparation."""
    for path, values in sorted(job.get("sweep", {}).items()):
        if _needs_preparing(path.rpartition(".")[2], values):
            raise PreparationError(
                f"sweep: {path} has a data set or an hf:// name among its values, and a job is "
                "prepared only once; sweep over local folders, such as those that `lockstep "
                "prepare` writes for data.prepared, or give each value a job of its own"
            )


def check_paths(job: Message, prepared: Message) -> None:
    """Refuses a swept field from which `prepared` has got its tokens or its graph."""
    has_graph = "graph" in prepared.get("model", {}) and "graph" not in job["model"]
    if not has_graph and not has_dataset(job):
        return
    for path in sorted(job.get("sweep", {})):
        if re.fullmatch(_ENGINE_ONLY, path) or (re.fullmatch(_PACKING, path) and not has_graph):
            continue
        if re.fullmatch(f"{_SOURCES}|{_WITHIN_SOURCES}", path):
            made = "the model's graph" if has_graph else "the tokens of data.dataset"
            raise PreparationError(
                f"sweep: {path} may change {made}, and a job is prepared only once; give each "
                "value a job of its own"
            )
