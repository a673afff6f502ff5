"""Turns conversations into a `data.tensors` file in which only the answers are targets."""

import os
import warnings
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt
import safetensors.numpy

from lockstep._chat.encoder import ChatEncoder, Sample
from lockstep._chat.forms import parse_json

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

IGNORED = -100

# The most bad lines that an error lists, and the most warnings for one file.
_MAX_LISTED = 50


def _row(sample: Sample, sequence_length: int, truncate: bool) -> npt.NDArray[np.int32]:
    """Returns the sample's `input_ids`, `labels` and `attention_mask`, padded."""
    if len(sample.ids) > sequence_length and not truncate:
        raise ValueError(f"it has {len(sample.ids)} tokens; raise sequence_length, or truncate")
    ids, is_target = sample.ids[:sequence_length], list(sample.is_target[:sequence_length])
    if not any(is_target[1:]):
        advice = "raise sequence_length" if any(sample.is_target[1:]) else "remove the line"
        raise ValueError(
            f"it has no assistant's answer in {sequence_length} tokens to train on; {advice}"
        )
    row = np.zeros((3, sequence_length), np.int32)
    row[1] = IGNORED
    row[:, : len(ids)] = np.array([ids, np.where(is_target, ids, IGNORED), [1] * len(ids)])
    return row


def _text(line: bytes) -> str:
    try:
        return line.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError("it is not UTF-8 text; save the file as UTF-8") from error


def write_chat(
    source: str | os.PathLike[str],
    tokenizer: "PreTrainedTokenizerBase",
    path: str | os.PathLike[str],
    *,
    sequence_length: int,
    truncate: bool = False,
    chat_template: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    allow_unused: Collection[str] = (),
) -> int:
    """Writes one padded row for each conversation, and returns the number of rows.

    Args:
        source: JSON Lines, each line `{"messages": [{"role": ..., "content": ...}, ...]}` or
            another form of TRL, OpenAI or ShareGPT.
        tokenizer: A fast Transformers tokenizer with a chat template.
        path: The safetensors file to write, with `input_ids`, `labels` and `attention_mask`.
        sequence_length: The number of tokens in a row.
        truncate: Shortens a longer conversation to `sequence_length`. Otherwise it is an error.
        chat_template: The name of one of the tokenizer's templates, or the text of another.
        chat_template_kwargs: Variables for the template. Those of a line take precedence.
        allow_unused: Keys of lines and messages that need not reach the text.

    Raises:
        ValueError: Lines are bad, or have a part that the template would leave out. The error
            lists them, and nothing is written.
    """
    if sequence_length < 2:
        raise ValueError(f"sequence_length is {sequence_length}; it must be at least 2")
    encoder = ChatEncoder(
        tokenizer,
        chat_template=chat_template,
        chat_template_kwargs=chat_template_kwargs,
        allow_unused=allow_unused,
    )
    name = os.fspath(source)
    rows = []
    errors: list[str] = []
    bad_lines = 0
    lines_by_note: dict[str, list[int]] = {}
    with open(source, "rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                if not (text := _text(line)).strip():
                    continue
                record = parse_json(text, "it", "write one whole conversation on each line")
                sample = encoder.encode(record)
                rows.append(_row(sample, sequence_length, truncate))
            except ValueError as error:
                bad_lines += 1
                if bad_lines <= _MAX_LISTED:
                    errors.append(f"{name}, line {number}: {error}")
                continue
            for note in sample.notes:
                lines_by_note.setdefault(note, []).append(number)
    if bad_lines > _MAX_LISTED:
        errors.append(f"{name} has {bad_lines} bad lines, of which these are the first")
    if errors:
        raise ValueError("\n".join(errors))
    if not rows:
        raise ValueError(f"{name} has no conversation")
    for note, numbers in list(lines_by_note.items())[:_MAX_LISTED]:
        more = f" and {len(numbers) - 1} more" if len(numbers) > 1 else ""
        warnings.warn(f"{name}, line {numbers[0]}{more}: {note}", stacklevel=2)
    columns = zip(("input_ids", "labels", "attention_mask"), np.stack(rows, axis=1), strict=True)
    safetensors.numpy.save_file(dict(columns), os.fspath(path))
    return len(rows)
