"""Builds a job's class on the meta device, and decides where each of its tensors starts from."""

import copy
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers

from lockstep._errors import PreparationError, listed, summary
from lockstep._export import weightless
from lockstep._transformers import files
from lockstep._transformers import request as requests
from lockstep._transformers.config import make_config, use_labels
from lockstep._transformers.constants import RoundedOnce
from lockstep._transformers.request import GraphRequest

_FACTORIES = {
    requests.CAUSAL_LM: transformers.AutoModelForCausalLM,
    requests.SEQUENCE_CLASSIFICATION: transformers.AutoModelForSequenceClassification,
    requests.IMAGE_CLASSIFICATION: transformers.AutoModelForImageClassification,
}


@dataclass
class BuiltModel:
    model: Any
    # The config of the whole folder, of which the model may have only the part for text.
    config: Any
    # These three are the fields of TransformersClass in worker/engine/models.
    file_tensors: files.FileTensors = field(default_factory=dict)
    fresh: set[str] = field(default_factory=set)
    unused: set[str] = field(default_factory=set)
    warnings: list[str] = field(default_factory=list)
    # Whether values in the files have decided which tensors are tied.
    has_read_weights: bool = False


def _instantiate(config: Any, task: str) -> Any:
    factory = _FACTORIES[task]
    if type(config) not in factory._model_mapping:
        others = [
            name.lower() for name, one in _FACTORIES.items() if type(config) in one._model_mapping
        ]
        advice = f"give model.task as {' or '.join(others)}" if others else "use lockstep.export"
        raise PreparationError(
            f"Transformers has no class of {config.model_type} for {task.lower()}; {advice}"
        )
    try:
        with torch.device("meta"), RoundedOnce():
            return factory.from_config(
                copy.deepcopy(config),
                dtype=torch.float32,
                attn_implementation="eager",
                experts_implementation="eager",
                trust_remote_code=False,
            ).train()
    except Exception as error:  # A class may fail in any way on a config that does not fit it.
        raise PreparationError(f"Transformers cannot build it: {summary(error)}") from error


def _last_layer(model: Any, config: Any, task: str) -> set[str]:
    """Lists the tensors of a classifier whose shapes depend on its labels."""
    wider = copy.deepcopy(config)
    wider.num_labels = config.num_labels + 1
    other = _instantiate(wider, task).state_dict()
    return {name for name, own in model.state_dict().items() if other[name].shape != own.shape}


def _choose_fresh(
    built: BuiltModel, missing: set[str], is_other_class: bool, replaced: set[str]
) -> None:
    """Any other tensor that the files lack is left for the engine to refuse."""
    model = built.model
    body = f"{model.base_model_prefix}."
    built.fresh = set(replaced)
    for name in missing:
        is_head = not name.startswith(body) or name.startswith(f"{body}pooler.")
        is_optional = any(
            re.search(pattern, name) for pattern in model._keys_to_ignore_on_load_missing
        )
        if is_optional or (is_head and is_other_class):
            built.fresh.add(name)


def _relate_to_files(
    built: BuiltModel,
    loading: files.Loading,
    stored: dict[str, list[int]],
    is_other_class: bool,
    replaced: set[str],
) -> None:
    first = weightless.first_names(built.model)
    sources: dict[str, Any] = {}
    for name, spans in loading.sources.items():
        if name not in replaced and (name == first[name] or first[name] not in loading.sources):
            sources.setdefault(first[name], spans)
    absent = {first[name] for name in built.model.state_dict()} - sources.keys()
    _choose_fresh(built, absent - loading.misfits.keys(), is_other_class, replaced)
    loaded = files.as_loaded(sources, stored)
    built.file_tensors = files.without_plain(files.as_saved(built.model, absent) | loaded)
    known = {
        span.tensor for spans in (loading.sources | loading.misfits).values() for span in spans
    }
    left_out = stored.keys() - known if is_other_class else loading.ignored
    built.unused = left_out | (known - loaded.keys())
    parts = sorted({".".join(name.split(".")[:2]) for name in left_out if "rotary_emb" not in name})
    if parts:
        built.warnings.append(
            f"model.hugging_face: {type(built.model).__name__} does not read some tensors of "
            f"{listed(parts)}, so an export will lack them"
        )


