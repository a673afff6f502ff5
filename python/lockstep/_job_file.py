"""Reads a job as the command line does, whose rules are in client/job/yaml_proto.cc.

The field decides what a value means, and YAML's guess does not: `keep: true` is the text "true"
among labels, and `seed: 010` is ten.
"""

import datetime
import difflib
import fnmatch
import functools
import math
import numbers
import os
import re
from collections.abc import Callable, Iterable, Mapping
from importlib import resources
from pathlib import Path
from typing import Any

import yaml  # type: ignore[import-untyped]
from google.protobuf import json_format
from google.protobuf.descriptor import Descriptor, EnumDescriptor, FieldDescriptor
from google.protobuf.message import Message

_TOKENIZER = "lockstep.v1.Data.tokenizer"
_DECIMAL = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)"
_EXPONENT = r"[eE][-+]?[0-9]+"
_UNIT_SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_TIME_PART = f"({_DECIMAL})({'|'.join(_UNIT_SECONDS)})"
_FLAGS = {
    spell(word): flag
    for flag, words in ((True, "y yes true on"), (False, "n no false off"))
    for word in words.split()
    for spell in (str.lower, str.upper, str.title)
}
_INTEGER_RANGES = {
    FieldDescriptor.CPPTYPE_INT32: range(-(2**31), 2**31),
    FieldDescriptor.CPPTYPE_INT64: range(-(2**63), 2**63),
    FieldDescriptor.CPPTYPE_UINT32: range(2**32),
    FieldDescriptor.CPPTYPE_UINT64: range(2**64),
}


class JobError(ValueError, json_format.ParseError):
    """A job's keys or values are wrong. Each of `errors` starts with the path of its field."""

    def __init__(self, *errors: str) -> None:
        super().__init__(*errors)
        self.errors = errors

    def __str__(self) -> str:
        if len(self.errors) == 1:
            return self.errors[0]
        return "\n  ".join([f"{len(self.errors)} errors:", *self.errors])


class _Unquoted(str):
    """A value that a file has without quotes, which may also stand for a number or a flag."""


class _Quoted(str):
    """A value that a file has in quotes, which a model's config takes as a string."""


# Only the parser that is built on libyaml accepts JSON that is indented with tabs.
class _Loader(yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader):  # type: ignore[misc]
    """Loads a document with its values as text, and refuses a repeated key."""

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        if not isinstance(node, yaml.ScalarNode):
            return super().construct_object(node, deep=True)
        if node.style:
            return _Quoted(node.value)
        return None if node.tag == "tag:yaml.org,2002:null" else _Unquoted(node.value)

    def flatten_mapping(self, node: Any) -> None:
        # PyYAML merges a mapping again at each use, and it then holds the keys that it overrides.
        if not hasattr(node, "is_checked"):
            node.is_checked = True
            keys = [key.value for key, _ in node.value]
            for index, (key, _) in enumerate(node.value):
                if key.value in keys[:index]:
                    line = key.start_mark.line + 1
                    raise JobError(f"line {line}: {key.value} is given twice; keep one")
        super().flatten_mapping(node)


def _each(function: Callable[..., Any], calls: Iterable[tuple[Any, ...]]) -> list[Any]:
    """Calls the function with each tuple of arguments, and raises all their errors as one."""
    results, errors = [], list[str]()
    for arguments in calls:
        try:
            results.append(function(*arguments))
        except JobError as error:
            errors += error.errors
    if errors:
        raise JobError(*errors)
    return results


def _text(value: Any, path: str) -> str:
    """Returns a single value as a job file would spell it."""
    if value is None:
        raise JobError(f"{path} has no value; give one or remove the key")
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str):
        return str(value)
    if not isinstance(value, numbers.Real | datetime.date | os.PathLike):
        raise JobError(f"{path} must be a single value, not a {type(value).__name__}")
    return str(os.fspath(value) if isinstance(value, os.PathLike) else value)


def _digits(text: str) -> str:
    """Drops the underscores with which YAML 1.1 groups digits."""
    return (text if text.startswith("_") else text.replace("_", "")).strip()


def _number(text: str) -> float | None:
    if not re.fullmatch(f"[-+]?{_DECIMAL}(?:{_EXPONENT})?", _digits(text)):
        return None
    number = float(_digits(text))
    return number if math.isfinite(number) else None


def _integer(text: str, allowed: range, path: str) -> int:
    whole, number = None, _number(text)
    if re.fullmatch("[-+]?[0-9]+", _digits(text)):
        whole = int(_digits(text))
    elif number is not None and number.is_integer() and abs(number) < 2**53:
        whole = int(number)
    if whole is None or whole not in allowed:
        raise JobError(
            f'{path} is "{text}"; it must be a whole number, '
            f"at least {allowed[0]} and at most {allowed[-1]}"
        )
    return whole


