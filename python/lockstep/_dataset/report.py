"""Says what a prepared folder holds, and how much of a job's rows will be padding."""

import bisect
import collections
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

# The engine packs each window of this many consecutive samples by itself.
_WINDOW = 1 << 16


def _windows(folder: Path) -> Iterator[npt.NDArray[np.int64]]:
    """Yields the lengths of the samples."""
    with (folder / "ends.npy").open("rb") as file:
        np.lib.format.read_magic(file)
        np.lib.format.read_array_header_1_0(file)
        last = 0
        while len(ends := np.frombuffer(file.read(8 * _WINDOW), "<i8")):
            yield np.diff(ends, prepend=last)
            last = ends[-1]


def count_packed_rows(lengths: npt.NDArray[np.int64], row_length: int) -> int:
    """Counts the rows of best-fit decreasing, which places equal samples in equal rows at once."""
    rows = 0
    rows_by_room: collections.Counter[int] = collections.Counter()
    rooms: list[int] = []
    distinct, counts = np.unique(lengths, return_counts=True)
    for length, left in zip(distinct[::-1].tolist(), counts[::-1].tolist(), strict=True):
        while left:
            index = bisect.bisect_left(rooms, length)
            is_new = index == len(rooms)
            room = row_length if is_new else rooms[index]
            # A row that takes a sample stays the best fit for as long as another one fits.
            each = min(room // length, left)
            filled = left // each if is_new else min(left // each, rows_by_room[room])
            left -= filled * each
            if is_new:
                rows += filled
            else:
                rows_by_room[room] -= filled
                if not rows_by_room[room]:
                    del rooms[index]
            room -= each * length
            if not rows_by_room[room]:
                bisect.insort(rooms, room)
            rows_by_room[room] += filled
    return rows


def _describe_rows(folder: Path, facts: dict[str, Any], row_length: int, packs: bool) -> str:
    if not packs and "kind" not in facts and not facts["classes"]:
        return f"{facts['tokens'] // row_length:,} rows of {row_length:,} tokens, with no padding"
    rows = tokens = longer = 0
    for lengths in _windows(folder):
        cut = np.minimum(lengths, row_length)
        rows += count_packed_rows(cut, row_length) if packs else len(cut)
        tokens += int(cut.sum())
        longer += int((lengths > row_length).sum())
    padding = f"{1 - tokens / (rows * row_length):.1%} padding"
    text = f"rows of {row_length:,} tokens, with "
    text = f"packed into {rows:,} {text}{padding}" if packs else f"{text}up to {padding}"
    return f"{text}; {longer:,} longer than a row" if longer else text


def describe_prepared(folder: Path, facts: dict[str, Any], row_length: int, packs: bool) -> str:
    """`facts` are those of the folder's prepared.json. A `row_length` of 0 is unknown."""
    samples, tokens, classes = facts["samples"], facts["tokens"], facts["classes"]
    counted = f"{samples // 2:,} pairs" if facts.get("kind") == "pairs" else f"{samples:,} samples"
    if classes:
        targets = f"in {classes:,} classes"
    else:
        targets = f"{facts['targets']:,} of them targets" if "targets" in facts else "all targets"
    text = f"{counted}: {tokens:,} tokens, {targets}, and {facts['longest']:,} in the longest"
    if row_length < 2:
        return text
    return f"{text}; {_describe_rows(folder, facts, row_length, packs)}"
