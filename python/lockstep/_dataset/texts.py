"""Reads and encodes the rows of a data set of texts, with or without labels."""

import contextlib
import itertools
import re
import unicodedata
from collections.abc import Iterator
from typing import Any

import numpy as np

from lockstep._dataset.batches import Encoded, Item
from lockstep._dataset.columns import ANSWER_ROLES, in_any_case, missing_column
from lockstep._dataset.files import DataFile
from lockstep._dataset.rows import Row, RowReader
from lockstep._dataset.tokenizer import encode_texts
from lockstep._errors import PreparationError, listed

# The columns of other kinds of data, whose `text` would not be all there is to train on.
_OTHER_KINDS = (*ANSWER_ROLES, "chosen", "rejected")
_MOST_CLASSES = 1 << 20


def _label_of(value: object) -> int | str:
    """Returns a class's number or its name. A CSV file spells both as text."""
    given = value
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str):
        value = value.strip()
        if re.fullmatch(r"[-+]?[0-9]+(\.[0-9]*)?([eE][-+]?[0-9]+)?", value):
            value = float(value)
        elif value:
            return value
    if isinstance(value, int | float) and value % 1 == 0 and 0 <= value < _MOST_CLASSES:
        return int(value)
    raise PreparationError(
        f"has the label {given!r:.100}; a label is a name, or a whole number from 0 to "
        f"{_MOST_CLASSES - 1}"
    )


class Texts:
    """Yields each row's text, with the index of its label in `labels` if it has one."""

    def __init__(self, files: list[DataFile], columns: dict[str, str], reads_labels: bool) -> None:
        self._files = files
        self._text = columns.get("text", "text")
        self._label = columns.get("label", "label")
        self._has_renamed = "text" in columns
        self._reads_labels = reads_labels
        # The first row decides this, unless the job names the column.
        self.has_labels: bool | None = True if "label" in columns else None
        if self.has_labels and not reads_labels:
            raise PreparationError("columns.label has no effect under `task: causal_lm`; remove it")
        # The labels in the order in which they first occur, each with its index.
        self.labels: dict[int | str, int] = {}
        # The names that the files give to the numbers of the classes.
        self.class_names: list[str] = []
        self._empty_texts = 0

    def _cell(self, row: Row, role: str, column: str) -> object:
        if (column := in_any_case(row, column)) not in row:
            raise missing_column(row, role, column)
        return row[column]

    def _read(self, row: Row) -> tuple[str, int | None]:
        if not self._has_renamed and (other := [key for key in _OTHER_KINDS if row.get(key)]):
            raise PreparationError(
                f"has the column {other[0]}, and the first row is a text; put each kind in a "
                "source of data.mix, or read only the texts with `columns: {text: text}`"
            )
        text = self._cell(row, "text", self._text)
        if not isinstance(text, str):
            raise PreparationError(f"has {text!r:.100} as its {self._text}, which must be a string")
        with contextlib.suppress(UnicodeEncodeError):
            text.encode()
            return text, self._number_of_label(row)
        raise PreparationError(f"has half of a surrogate pair in its {self._text}; mend the text")

    def _number_of_label(self, row: Row) -> int | None:
        has_label = self._reads_labels and in_any_case(row, self._label) in row
        if self.has_labels is None:
            self.has_labels = has_label
        if has_label and not self.has_labels:
            raise PreparationError(f"has a {self._label}, but the rows before it have none")
        if not self.has_labels:
            return None
        label = _label_of(self._cell(row, "label", self._label))
        first = next(iter(self.labels), label)
        if type(label) is not type(first):
            raise PreparationError(
                f"has the label {label!r}, and an earlier row has {first!r}; give all rows numbers "
                "or all rows names"
            )
        if self.class_names and isinstance(label, int) and label >= len(self.class_names):
            raise PreparationError(f"has the label {label}, which the file's classes do not name")
        if len(self.labels) >= _MOST_CLASSES:
            raise PreparationError(f"brings the labels above the limit of {_MOST_CLASSES}")
        return self.labels.setdefault(label, len(self.labels))

    def __iter__(self) -> Iterator[Item]:
        for file in self._files:
            reader = RowReader(
                file, {self._text, self._label, *([] if self._has_renamed else _OTHER_KINDS)}
            )
            for place, row in reader:
                column = in_any_case(reader.class_names, self._label)
                names = reader.class_names.get(column, self.class_names)
                if names is not self.class_names and self.class_names not in ([], names):
                    raise PreparationError(
                        f"{file.path} has other classes than the files before it"
                    )
                self.class_names = names
                try:
                    text, label = self._read(row)
                except PreparationError as error:
                    raise PreparationError(f"{file.path}: {place} {error}") from error
                self._empty_texts += not text
                if text or label is not None:
                    yield Item(place, text, len(text), label)

    def warnings(self) -> list[str]:
        """Describes what was odd, once all rows have been read."""
        found = []
        if self._empty_texts:
            verb = "kept" if self.has_labels else "left out"
            found.append(f"{verb} the rows with no text ({self._empty_texts})")
        spellings: dict[str, list[str]] = {}
        for label in map(str, self.labels):
            plain = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
            spellings.setdefault(plain, []).append(label)
        if alike := [" and ".join(names) for names in spellings.values() if len(names) > 1]:
            found.append(f"these labels look alike, but are separate classes: {listed(alike)}")
        return found


def encode_text_batch(tokenizer: Any, batch: list[Item]) -> Encoded:
    labels = [item.label for item in batch if item.label is not None]
    encoded = encode_texts(tokenizer, [item.content for item in batch])
    end = tokenizer.eos_token_id if tokenizer.eos_token_id is not None else tokenizer.sep_token_id
    if end is None and not (labels and all(encoded)):
        raise PreparationError("the tokenizer has no eos_token to end each text with; give it one")
    for ids in encoded:
        # A classifier needs a token to read even of an empty text.
        if not ids or (not labels and ids[-1] != end):
            ids.append(end)
    tokens = np.fromiter(itertools.chain.from_iterable(encoded), np.int32)
    return Encoded(tokens, [len(ids) for ids in encoded], labels=labels)