def _enum(value: Any, kind: EnumDescriptor, path: str) -> int:
    # Python code may also pass a constant of the generated stubs.
    if type(value) is int and value in kind.values_by_number:
        return value
    text = _text(value, path)
    choices: dict[str, int] = {one.name.lower(): one.number for one in kind.values if one.number}
    if text.lower() not in choices:
        raise JobError(f'{path} is "{text}"; this release has {", ".join(choices)}')
    return choices[text.lower()]


def _duration(value: Any, path: str) -> str:
    text = _text(value, path)
    seconds = _number(text)
    time = text.replace(" ", "")
    if seconds is None and re.fullmatch(f"[-+]?(?:{_TIME_PART})+", time):
        parts = re.findall(_TIME_PART, time)
        seconds = sum(float(count) * _UNIT_SECONDS[unit] for count, unit in parts)
        seconds = -seconds if time.startswith("-") else seconds
    if seconds is None or abs(seconds) > 1_000_000 * _UNIT_SECONDS["h"]:
        raise JobError(f'{path} is "{text}"; give seconds, or a time such as 90s, 10m or 1h30m')
    return f"{seconds:.9f}s"


def _setting(value: Any, path: str) -> Any:
    """Converts a value of a model's config, which has no field to give it a type."""
    if isinstance(value, Mapping):
        return {key: _setting(item, where) for key, item, where in _entries(value, path)}
    if isinstance(value, list | tuple):
        return [_setting(item, f"{path}[{index}]") for index, item in enumerate(value)]
    if value is None or isinstance(value, bool):
        return value
    text = _text(value, path)
    # PyYAML leaves `1e-5` as a string, so a job that it has loaded holds such numbers as strings.
    has_exponent = re.fullmatch(f"[-+]?{_DECIMAL}{_EXPONENT}", text)
    if isinstance(value, _Unquoted | numbers.Real) or (has_exponent and type(value) is str):
        number = _number(text)
        return _FLAGS.get(text, text) if number is None else number
    return text


def _entries(value: Any, path: str) -> list[tuple[str, Any, str]]:
    """Returns each key of a mapping, with its value and path. No value is an empty mapping."""
    if not isinstance(value, Mapping | None):
        raise JobError(f"{path or 'the job'} must be a mapping, such as {{key: value}}")
    named = [
        (_text(key, f"a key of {path or 'the job'}"), item) for key, item in (value or {}).items()
    ]
    return [(key, item, f"{path}.{key}" if path else key) for key, item in named]


def _single(value: Any, field: FieldDescriptor, path: str) -> Any:
    """Converts one value of the field, or one item if the field is a list."""
    if field.message_type:
        return _message(value, field.message_type, path)
    if field.enum_type:
        return _enum(value, field.enum_type, path)
    text = _text(value, path)
    if field.cpp_type in _INTEGER_RANGES:
        return _integer(text, _INTEGER_RANGES[field.cpp_type], path)
    if field.cpp_type == FieldDescriptor.CPPTYPE_STRING:
        return text
    if field.cpp_type == FieldDescriptor.CPPTYPE_BOOL:
        if text not in _FLAGS:
            raise JobError(f'{path} is "{text}"; it must be true or false')
        return _FLAGS[text]
    if (number := _number(text)) is None:
        raise JobError(f'{path} is "{text}"; it must be a number such as 0.1 or 1e-4')
    return number


def _field(value: Any, field: FieldDescriptor, path: str) -> Any:
    if field.message_type and field.message_type.GetOptions().map_entry:
        inner = field.message_type.fields_by_name["value"]
        return {key: _single(item, inner, where) for key, item, where in _entries(value, path)}
    if not field.is_repeated:
        return _single(value, field, path)
    if not isinstance(value, list | tuple):
        raise JobError(f"{path} must be a list, such as [a, b]")
    return _each(_single, [(item, field, f"{path}[{index}]") for index, item in enumerate(value)])


@functools.cache
def _foreign_keys() -> Any:
    return yaml.safe_load(resources.files("lockstep").joinpath("_foreign_keys.yaml").read_bytes())


def _advice_for_foreign_key(key: str) -> str | None:
    for entry in _foreign_keys():
        if any(fnmatch.fnmatchcase(key, name) for name in entry["names"]):
            return str(entry["advice"])
    return None


