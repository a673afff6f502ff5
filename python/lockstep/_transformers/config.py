"""Makes the config of a job's model from its folder's config.json and the job's `model.config`."""

import copy
import dataclasses
import difflib
from typing import Any

import transformers

from lockstep._errors import PreparationError, listed, summary
from lockstep._transformers.request import GraphRequest

# With these, Transformers would read other files, or read the weights in another way.
_REFUSED = {
    "configuration_files": "put the right config in config.json",
    "quantization_config": "dequantise the model with Transformers, and save that",
    "transformers_weights": "name the weights model.safetensors",
}
# The job says how a model is run.
_DROPPED = ("auto_map", "dtype", "torch_dtype", "attn_implementation", "experts_implementation")


def _typed(value: Any, current: Any, annotation: object = "") -> Any:
    """A job's config has one kind of number, and Transformers' checks tell ints from floats."""
    if isinstance(value, dict):
        known = current if isinstance(current, dict) else {}
        return {key: _typed(item, known.get(key)) for key, item in value.items()}
    if isinstance(value, list):
        first = current[0] if isinstance(current, list | tuple) and current else None
        return [_typed(item, first, annotation) for item in value]
    if isinstance(value, bool) or not isinstance(value, int | float) or value % 1:
        return value
    return float(value) if isinstance(current, float) or "float" in str(annotation) else int(value)


def _override_rope(settings: dict[str, Any], old: Any, changes: dict[str, Any]) -> None:
    """Moves the settings of Transformers 4 into `rope_parameters`. A new kind keeps its base."""
    given = {key: changes.pop(key) for key in ("rope_scaling", "rope_parameters") if key in changes}
    theta = {"rope_theta": float(changes.pop("rope_theta"))} if "rope_theta" in changes else {}
    if not given and not theta:
        return
    rope = dict(old or {})
    # Some models have a mapping for each kind of layer.
    if len(given) > 1 or ("rope_type" not in rope and (theta or "rope_scaling" in given)):
        raise PreparationError(
            f"model.config: give the rotary embedding as rope_parameters, which now is {rope}"
        )
    for new in given.values():
        if "rope_type" in rope:
            rope = {
                key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope
            }
        rope |= _typed(new or {"rope_type": "default"}, rope)
    for key in ("rope_scaling", "rope_theta"):
        settings.pop(key, None)
    settings["rope_parameters"] = rope | theta


def _advice_for_unknown(key: str, config: Any, known: set[str]) -> str:
    if key.endswith("dtype"):
        return "give the job a `precision`, and the export a --dtype"
    values = config.to_dict()
    if inner := [name for name in config.sub_configs if key in (values.get(name) or {})]:
        return f"give it under {inner[0]}"
    near = difflib.get_close_matches(key, known, 1)
    return f"did you mean {near[0]}?" if near else "remove it"


def _keep_first_layers(settings: dict[str, Any], old: int, new: int) -> None:
    """Shortens the settings that have an entry for each layer."""
    for key, value in settings.items():
        if key == "per_layer_config" and value:
            settings[key] = {layer: one for layer, one in value.items() if int(layer) < new}
        elif isinstance(value, list) and len(value) == old and "layer" in key:
            settings[key] = value[:new]


def _override(settings: dict[str, Any], config: Any, changes: dict[str, Any], prefix: str) -> None:
    """Puts `changes` into the `settings` from which `config` was made."""
    changes, values, spellings = dict(changes), config.to_dict(), config.attribute_map
    types = {field.name: field.type for field in dataclasses.fields(config)}
    known = {*types, *spellings, "num_labels", "per_layer_config"} - {"architectures", *_DROPPED}
    if "rope_parameters" in types:
        _override_rope(settings, values["rope_parameters"], changes)
    for key, value in changes.items():
        if key not in known:
            raise PreparationError(
                f"model.config.{prefix}{key} is not a setting of {type(config).__name__}; "
                + _advice_for_unknown(key, config, known)
            )
        name = spellings.get(key, key)
        old = values.get(name)
        if name in config.sub_configs and old and isinstance(value, dict):
            settings[name] = settings.get(name) or old
            _override(settings[name], getattr(config, name), value, f"{prefix}{key}.")
            continue
        if name == spellings.get("num_hidden_layers", "num_hidden_layers"):
            _keep_first_layers(settings, old, int(value))
        stale = {one for one, meant in spellings.items() if meant == name}
        if key in ("num_labels", "id2label"):
            stale = {"num_labels", "id2label", "label2id"} - changes.keys()
        for one in stale:
            settings.pop(one, None)
        settings[name] = _typed(value, old, types.get(name, ""))


def _clean(settings: dict[str, Any]) -> None:
    for key, advice in _REFUSED.items():
        if settings.get(key):
            raise PreparationError(f"its config has {key}, which is not supported; {advice}")
    for key, value in list(settings.items()):
        if key.removeprefix("_") in _DROPPED:
            del settings[key]
        elif key.endswith("_config") and isinstance(value, dict):
            _clean(value)


def make_config(request: GraphRequest) -> Any:
    model_type = request.config["model_type"]
    if model_type not in transformers.CONFIG_MAPPING:
        near = difflib.get_close_matches(model_type, transformers.CONFIG_MAPPING.keys(), 3, 0.8)
        raise PreparationError(
            f"Transformers {transformers.__version__} has no model_type {model_type}"
            f"{f' (but {listed(near)})' if near else ''}, and code in a model's folder is never "
            "run; upgrade Transformers, or export the model with lockstep.export"
        )
    kind = transformers.CONFIG_MAPPING[model_type]
    # Transformers writes an infinity as {"__float__": "Infinity"}.
    settings = kind._decode_special_floats(copy.deepcopy(request.config))
    _clean(settings)
    try:
        config = kind.from_dict(copy.deepcopy(settings))
        if request.overrides:
            _override(settings, config, request.overrides, "")
            _clean(settings)
            config = kind.from_dict(settings)
    except PreparationError:
        raise
    except Exception as error:  # Each config checks its values in a way of its own.
        raise PreparationError(f"Transformers refuses its config: {summary(error)}") from error
    return config


def use_labels(config: Any, request: GraphRequest) -> bool:
    """Gives a classifier's config the labels of the data. Returns whether they are new."""
    if config.problem_type not in (None, "single_label_classification"):
        raise PreparationError(
            f"its problem_type is {config.problem_type}, and a job trains one class for each "
            "sample; set problem_type to single_label_classification in model.config"
        )
    config.problem_type = "single_label_classification"
    names = request.label_names
    is_same = (
        set(names) == set(config.id2label.values())
        if names
        else request.classes in (0, config.num_labels)
    )
    is_stated = "id2label" in request.overrides or ("num_labels" in request.overrides and not names)
    if (
        "num_labels" in request.overrides
        and names
        and not is_stated
        and len(names) != config.num_labels
    ):
        raise PreparationError(
            f"model.config.num_labels is {config.num_labels}, but the data has {len(names)} classes"
        )
    are_new = not is_same and not is_stated
    if are_new:
        config.id2label = dict(enumerate(names or [f"LABEL_{n}" for n in range(request.classes)]))
    config.label2id = {name: number for number, name in config.id2label.items()}
    if config.num_labels < 2:
        raise PreparationError("a classifier needs at least two classes, and the data has one")
    return are_new