def build(request: GraphRequest, weight_files: list[Path]) -> BuiltModel:
    config = make_config(request)
    is_classifier = request.task != requests.CAUSAL_LM
    has_new_labels = is_classifier and use_labels(config, request)
    text = config.get_text_config()
    if (
        request.task == requests.SEQUENCE_CLASSIFICATION
        and getattr(text, "pad_token_id", None) is None
    ):
        text.pad_token_id = request.pad_token
    built = BuiltModel(_instantiate(config, request.task), config)
    if "auto_map" in request.config:
        built.warnings.append(
            f"model.hugging_face: the job trains Transformers' own {type(built.model).__name__}, "
            "and not the code that the config's auto_map names"
        )
    if not request.stored:
        names = weightless.first_names(built.model)
        built.file_tensors = files.without_plain(files.as_saved(built.model, set(names.values())))
        return built

    stored = {files.without_wrappers(name): shape for name, shape in request.stored.items()}
    loading = files.follow_loading(built.model, stored)
    ties = files.stored_ties(built.model, loading)
    built.has_read_weights = bool(ties)
    if broken := [pair for pair in ties if not files.have_equal_values(weight_files, pair)]:
        config.tie_word_embeddings = text.tie_word_embeddings = False
        built.model = _instantiate(config, request.task)
        built.warnings.append(
            f"model.hugging_face has different values for {' and '.join(broken[0])}, so they train "
            "untied although the config ties them, as in Transformers"
        )
    replaced = _last_layer(built.model, config, request.task) if is_classifier else set()
    replaced &= loading.misfits.keys() | (loading.sources.keys() if has_new_labels else set())
    saved_as = request.config.get("architectures")
    is_other_class = type(built.model).__name__ not in saved_as if saved_as else is_classifier
    _relate_to_files(built, loading, stored, is_other_class, replaced)
    if built.fresh:
        unless = " unless model.weights.from has them" * request.has_other_weights
        built.warnings.append(
            f"model.hugging_face: these tensors of {type(built.model).__name__} start fresh"
            f"{unless}, as the folder has none for {'these labels' if replaced else 'them'}: "
            + listed(sorted(built.fresh))
        )
    return built


def exported_config(built: BuiltModel, task: str) -> dict[str, Any]:
    """Returns the config with which Transformers' auto class loads the trained model."""
    own = built.model.config
    config = own if type(own) in _FACTORIES[task]._model_mapping else built.config
    return dict(json.loads(config.to_json_string()), architectures=[type(built.model).__name__])


def tensor_plan(model: Any) -> dict[str, list[str]]:
    """Returns the globs of a `tensor_plan` that follow from the model's config."""
    prefix = f"{model.base_model_prefix}."
    styles = dict(model.tp_plan or {})
    if not any(name.startswith(prefix) for name in styles):
        return {"column": [], "row": []}
    paths = {module: path for path, module in model.named_modules()}
    # As in a built-in model, the embedding and the head are split by the vocabulary.
    if (head := model.get_output_embeddings()) in paths:
        styles |= {paths[head]: "colwise", paths[model.get_input_embeddings()]: "rowwise"}
    return {
        "column": [name for name, style in styles.items() if "colwise" in style],
        "row": [name for name, style in styles.items() if "rowwise" in style],
    }


def most_positions(model: Any) -> int | None:
    """Returns the length at which the model's table of positions ends, if it has one."""
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    for path, module in model.named_modules():
        is_table = isinstance(module, torch.nn.Embedding) and re.search("wpe|position[^.]*$", path)
        if is_table and isinstance(limit, int) and module.num_embeddings >= limit:
            # RoBERTa counts its positions from after the padding token.
            skipped = 0 if module.padding_idx is None else module.padding_idx + 1
            return min(limit, int(module.num_embeddings - skipped))
    return None