def _find_field(key: str, kind: Descriptor, path: str) -> FieldDescriptor:
    # `MessageToDict` spells the keys of a `JobSpec` in camel case.
    if field := kind.fields_by_name.get(key) or kind.fields_by_camelcase_name.get(key):
        return field
    if ":" in key:
        raise JobError(f"{path} needs a space after the colon")
    if advice := _advice_for_foreign_key(key):
        raise JobError(f"{path} is an unknown key; {advice}")
    names = list(kind.fields_by_name)
    near = difflib.get_close_matches(key, names, 1, 0.75)
    advice = f"the keys here are {', '.join(names)}" if names else "nothing can be set here"
    raise JobError(f"{path} is an unknown key; {f'did you mean {near[0]}?' if near else advice}")


def _field_for(field: FieldDescriptor, value: Any) -> FieldDescriptor:
    """A job gives a tokenizer's folder as `tokenizer`, though another field holds it."""
    is_folder = isinstance(value, str | os.PathLike) and str(value).lower() not in ("", "bytes")
    if field.full_name == _TOKENIZER and is_folder:
        return field.containing_type.fields_by_name["tokenizer_folder"]
    return field


def _message(value: Any, kind: Descriptor, path: str) -> Any:
    """Converts a value to the JSON form of a message."""
    if kind.full_name == "google.protobuf.Duration":
        return _duration(value, path)
    if kind.full_name == "google.protobuf.Struct":
        return {key: _setting(item, where) for key, item, where in _entries(value, path)}
    if kind.full_name == "google.protobuf.ListValue":
        # Only a sweep has such lists, and the coordinator checks their values against the fields.
        if not isinstance(value, list | tuple):
            raise JobError(
                f"{path} must be a list of values under a dotted path, as in "
                "{optimizer.adamw.lr: [1e-4, 3e-4]}"
            )
        return _setting(value, path)
    # Where one of several kinds is chosen, `relu` is short for `{relu: {}}`.
    if isinstance(value, str) and "kind" in kind.oneofs_by_name:
        value = {value: None}
    result: dict[str, Any] = {}

    def read(key: str, item: Any, where: str) -> None:
        field = _field_for(_find_field(key, kind, where), item)
        for rival in field.containing_oneof.fields if field.containing_oneof else [field]:
            if rival.name in result:
                raise JobError(f"{where} cannot be given with {rival.name}; keep one")
        result[field.name] = _field(item, field, where)

    _each(read, _entries(value, path))
    return result


def read_content(content: Any, job: Message) -> None:
    """Reads into `job` what a job file holds, given as Python's values."""
    json_format.ParseDict(_message(content, job.DESCRIPTOR, ""), job)


def _set(message: Any, steps: list[str], value: Any, path: str) -> None:
    key, *rest = steps
    if message.DESCRIPTOR.full_name == "google.protobuf.Struct":
        if rest:
            _set(message.fields[key].struct_value, rest, value, path)
        else:
            json_format.ParseDict(_setting(value, path), message.fields[key])
        return
    field = _find_field(key, message.DESCRIPTOR, path)
    if not rest:
        message.ClearField(field.name)
        if field.full_name == _TOKENIZER:
            message.ClearField("tokenizer_folder")
        if value is not None:
            field = _field_for(field, value)
            json_format.ParseDict({field.name: _field(value, field, path)}, message)
        return
    if not field.message_type:
        raise JobError(f"{path}: {key} has no parts; set it whole")
    inner = getattr(message, field.name)
    if field.message_type.GetOptions().map_entry:
        entry = type(message)()
        _set(entry, [key], {".".join(rest): value}, key)
        message.MergeFrom(entry)
        return
    if field.is_repeated:
        index, *rest = rest
        if not index.isdecimal() or int(index) >= len(inner):
            raise JobError(
                f"{path}: {key} has {len(inner)} entries; follow it with an index from 0"
            )
        inner = inner[int(index)]
    if rest:
        _set(inner, rest, value, path)
    else:
        inner.Clear()
        json_format.ParseDict(_message(value, inner.DESCRIPTOR, path), inner)


def set_field(job: Message, path: str, value: Any) -> None:
    """Does what `--set PATH=VALUE` does. None clears the field."""
    _set(job, path.split("."), value, path)


def read_file(path: Path, job: Message) -> None:
    """Reads a job file into `job`."""
    try:
        loaded = yaml.load_all(path.read_text("utf-8-sig"), _Loader)
        documents = [document for document in loaded if document is not None]
        if len(documents) != 1:
            raise JobError(f"it has {len(documents)} YAML documents; give it one")
        read_content(documents[0], job)
    except UnicodeDecodeError as error:
        raise JobError(f"{path}: this is not UTF-8 text; save the file as UTF-8") from error
    except yaml.YAMLError as error:
        raise JobError(f"{path}: not valid YAML: {error}") from error
    except JobError as error:
        raise JobError(*(f"{path}: {one}" for one in error.errors)) from None
