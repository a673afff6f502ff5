"""Replaces each `dataset` of a run, in its data, its mix or its validation, by a `prepared`."""

import contextlib
import json
import sys
from pathlib import Path

from lockstep._dataset.report import describe_prepared
from lockstep._dataset.settings import Settings
from lockstep._errors import PreparationError
from lockstep._prepare.cache import Entry
from lockstep._prepare.data import find_prepared
from lockstep._prepare.result import Message, PreparedJob, in_root, within
from lockstep._transformers.request import CAUSAL_LM

_TEMPLATE_FIELDS = ("chat_template", "chat_template_kwargs")
# These have had their effect once the data is prepared.
_DATASET_FIELDS = ("columns", "allow_unused", *_TEMPLATE_FIELDS)
_INHERITED = (*_DATASET_FIELDS, "packing", "sequence_length", "tokenizer_folder")


def data_of(run: Message) -> dict[str, Message]:
    """Maps the paths of the run's two `Data` fields to their values."""
    return {
        "data": run.get("data", {}),
        "validation.data": run.get("validation", {}).get("data", {}),
    }


def _datasets(place: str, data: Message) -> dict[str, Message]:
    mix = {f"{place}.mix[{index}]": source for index, source in enumerate(data.get("mix", []))}
    return {path: source for path, source in ({place: data} | mix).items() if "dataset" in source}


def has_dataset(run: Message) -> bool:
    return any(_datasets(place, data) for place, data in data_of(run).items())


def is_packed(run: Message) -> bool:
    """Whether the run packs any data, or any run of its sweep may."""
    swept = run.get("sweep", {})
    return any(
        data.get("packing") or True in swept.get(f"{place}.packing", [])
        for place, data in data_of(run).items()
    )


def _refuse_swept_settings(run: Message) -> None:
    for path in run.get("sweep", {}):
        place, _, key = path.removeprefix("validation.").partition(".")
        if place == "data" and key.split(".")[0] in (
            *_DATASET_FIELDS,
            "tokenizer",
            "tokenizer_folder",
        ):
            raise PreparationError(
                f"sweep: {path} changes how a data set is tokenised, and a job is prepared only "
                "once; give each value a job of its own"
            )


class Sources:
    """Prepares the data sets of a job's runs, whose relative paths start at `folder`."""

    def __init__(self, result: PreparedJob, folder: Path) -> None:
        self._result = result
        self._folder = folder
        self._reported: set[tuple[str, str]] = set()

    def prepare(self, run: Message) -> None:
        """Changes the run in place. Its hf:// names must have been downloaded."""
        if has_dataset(run):
            _refuse_swept_settings(run)
        training = run.get("data", {})
        inherited = {key: training[key] for key in _INHERITED if key in training}
        of_parent = training.get("prepared_with", {})
        # Maps each setting of a chat template to whether any data set has used it.
        is_used: dict[str, bool] = {}
        for place, data in data_of(run).items():
            if not (datasets := _datasets(place, data)):
                continue
            given = inherited | data
            fields = of_parent | data.pop("prepared_with", {}) | given
            entries = [
                self._prepare_source(run, path, source, fields) for path, source in datasets.items()
            ]
            if kept := {key: fields[key] for key in _TEMPLATE_FIELDS if key in fields}:
                data["prepared_with"] = kept
            for key in given.keys() & set(_TEMPLATE_FIELDS):
                path = f"{place if key in data else 'data'}.{key}"
                is_used[path] = is_used.get(path) or any(
                    one.facts["used_template"] for one in entries
                )
            for key in _DATASET_FIELDS:
                data.pop(key, None)
        if idle := sorted(path for path, used in is_used.items() if not used):
            raise PreparationError(
                f"{idle[0]} has no effect, as only lists of messages get a template and the data "
                "has none; remove it, or write the rows as messages"
            )

    def _tokenizer_folder(self, run: Message, place: str, fields: Message) -> Path:
        name = fields.get("tokenizer_folder") or run.get("model", {}).get("hugging_face")
        if not name or in_root(name):
            raise PreparationError(
                f"{place}.dataset needs a tokenizer on this host; give data.tokenizer a local "
                "folder or an hf:// name, or run `lockstep prepare` with a copy of the model and "
                "give data.prepared"
            )
        return self._result.locate(name, self._folder)

    def _compare_end_token(self, model: Message, facts: Message) -> None:
        """Warns if `generate` would not stop at the token with which the answers end."""
        name = model.get("hugging_face")
        if not name or in_root(name) or not facts.get("end_token"):
            return
        stops = None
        # Each of these overrides the one before.
        for file in ("config.json", "generation_config.json"):
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
                path = self._result.locate(name, self._folder) / file
                stops = json.loads(path.read_bytes())["eos_token_id"]
        if "lora" not in model:
            stops = model.get("config", {}).get("eos_token_id", stops)
        token, text = facts["end_token"]
        if token not in (stops if isinstance(stops, list) else [stops]):
            self._result.warn(
                f"the answers end in {text}, but the model's eos_token_id is {stops}, so it will "
                f"not stop there; generate with eos_token_id={token}"
                + ("" if "lora" in model else f", or give model.config.eos_token_id: {token}")
            )

    def _prepare_source(self, run: Message, place: str, source: Message, fields: Message) -> Entry:
        """`fields` are those of the `Data` that is or has the source, with what that inherits."""
        model = run.get("model", {})
        is_language_model = model.get("task") == CAUSAL_LM or "llama" in model or "gpt2" in model
        settings = Settings(
            columns=source.pop("columns", fields.get("columns", {})),
            reads_labels=not is_language_model,
            wants_pairs="dpo" in run.get("loss", {}),
            chat_template=fields.get("chat_template"),
            chat_template_kwargs=fields.get("chat_template_kwargs", {}),
            allow_unused=fields.get("allow_unused", []),
        )
        tokenizer = self._tokenizer_folder(run, place, fields)
        pattern, packs = source.pop("dataset"), fields.get("packing", False)
        with within(f"{place}.dataset"):
            entry, is_new = find_prepared(pattern, self._folder, tokenizer, settings)
            if entry.facts["classes"] and (packs or "mix" in fields):
                raise PreparationError(
                    f"it has labels, and {'packing' if packs else 'mix'} is not for a classifier; "
                    "remove that, or give `model.task: causal_lm` to train on the text"
                )
        source["prepared"] = f"{pattern} (prepared {entry.key[:8]})"
        self._result.locations[source["prepared"]] = entry.folder
        for warning in entry.facts["warnings"]:
            self._result.warn(f"{place}.dataset: {warning}")
        self._compare_end_token(model, entry.facts)
        report = describe_prepared(
            entry.folder, entry.facts, fields.get("sequence_length", 0), packs
        )
        # The runs of a comparison or a sweep mostly share their data.
        if (place, report) not in self._reported:
            self._reported.add((place, report))
            verb = "tokenised" if is_new else "the cache has"
            print(f"{place}.dataset: {verb} {report}", file=sys.stderr)
        return entry
