"""Decides from its columns which kind of data a data set holds."""

import enum
from collections.abc import Iterable, Mapping
from typing import Any

from lockstep._dataset.files import DataFile
from lockstep._dataset.rows import Row, RowReader
from lockstep._dataset.settings import Settings
from lockstep._errors import PreparationError, listed


class Kind(enum.Enum):
    TEXT = "text"
    ANSWERS = "answers"
    PAIRS = "pairs"


# The keys that `columns` may have for each kind. common/spec/data_spec.cc lists them too.
ROLES = {
    Kind.TEXT: ("text", "label"),
    Kind.ANSWERS: ("messages", "conversations", "prompt", "completion", "system", "tools"),
    Kind.PAIRS: ("prompt", "chosen", "rejected", "system", "tools"),
}
# A row with one of these has an answer to train on.
ANSWER_ROLES = ("messages", "conversations", "completion")
ALL_ROLES = {role for roles in ROLES.values() for role in roles}


def in_any_case(values: Mapping[str, Any], name: str) -> str:
    """Returns the key that spells `name`, preferably as it is given."""
    if name in values:
        return name
    return next((key for key in values if key.lower() == name.lower()), name)


def missing_column(row: Row, role: str, column: str) -> PreparationError:
    return PreparationError(
        f"has no column {column}, but {listed(row) or 'none'}; name the right one, as in "
        f"`columns: {{{role}: NAME}}`"
    )


def by_role(row: Row, roles: Iterable[str], columns: Mapping[str, str]) -> Row:
    """Renames the columns that have one of `roles`. The others keep their names."""
    sources = {role: in_any_case(row, columns.get(role, role)) for role in roles}
    named = {sources[role] for role in sources if role in columns}
    renamed = {
        role: row[source]
        for role, source in sources.items()
        if source in row and (role in columns or source not in named)
    }
    taken = {*sources, *sources.values()}
    return renamed | {key: value for key, value in row.items() if key not in taken}


def _kind_of(row: Row, settings: Settings) -> Kind:
    columns = settings.columns
    for role, column in columns.items():
        # Only some rows of JSON may have a system prompt or tools.
        if role not in ("system", "tools") and in_any_case(row, column) not in row:
            raise missing_column(row, role, column)
    renamed = by_role(row, ALL_ROLES, columns)
    found = {role for role in ALL_ROLES if renamed.get(role) is not None}
    if settings.wants_pairs:
        if not {"chosen", "rejected"} <= renamed.keys():
            raise PreparationError(
                f"has the columns {listed(row) or 'none'}, and loss.dpo needs `chosen` and "
                "`rejected`; name those, as in `columns: {chosen: NAME, rejected: NAME}`, or "
                "remove loss.dpo"
            )
        return Kind.PAIRS
    if "text" in columns:
        return Kind.TEXT
    if not found.isdisjoint(ANSWER_ROLES):
        return Kind.ANSWERS
    if not found.isdisjoint(("chosen", "rejected")):
        raise PreparationError(
            "has a chosen and a rejected answer; give `loss: {dpo: {}}` to train on the "
            "preference, or `columns: {completion: chosen}` to train on the chosen answer alone "
            "(`{messages: chosen}` if that holds the whole conversation)"
        )
    if "text" in renamed:
        return Kind.TEXT
    if not renamed.keys().isdisjoint(ANSWER_ROLES):
        return Kind.ANSWERS
    if "input_ids" in row:
        raise PreparationError("is tokenised already; save it as safetensors, for data.tensors")
    if {"instruction", "output"} <= row.keys():
        raise PreparationError(
            "has no column text, but Alpaca's; write each row as `messages`, with its instruction "
            "and its input as the user's message and its output as the assistant's"
        )
    raise PreparationError(
        f"has no column text, but {listed(row) or 'none'}; name the right one, as in "
        "`columns: {text: NAME}`, `{messages: NAME}` or `{prompt: NAME, completion: NAME}`"
    )


def find_kind(files: list[DataFile], settings: Settings) -> Kind:
    """The first row decides the kind of all."""
    wanted = ALL_ROLES | set(settings.columns.values())
    rows = ((file, *row) for file in files for row in RowReader(file, wanted))
    if (first := next(rows, None)) is None:
        raise PreparationError(f"{files[0].path} has no row with a text")
    file, place, row = first
    try:
        kind = _kind_of(row, settings)
    except PreparationError as error:
        raise PreparationError(f"{file.path}: {place} {error}") from error
    if idle := sorted(settings.columns.keys() - ROLES[kind]):
        unless = " without loss.dpo" if idle[0] in ("chosen", "rejected") else ""
        raise PreparationError(
            f"columns.{idle[0]} has no effect{unless}, as {file.path} is read as {kind.value}; "
            "remove it"
        )
    return kind
