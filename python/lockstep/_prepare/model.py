"""Decides whether a run's model needs a graph, and gets that from the cache or makes it."""

import dataclasses
import itertools
import json
import sys
from pathlib import Path
from typing import Any

from lockstep._errors import PreparationError
from lockstep._model_folder import refuse_lone_adapter
from lockstep._prepare.cache import Cache, Entry, file_digest, key_of
from lockstep._transformers import request as requests
from lockstep._transformers.request import GraphRequest

GRAPH_FILE = "graph.pt2"
# As kBuiltInClasses in common/formats/model_folder.h.
_BUILT_IN = ("gpt2", "llama", "mistral", "qwen2", "qwen3")


def read_config(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    try:
        config = json.loads(path.read_bytes())
    except FileNotFoundError as error:
        refuse_lone_adapter(folder, PreparationError)
        raise PreparationError(
            f"{folder} has no config.json; give a model's folder, or hf://ORG/NAME"
        ) from error
    except (ValueError, RecursionError) as error:
        raise PreparationError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(config, dict) or not isinstance(config.get("model_type"), str):
        raise PreparationError(f"{path} has no model_type, so it is no config of Transformers")
    return config


def task_of_config(config: dict[str, Any]) -> str | None:
    """Returns the task of the class that the folder was saved from, if it has one of ours."""
    saved = str(config.get("architectures"))
    for task, endings in (
        (requests.SEQUENCE_CLASSIFICATION, ["ForSequenceClassification"]),
        (requests.IMAGE_CLASSIFICATION, ["ForImageClassification"]),
        (requests.CAUSAL_LM, ["ForCausalLM", "LMHeadModel"]),
    ):
        if any(ending in saved for ending in endings):
            return task
    return None


def is_built_in(config: dict[str, Any], model: dict[str, Any], task: str) -> bool:
    return (
        config["model_type"] in _BUILT_IN
        and task == requests.CAUSAL_LM
        and model.get("implementation") != "TRANSFORMERS"
    )


def find_graph(request: GraphRequest, folder: Path, length: int) -> Entry:
    """Returns the entry with the graph, for a job whose samples have `length` tokens."""
    files = requests.weight_files(folder) if request.stored else []
    # Most graphs hold for any length and any values of the weights. The others are stored under
    # what they depend on.
    conditions = {
        "length": length,
        "weights": [(str(path.resolve()), path.stat().st_mtime_ns) for path in files],
    }

    def key(names: tuple[str, ...]) -> str:
        return key_of(dataclasses.asdict(request), {name: conditions[name] for name in names})

    cache = Cache("graphs")
    for count in (2, 1, 0):
        for names in itertools.combinations(conditions, count):
            if found := cache.find(key(names)):
                return found
    print(f"exporting the graph of a {request.config['model_type']} model", file=sys.stderr)
    from lockstep._transformers.graph import export_graph

    with cache.draft() as draft:
        depends_on, labels = export_graph(request, files, length, draft / GRAPH_FILE)
        return cache.keep(draft, key(tuple(depends_on)), {"labels": labels})


def find_image_settings(folder: Path) -> dict[str, Any]:
    """Returns the `crops`, `mean` and `std` that prepare images as the model's processor does."""
    names = ["config.json", *sorted(path.name for path in folder.glob("*processor_config.json"))]
    key = key_of([(name, file_digest(folder / name)) for name in names])
    cache = Cache("processors")
    if found := cache.find(key):
        return found.facts
    from lockstep._transformers.processor import read_processor

    with cache.draft() as draft:
        return cache.keep(draft, key, read_processor(folder)).facts
