"""Carries `model.config` into the files that repeat it, as client/export/companions.cc does."""

import copy
import json
from typing import Any

_GENERATION = "generation_config.json"
_TOKENIZER = "tokenizer.json"
_SETTINGS = "tokenizer_config.json"
_SPECIAL = "special_tokens_map.json"


def parse_json(text: str | bytes) -> Any:
    """As for the command line, an integer past 64 bits becomes a float."""
    return json.loads(text, parse_int=lambda one: int(one) if len(one) < 21 else float(one))


def json_text(value: Any) -> bytes:
    return (json.dumps(value, indent=2, sort_keys=True, ensure_ascii=False) + "\n").encode()


class _JsonFiles(dict[str, Any]):
    """Parses files as they are asked for. One that is absent or damaged is an empty object."""

    def __init__(self, files: dict[str, bytes]) -> None:
        self.files = files
        self.before: dict[str, Any] = {}
        self.damaged: list[str] = []

    def __missing__(self, name: str) -> Any:
        try:
            self[name] = {**parse_json(self.files.get(name, b"{}"))}
            self.before[name] = copy.deepcopy(self[name])
        except (ValueError, TypeError):
            self[name] = {}
            self.damaged.append(name)
        return self[name]


def _key_with_value(mapping: Any, value: int) -> str | None:
    items = mapping.items() if isinstance(mapping, dict) else ()
    return next((key for key, one in items if one == value), None)


def _added_token(number: int, parsed: _JsonFiles) -> Any:
    for token in parsed[_TOKENIZER].get("added_tokens") or ():
        if token.get("id") == number:
            return token["content"]
    if token := (parsed[_SETTINGS].get("added_tokens_decoder") or {}).get(str(number)):
        return token["content"]
    return _key_with_value(parsed["added_tokens.json"], number)


def _ordinary_token(number: int, parsed: _JsonFiles) -> Any:
    if _TOKENIZER not in parsed.files:
        return _key_with_value(parsed["vocab.json"], number)
    vocabulary = (parsed[_TOKENIZER].get("model") or {}).get("vocab")
    # A Unigram model lists its tokens in the order of their ids, each with its score.
    if isinstance(vocabulary, list) and 0 <= number < len(vocabulary):
        return vocabulary[number][0]
    return _key_with_value(vocabulary, number)


def _repeat_token(role: str, config: Any, parsed: _JsonFiles, warnings: list[str]) -> None:
    key = f"{role}_id"
    ids = config.get(key)
    if _GENERATION in parsed.files:
        parsed[_GENERATION][key] = ids
    if parsed.files.keys().isdisjoint([_TOKENIZER, _SETTINGS, "vocab.json"]):
        return
    if ids in (None, []):
        parsed[_SETTINGS][role] = None
        parsed[_SPECIAL].pop(role, None)
        return
    # Of several end tokens, the first ends the documents in training.
    number = int(ids[0] if isinstance(ids, list) else ids)
    number += config.get("vocab_size", 0) if number < 0 else 0
    if (token := _added_token(number, parsed)) is None:
        token = _ordinary_token(number, parsed)
        warnings.append(
            f"{key} is {number}, which the tokenizer's JSON files lack, so the export's tokenizer "
            f"keeps its {role}"
            if token is None
            else f"{key} is {number}, an ordinary token, which Transformers will treat as special "
            "in the export"
        )
    if token is None:
        return
    parsed[_SETTINGS][role] = token
    if _SPECIAL in parsed.files:
        parsed[_SPECIAL][role] = token
    if role == "pad_token" and isinstance(parsed[_TOKENIZER].get("padding"), dict):
        parsed[_TOKENIZER]["padding"].update(pad_id=number, pad_token=token)


def _repeat_positions(config: Any, parsed: _JsonFiles) -> None:
    """A limit on lengths follows the model's if it was equal to it, and never exceeds it."""
    before, after = (
        one.get("max_position_embeddings") or one.get("n_positions")
        for one in (parsed["config.json"], config)
    )
    if before == after:
        return
    limits = [(parsed[_SETTINGS], key) for key in ("model_max_length", "max_len", "max_length")]
    limits.append((parsed[_GENERATION], "max_length"))
    limits.append((parsed[_TOKENIZER].get("truncation") or {}, "max_length"))
    for holder, key in limits:
        limit = holder.get(key)
        if isinstance(limit, int | float) and (limit == before or limit > (after or 0)):
            holder[key] = after


def repeat_overrides(config: Any, keys: set[str], files: dict[str, bytes]) -> list[str]:
    """Changes `files` to agree with those `keys` of the trained `config`, and returns warnings."""
    parsed, warnings = _JsonFiles(files), list[str]()
    # The job's inputs cannot be mended now, so a damaged one must not hold back the weights.
    failure = "model.config has not reached every file of the export: "
    try:
        for key in keys:
            if key in parsed[_GENERATION]:
                parsed[_GENERATION][key] = config.get(key)
        for role in ("bos_token", "eos_token", "pad_token"):
            if f"{role}_id" in keys:
                _repeat_token(role, config, parsed, warnings)
        if keys & {"max_position_embeddings", "n_positions"}:
            _repeat_positions(config, parsed)
    except (AttributeError, LookupError, TypeError) as error:
        return [*warnings, f"{failure}the tokenizer's files are damaged: {error!r}"]
    for name, before in parsed.before.items():
        if parsed[name] != before:
            files[name] = json_text(parsed[name])
    return warnings + [f"{failure}{name}: not a valid JSON object" for name in parsed.damaged]
