"""Lists the files of a folder that a job uploads, as common/formats/model_folder.cc does."""

import contextlib
import fnmatch
import json
from collections.abc import Iterable
from pathlib import Path

ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
INDEX = "model.safetensors.index.json"
_ADAPTER = ADAPTER_FILES[0]
_MANIFEST = "checkpoint.json"
# These go with the weights into an export.
_COMPANIONS = """
    *.jinja *.model *.spm *.tiktoken *processor_config.json *tokenizer_config.json added_tokens.json
    bpe.codes chat_template.json generation_config.json merges.txt normalizer.json
    special_tokens_map.json tekken*.json tokenization_*.py tokenizer.*.json tokenizer.json
    tokenizer.model.* vocab.json vocab.txt LICEN[CS]E* NOTICE* Notice* USE_POLICY*
"""


def download_globs() -> list[str]:
    """Returns globs of the files that a job reads of a model, but for its weights."""
    return ["config.json", _ADAPTER, "additional_chat_templates/*.jinja", *_COMPANIONS.split()]


def is_companion(name: str) -> bool:
    """Whether an export passes on the file that has this path within a model's folder."""
    inner = name.removeprefix("additional_chat_templates/")
    globs = _COMPANIONS.split() if inner == name else ["*.jinja"]
    is_plain = "/" not in inner and not inner.startswith(".") and not inner.endswith(".stale")
    return is_plain and any(fnmatch.fnmatchcase(inner, glob) for glob in globs)


def is_loaded(name: str) -> bool:
    """Whether the file is a companion that Transformers loads, as a licence is not."""
    return is_companion(name) and not name.startswith(("LICEN", "NOTICE", "Notice", "USE_POLICY"))


def _matching(folder: Path, globs: Iterable[str]) -> set[str]:
    names = [file.name for file in folder.iterdir() if not file.is_dir()]
    visible = [name for name in names if not name.startswith(".") and not name.endswith(".stale")]
    return {name for glob in globs for name in fnmatch.filter(visible, glob)}


def whole_weights(folder: Path) -> set[str]:
    """Lists the safetensors files of a model, with their index and an adapter's config."""
    indexed = set()
    # If the index is damaged, the engine says so.
    with contextlib.suppress(OSError, ValueError, LookupError, AttributeError, TypeError):
        indexed = set(json.loads((folder / INDEX).read_bytes())["weight_map"].values())
    shards = _matching(folder, ["*.safetensors"]) & indexed
    return shards | _matching(folder, ["model.safetensors", INDEX, _ADAPTER])


def refuse_lone_adapter(folder: Path, error: type[Exception] = ValueError) -> None:
    """Raises `error` for a folder that has a PEFT adapter in place of a model."""
    if (folder / _ADAPTER).exists() and not (folder / "config.json").exists():
        raise error(
            f"{folder} holds a PEFT adapter and no model; give it as model.lora.from beside "
            "its base model, or export it with --merge"
        )


def model_files(folder: Path, with_weights: bool) -> set[str]:
    """Lists what `model.hugging_face` reads, or passes on to an export."""
    if not folder.is_dir():
        raise ValueError(
            f"{folder} is no folder; give a local one, or hf://ORG/NAME for a model on the hub"
        )
    refuse_lone_adapter(folder)
    if not (folder / "config.json").exists():
        raise ValueError(f"{folder} has no config.json")
    names = {"config.json", *_matching(folder, _COMPANIONS.split())}
    return names | whole_weights(folder) if with_weights else names


def tokenizer_files(folder: Path) -> set[str]:
    """Lists what is read of a folder that holds a tokenizer."""
    if not folder.is_dir():
        raise ValueError(f"{folder} is no folder; give a tokenizer's folder, or hf://ORG/NAME")
    if names := _matching(folder, _COMPANIONS.split()):
        return names
    raise ValueError(
        f"{folder} has no tokenizer; save the model's tokenizer there, or give another folder as "
        "data.tokenizer"
    )


def chat_templates(folder: Path) -> list[str]:
    """Lists the paths of a model's further templates. Each is an input of its own."""
    inner = folder / "additional_chat_templates"
    names = _matching(inner, ["*.jinja"]) if inner.is_dir() else set()
    return [f"{inner.name}/{name}" for name in sorted(names)]


def weight_files(folder: Path) -> set[str]:
    """Lists what `model.weights.from` reads of a folder."""
    if (folder / _MANIFEST).exists() and (folder / "shard-00000.safetensors").exists():
        return _matching(folder, [_MANIFEST, "shard-*.safetensors"])
    if names := whole_weights(folder):
        return names
    raise ValueError(f"{folder} has no model.safetensors")


def members(kind: str, location: Path, with_weights: bool) -> set[str]:
    """Lists the files to upload of an input, as common/spec/job_inputs.cc does.

    `kind` is the name of a `FieldRole.Input`. An input that is one file has the member "".
    """
    if kind == "MODEL_FOLDER":
        return model_files(location, with_weights)
    if kind == "TOKENIZER_FOLDER":
        return tokenizer_files(location)
    if kind == "ADAPTER_FOLDER":
        return set(ADAPTER_FILES)
    if kind == "TRACE_FOLDER":
        return _matching(location, ["step-*.safetensors"])
    if kind == "PREPARED_FOLDER":
        if not (location / "prepared.json").exists():
            raise ValueError(
                f"{location} has no prepared.json; give a folder that `lockstep prepare` wrote"
            )
        usual = {"prepared.json", "tokens.npy", "ends.npy", "labels.npy"}
        return usual | _matching(location, ["targets.npy"])
    return weight_files(location) if kind == "WEIGHTS" and location.is_dir() else {""}
