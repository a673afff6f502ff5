"""Turns conversations into a `data.tensors` file in which only the answers are targets."""

import json
import os
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors.numpy

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

IGNORED = -100

Messages = list[dict[str, Any]]


def _messages(line: bytes) -> Messages:
    record = json.loads(line.decode("utf-8-sig"))
    messages = record.get("messages") if isinstance(record, dict) else None
    if not isinstance(messages, list) or not all(
        isinstance(message, dict) and "role" in message for message in messages
    ):
        raise ValueError('it must be {"messages": [{"role": ..., "content": ...}, ...]}')
    # A template would print missing content as nothing or as "None", and the answer of a misspelt
    # role would not become a target.
    for number, message in enumerate(messages, 1):
        role = str(message["role"])
        if role != role.strip().lower():
            raise ValueError(f"message {number} has the role {role!r}; write it in lower case only")
        if message.get("content") is None and "tool_calls" not in message:
            raise ValueError(f"message {number} has no content")
    return messages


def _encode(
    messages: Messages, tokenizer: "PreTrainedTokenizerBase"
) -> tuple[list[int], list[int]]:
    def render(count: int, prompt: bool = False) -> str:
        try:
            text = tokenizer.apply_chat_template(
                messages[:count], tokenize=False, add_generation_prompt=prompt
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise ValueError(f"the chat template failed: {error}") from error
        return str(text)

    text = render(len(messages))
    answers = []
    for index, message in enumerate(messages):
        if message["role"] != "assistant" or index == 0:
            continue
        before, through = render(index, prompt=True), render(index + 1)
        if not (text.startswith(through) and through.startswith(before)):
            raise ValueError("the chat template rewrites earlier turns; give one answer to a line")
        answers.append(range(len(before), len(through)))
    encoding = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    ids = encoding["input_ids"]
    # A token that joins a prompt's last space to an answer's first word belongs to the answer.
    ends = [end - 1 for _, end in encoding["offset_mapping"]]
    labels = [
        token if any(end in answer for answer in answers) else IGNORED
        for token, end in zip(ids, ends, strict=True)
    ]
    return ids, labels


def write_chat(
    source: str | os.PathLike[str],
    tokenizer: "PreTrainedTokenizerBase",
    path: str | os.PathLike[str],
    *,
    sequence_length: int,
    truncate: bool = False,
) -> int:
    """Writes one padded row for each conversation, and returns the number of rows.

    Args:
        source: JSON Lines, each line `{"messages": [{"role": ..., "content": ...}, ...]}`.
        tokenizer: A Transformers tokenizer with a chat template.
        path: The safetensors file to write, with `input_ids`, `labels` and `attention_mask`.
        sequence_length: The number of tokens in a row.
        truncate: Shortens a longer conversation to `sequence_length`. Otherwise it is an error.
    """
    rows = []
    with open(source, "rb") as lines:
        for number, line in enumerate(lines, 1):
            if not line.removeprefix(b"\xef\xbb\xbf").strip():
                continue
            try:
                ids, labels = _encode(_messages(line), tokenizer)
                if len(ids) > sequence_length and not truncate:
                    raise ValueError(
                        f"it has {len(ids)} tokens; raise sequence_length, or truncate"
                    )
                if all(label == IGNORED for label in labels[1:sequence_length]):
                    raise ValueError(f"it has no assistant's answer in {sequence_length} tokens")
            except ValueError as error:
                raise ValueError(f"{os.fspath(source)}, line {number}: {error}") from error
            row = np.zeros((3, sequence_length), np.int32)
            row[1] = IGNORED
            row[:, : len(ids)] = np.array([ids, labels, [1] * len(ids)])[:, :sequence_length]
            rows.append(row)
    if not rows:
        raise ValueError(f"{os.fspath(source)} has no conversation")
    columns = zip(("input_ids", "labels", "attention_mask"), np.stack(rows, axis=1), strict=True)
    safetensors.numpy.save_file(dict(columns), os.fspath(path))
    return len(rows)
