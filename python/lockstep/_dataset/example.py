"""Describes the first sample: the passages that `lockstep plan` shows, and how its answer ends."""

import itertools
import os
from typing import Any

from lockstep._dataset.batches import Encoded

_MOST_CHARACTERS = 4000
_MOST_PASSAGES = 24
_GAP = " […] "

# A text, and whether its tokens are targets.
Passage = tuple[str, bool]


def _decode(tokenizer: Any, ids: list[int], targets: bytes) -> list[Passage]:
    def text_of(count: int) -> str:
        return str(tokenizer.decode(ids[:count], clean_up_tokenization_spaces=False))

    whole = text_of(len(ids))
    passages: list[Passage] = []
    count = start = 0
    for is_target, run in itertools.groupby(targets):
        if len(passages) == _MOST_PASSAGES:
            return [*passages, (_GAP, False)]
        count += len(list(run))
        # A run that is decoded by itself may lose its leading space.
        stop = max(start, len(os.path.commonprefix([text_of(count), whole])))
        passages.append((whole[start:stop], bool(is_target)))
        start = stop
    return passages


def _shorten(passages: list[Passage]) -> list[Passage]:
    """Cuts the middle out of the longest passages, so that every border of a target stays."""
    most = _MOST_CHARACTERS
    while sum(min(len(text), most) for text, _ in passages) > _MOST_CHARACTERS:
        most -= 10
    half = (most - len(_GAP)) // 2
    return [
        (text if len(text) <= most else text[:half] + _GAP + text[-half:], is_target)
        for text, is_target in passages
    ]


def describe_first(tokenizer: Any, batch: Encoded, samples: int) -> list[Passage]:
    """Returns the first `samples` of a batch, with an empty line between them."""
    passages: list[Passage] = []
    start = 0
    for length in batch.lengths[:samples]:
        stop = start + length
        targets = batch.targets[start:stop] or bytes([not batch.labels]) * length
        passages += [("\n\n", False)] if passages else []
        passages += _decode(tokenizer, batch.tokens[start:stop].tolist(), targets)
        start = stop
    runs = itertools.groupby((one for one in passages if one[0]), lambda passage: passage[1])
    return _shorten([("".join(text for text, _ in run), is_target) for is_target, run in runs])


def end_of_first(tokenizer: Any, batch: Encoded) -> tuple[int, str] | None:
    """Returns the id and the text of the last added token among the first sample's targets."""
    length, added = batch.lengths[0], tokenizer.added_tokens_decoder
    tokens = itertools.compress(batch.tokens[:length].tolist(), batch.targets)
    ends = [(token, str(added[token])) for token in tokens if token in added]
    return next((end for end in reversed(ends) if end[1].strip()), None)
