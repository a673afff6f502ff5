"""Reads and encodes the rows of a data set of answers or of pairs."""

import ast
import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from lockstep._chat.encoder import ChatEncoder, Sample
from lockstep._chat.forms import KNOWN_KEYS, UnusedError, parse_json
from lockstep._chat.pairs import encode_pair
from lockstep._dataset.batches import Encoded, Item
from lockstep._dataset.columns import ANSWER_ROLES, ROLES, Kind, by_role, in_any_case
from lockstep._dataset.files import DataFile
from lockstep._dataset.rows import Row, RowReader
from lockstep._dataset.settings import Settings
from lockstep._errors import PreparationError

_MOST_BAD_ROWS = 10
# The start of a list of objects, and a key that only a message has.
_LIST_OF_OBJECTS = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
_SPEAKER = re.compile(r"""["'](role|from)["']\s*:\s*["'](system|user|human|assistant|gpt)["']""")


def read_chats(files: list[DataFile], kind: Kind, settings: Settings) -> Iterator[Item]:
    ignored = ANSWER_ROLES if kind is Kind.PAIRS else ()
    wanted = KNOWN_KEYS - {*ignored, *settings.allow_unused}
    wanted |= {"documents", "chat_template_kwargs", *ROLES[kind], *settings.columns.values()}
    unseen = settings.columns
    for file in files:
        for place, row in RowReader(file, wanted):
            unseen = {
                role: name for role, name in unseen.items() if in_any_case(row, name) not in row
            }
            yield Item(f"{file.path}: {place}", row, len(str(row)))
    for role, name in unseen.items():
        raise PreparationError(f"columns.{role} names {name}, which no row has; mend or remove it")


def _parse_cell(text: str, role: str) -> Any:
    """Reads a list that a table holds as text: in JSON, or as pandas writes it to a CSV file."""
    if re.match(r"\s*\[\s*\{\s*'", text):
        try:
            return ast.literal_eval(text.strip())
        except (SyntaxError, ValueError, TypeError, MemoryError):
            pass
    return parse_json(text, f"`{role}`", "write the list as JSON, or save the table as Parquet")


def _spells_messages(value: object) -> bool:
    return isinstance(value, str) and bool(_LIST_OF_OBJECTS.match(value) and _SPEAKER.search(value))


def _parse_cells(record: Row) -> None:
    for role in ("messages", "conversations", "tools", "documents", "chat_template_kwargs"):
        if isinstance(text := record.get(role), str):
            record[role] = _parse_cell(text, role) if text.strip() else None
    # An answer that is text may itself be about messages, so one cell alone decides nothing.
    for group in (("prompt", "completion"), ("chosen", "rejected"), ("prompt",)):
        is_alone = len(group) == 1 and "chosen" not in record
        if not is_alone and all(_spells_messages(record.get(role)) for role in group):
            record.update({role: _parse_cell(record[role], role) for role in group})


def _reword(error: Exception) -> str:
    if isinstance(error, UnusedError):
        return f"{error.problem} give the data `allow_unused: {json.dumps(error.keys)}`"
    return "it is nested too deeply" if isinstance(error, RecursionError) else str(error)


class ChatsEncoder:
    """Encodes batches of such rows."""

    def __init__(self, tokenizer: Any, kind: Kind, settings: Settings) -> None:
        self._kind = kind
        self._settings = settings
        self._encoder = ChatEncoder(
            tokenizer,
            chat_template=settings.chat_template,
            chat_template_kwargs=settings.chat_template_kwargs,
            allow_unused=settings.allow_unused,
        )
        # A set may hold the same data in several forms, and the job has chosen one of them.
        if kind is Kind.PAIRS:
            self._passed_over = {*ANSWER_ROLES}
        elif named := settings.columns.keys() & ANSWER_ROLES:
            self._passed_over = {*ANSWER_ROLES, "chosen", "rejected"} - named
        else:
            self._passed_over = set()

    def _encode_row(self, row: Row) -> list[Sample]:
        record = by_role(row, ROLES[self._kind], self._settings.columns)
        record = {key: record[key] for key in record if key not in self._passed_over}
        if self._kind is Kind.PAIRS:
            _parse_cells(record)
            return encode_pair(self._encoder, record)
        preference = {key for key in ("chosen", "rejected") if record.pop(key, None)}
        _parse_cells(record)
        sample = self._encoder.encode(record)
        if 1 not in sample.is_target[1:]:
            raise ValueError("it has no assistant's answer to train on; remove the row")
        if preference.difference(self._settings.allow_unused):
            sample.notes.append(
                "`chosen` and `rejected` are not used; give loss.dpo to train on them, or list "
                "them in allow_unused"
            )
        return [sample]

    def __call__(self, batch: list[Item]) -> Encoded:
        samples: list[Sample] = []
        notes: dict[str, list[str]] = {}
        errors = []
        for item in batch:
            try:
                own = self._encode_row(item.content)
            except (ValueError, RecursionError) as error:
                errors.append(f"{item.place}: {_reword(error)}")
                if len(errors) == _MOST_BAD_ROWS:
                    break
                continue
            samples += own
            for note in dict.fromkeys(note for sample in own for note in sample.notes):
                notes.setdefault(note, []).append(item.place)
        if errors:
            raise PreparationError("\n".join(errors))
        return Encoded(
            np.concatenate([sample.ids for sample in samples], dtype=np.int32),
            [len(sample.ids) for sample in samples],
            # Nothing predicts a sample's first token.
            b"".join(b"\0" + sample.is_target[1:] for sample in samples),
            notes=notes,
            used_template=any(sample.used_template for sample in samples),
        )
