"""Tokenises a data set, and writes the prepared folder that docs/data.md describes."""

import collections
import contextlib
import functools
import json
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import tqdm

from lockstep._dataset.batches import Encoded, Item, in_batches
from lockstep._dataset.chats import ChatsEncoder, read_chats
from lockstep._dataset.columns import Kind, find_kind
from lockstep._dataset.example import describe_first, end_of_first
from lockstep._dataset.files import DataFile
from lockstep._dataset.rows import count_rows
from lockstep._dataset.settings import Settings
from lockstep._dataset.texts import Texts, encode_text_batch
from lockstep._dataset.tokenizer import describe_tokenizer, has_template, load_tokenizer
from lockstep._dataset.workers import map_on_all_cores
from lockstep._errors import PreparationError

# Texts keep the version that release 0.2 reads.
_TEXT_VERSION = 1
_TARGETS_VERSION = 2
_MOST_NOTES = 20
# The time between two reports of progress to a log or a notebook.
_LOG_SECONDS = 5


class _ArrayFile:
    """A 1-D .npy file that grows. NumPy leaves room in a header for any length."""

    def __init__(self, path: Path, dtype: str) -> None:
        self._file = path.open("wb")
        self._dtype = dtype
        self.length = 0
        self._write_header()

    def _write_header(self) -> None:
        self._file.seek(0)
        header = {"descr": self._dtype, "fortran_order": False, "shape": (self.length,)}
        np.lib.format.write_array_header_1_0(self._file, header)

    def extend(self, numbers: npt.ArrayLike) -> None:
        array = np.asarray(numbers, self._dtype)
        self._file.write(array.data)
        self.length += len(array)

    def close(self) -> None:
        with self._file:
            self._write_header()


class _Notes:
    """Counts the rows that each warning applies to, and remembers the first of them."""

    def __init__(self) -> None:
        self._first: dict[str, str] = {}
        self._counts: collections.Counter[str] = collections.Counter()

    def add(self, notes: dict[str, list[str]]) -> None:
        for note, places in notes.items():
            if note in self._first or len(self._first) < _MOST_NOTES:
                self._first.setdefault(note, places[0])
                self._counts[note] += len(places)

    def warnings(self) -> list[str]:
        more = {
            note: f" and {count - 1} more" * (count > 1) for note, count in self._counts.items()
        }
        return [f"{place}{more[note]}: {note}" for note, place in self._first.items()]


def _number_labels(samples: Texts, path: Path) -> dict[str, Any]:
    """Gives the labels in `path` their final numbers. Names are numbered in their sorted order."""
    names = sorted(label for label in samples.labels if isinstance(label, str))
    numbers = {name: number for number, name in enumerate(names)}
    final = np.array([numbers.get(str(label), label) for label in samples.labels], np.int64)
    if len(final):
        labels = np.load(path, mmap_mode="r+")
        for start in range(0, len(labels), 1 << 20):
            part = labels[start : start + (1 << 20)]
            part[:] = final[part]
        labels.flush()
        names = names or samples.class_names
    return {"classes": len(names) or int(final.max(initial=-1)) + 1, "label_names": names}


def _progress(files: list[DataFile]) -> Any:
    pace = {} if sys.stderr.isatty() else {"mininterval": _LOG_SECONDS, "delay": _LOG_SECONDS}
    return tqdm.tqdm(desc="tokenising", total=count_rows(files), unit=" rows", leave=False, **pace)


def _write_arrays(
    batches: Iterable[Encoded], kind: Kind, tokenizer: Any, progress: Any, out: Path
) -> tuple[dict[str, Any], _Notes, bool]:
    """Returns what prepared.json says of the arrays, the notes, and whether a template was used."""
    samples_per_row = 2 if kind is Kind.PAIRS else 1
    notes, example, used_template = _Notes(), None, False
    longest = target_count = 0
    end_token = None
    with contextlib.ExitStack() as stack:

        def create(name: str, dtype: str) -> _ArrayFile:
            return stack.enter_context(contextlib.closing(_ArrayFile(out / name, dtype)))

        tokens, ends = create("tokens.npy", "<i4"), create("ends.npy", "<i8")
        labels = create("labels.npy", "<i4")
        targets = None if kind is Kind.TEXT else create("targets.npy", "|u1")
        for batch in batches:
            if example is None:
                example = describe_first(tokenizer, batch, samples_per_row)
                end_token = end_of_first(tokenizer, batch)
            longest = max(longest, *batch.lengths)
            ends.extend(tokens.length + np.cumsum(batch.lengths))
            tokens.extend(batch.tokens)
            labels.extend(batch.labels)
            if targets:
                targets.extend(np.frombuffer(batch.targets, np.uint8))
                target_count += batch.targets.count(1)
            notes.add(batch.notes)
            used_template |= batch.used_template
            progress.update(len(batch.lengths) // samples_per_row)
    facts: dict[str, Any] = {"format_version": _TEXT_VERSION}
    if targets:
        facts = {"format_version": _TARGETS_VERSION, "kind": kind.value, "targets": target_count}
        facts["end_token"] = end_token
    facts |= {"samples": ends.length, "tokens": tokens.length, "longest": longest}
    return facts | {"classes": 0, "label_names": [], "example": example}, notes, used_template


def write_prepared(
    files: list[DataFile],
    tokenizer_folder: Path,
    tokenizer_digest: str,
    settings: Settings,
    out: Path,
) -> dict[str, Any]:
    """Returns the content of prepared.json, with the keys `warnings` and `used_template` added."""
    kind = find_kind(files, settings)
    tokenizer = load_tokenizer(tokenizer_folder)
    texts = None
    items: Iterable[Item]
    encode: Callable[[list[Item]], Encoded]
    if kind is Kind.TEXT:
        items = texts = Texts(files, settings.columns, settings.reads_labels)
        encode = functools.partial(encode_text_batch, tokenizer)
    else:
        items, encode = read_chats(files, kind, settings), ChatsEncoder(tokenizer, kind, settings)
    with (
        contextlib.closing(map_on_all_cores(encode, in_batches(items))) as batches,
        _progress(files) as progress,
    ):
        facts, notes, used_template = _write_arrays(batches, kind, tokenizer, progress, out)
    if facts["samples"] == 0:
        raise PreparationError(f"{files[0].path} has no row with a text")
    facts |= {"tokenizer_sha256": tokenizer_digest, **describe_tokenizer(tokenizer)}
    warnings = notes.warnings()
    if texts:
        facts |= _number_labels(texts, out / "labels.npy")
        warnings += texts.warnings()
    if (
        used_template
        and settings.chat_template
        and not has_template(tokenizer, settings.chat_template)
    ):
        warnings.append(
            "chat_template is not the tokenizer's own, and an export keeps the tokenizer's; save "
            "yours there as chat_template.jinja, so that the model is prompted as it was trained"
        )
    (out / "prepared.json").write_text(json.dumps(facts, indent=2) + "\n")
    return facts | {"warnings": warnings, "used_template": used_template}
