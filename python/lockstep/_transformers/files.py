"""Relates the tensors of a model's files to those of its class, by Transformers' conversions."""

import collections
import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import safetensors
import torch
from transformers import conversion_mapping, core_model_loading, modeling_utils

from lockstep._errors import PreparationError, listed
from lockstep._export import weightless
from lockstep._transformers.request import read_shapes
from lockstep._transformers.spans import Span, SpanTracker

# As IsWrapper in worker/engine/models/weight_names.cc.
_WRAPPERS = ("_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_ELEMENTS_PER_COMPARISON = 1 << 22

# The notes on a file's tensor: its `shape`, and the `spans` of the class's tensors that it holds.
FileTensors = dict[str, dict[str, Any]]


def without_wrappers(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


@dataclass
class Loading:
    """What `from_pretrained` would do with a folder."""

    # The spans of the files' tensors that each tensor of the class is made of.
    sources: dict[str, list[Span]] = field(default_factory=dict)
    # The same for the class's tensors that would get another shape than their own.
    misfits: dict[str, list[Span]] = field(default_factory=dict)
    # The tensors of the files that the class does not read, and of which Transformers says nothing.
    ignored: set[str] = field(default_factory=set)


def follow_loading(model: Any, stored: dict[str, list[int]]) -> Loading:
    """Has Transformers load tensors of the `stored` shapes, and notes what it would put where."""
    tracker, loading = SpanTracker(), Loading()
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    scattered = []

    def take(_: object, name: str, tensor: torch.Tensor, *others: object) -> None:
        spans = tracker.spans_of(tensor)
        if name in shapes and spans is None:
            scattered.append(name)
        elif name in shapes and spans is not None:
            (loading.sources if tensor.shape == shapes[name] else loading.misfits)[name] = spans

    settings = modeling_utils.LoadStateDictConfig(
        device_map={"": "meta"},
        weight_mapping=conversion_mapping.get_model_conversion_mapping(model),
    )
    sources = {name: tracker.source(name, shape) for name, shape in stored.items()}
    with (
        mock.patch.object(core_model_loading, "set_param_for_module", take),
        mock.patch.object(core_model_loading, "tqdm", lambda items, **_: items),
        # A mode sees only its own thread.
        mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),
        tracker,
    ):
        report, _ = core_model_loading.convert_and_load_state_dict_in_model(
            model, sources, settings
        )
    if scattered:
        raise PreparationError(
            f"Transformers rearranges the elements of {listed(scattered)} as it loads them; load "
            "the model, and save it with save_pretrained(DIR, save_original_format=False)"
        )
    read = {span.tensor for spans in (loading.sources | loading.misfits).values() for span in spans}
    # The report names a tensor as it was renamed, so it can only say whether all are expected.
    model._adjust_missing_and_unexpected_keys(report)
    if not report.unexpected_keys:
        loading.ignored = stored.keys() - read
    return loading


def as_loaded(sources: dict[str, list[Span]], stored: dict[str, list[int]]) -> FileTensors:
    """Turns `Loading.sources` round, so that it says what each tensor of the files holds."""
    held = collections.defaultdict(list)
    for name, spans in sources.items():
        offset = 0
        for span in spans:
            held[span.tensor].append((span.offset, Span(name, offset, span.length)))
            offset += span.length
    tensors = {}
    for name, parts in held.items():
        end = 0
        for start, span in sorted(parts):
            end = end + span.length if start == end else -1
        if end != math.prod(stored[name]):
            raise PreparationError(
                f"the class does not read each element of {name} exactly once; load the model, "
                "and save it with save_pretrained(DIR, save_original_format=False)"
            )
        tensors[name] = {"shape": stored[name], "spans": [span for _, span in sorted(parts)]}
    return tensors


def as_saved(model: Any, names: set[str]) -> FileTensors:
    """Says how `save_pretrained` would store these tensors of a model that was never loaded."""
    tracker = SpanTracker()
    state = {
        name: tracker.source(name, tensor.shape)
        for name, tensor in model.state_dict().items()
        if name in names
    }
    with mock.patch.object(model, "_weight_conversions", None, create=True), tracker:
        saved = core_model_loading.revert_weight_conversion(model, state)
    tensors = {
        name: {"shape": list(tensor.shape), "spans": tracker.spans_of(tensor)}
        for name, tensor in saved.items()
    }
    # Transformers loads the class's own names too.
    return tensors if all(tensor["spans"] is not None for tensor in tensors.values()) else {}


def without_plain(tensors: FileTensors) -> FileTensors:
    """Leaves out the tensors of the files that are just the class's tensor of the same name."""
    uses = collections.Counter(span.tensor for one in tensors.values() for span in one["spans"])
    return {
        name: one
        for name, one in tensors.items()
        if math.prod(one["shape"]) > 0
        and ([span.tensor for span in one["spans"]] != [name] or uses[name] > 1)
    }


def stored_ties(model: Any, loading: Loading) -> list[tuple[str, str]]:
    """Lists the pairs of the files' tensors that are one tensor in the class."""
    return [
        (loading.sources[first][0].tensor, loading.sources[name][0].tensor)
        for name, first in weightless.first_names(model).items()
        if name != first and name in loading.sources and first in loading.sources
    ]


def have_equal_values(files: list[Path], names: tuple[str, str]) -> bool:
    places = {without_wrappers(name): (file, name) for file in files for name in read_shapes(file)}

    def rows(name: str, part: slice) -> torch.Tensor:
        # The file is closed after each part, so that its pages do not add up in the process.
        with safetensors.safe_open(places[name][0], "pt") as file:
            return file.get_slice(places[name][1])[part].double()

    shape = read_shapes(places[names[0]][0])[places[names[0]][1]]
    step = max(_ELEMENTS_PER_COMPARISON // math.prod(shape[1:]), 1)
    parts = (slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step))
    return all(torch.equal(rows(names[0], part), rows(names[1], part)) for part in parts)
