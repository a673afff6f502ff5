"""The batches in which rows go to an encoder, and in which their tokens come back."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

# A batch takes a core about a tenth of a second. No border depends on the number of cores.
_MOST_CHARACTERS = 1 << 18
_MOST_ROWS = 512


class Item(NamedTuple):
    """One row on its way to an encoder."""

    # Such as "a.jsonl: line 3".
    place: str
    content: Any
    characters: int
    label: int | None = None


@dataclass
class Encoded:
    """The samples of a batch, end to end. A pair gives two samples."""

    tokens: npt.NDArray[np.int32]
    lengths: list[int]
    # Has a 0 or a 1 for each token, unless the samples are texts.
    targets: bytes = b""
    labels: list[int] = field(default_factory=list)
    # Maps each warning to the places of the rows that it applies to.
    notes: dict[str, list[str]] = field(default_factory=dict)
    # Whether a chat template has rendered any of the rows.
    used_template: bool = False


def in_batches(items: Iterable[Item]) -> Iterator[list[Item]]:
    batch, size = [], 0
    for item in items:
        batch.append(item)
        size += item.characters
        if size >= _MOST_CHARACTERS or len(batch) == _MOST_ROWS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
