"""Encodes a record of preference data: a prompt with a `chosen` and a `rejected` answer."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from lockstep._chat.encoder import ChatEncoder, Sample

_ANSWERS = ("chosen", "rejected")
_NO_PROMPT = (
    "it has no `prompt`, and `chosen` and `rejected` do not begin with the same one; name the "
    "prompt's column, as in `columns: {prompt: NAME}`"
)


def _shared_length(chosen: Any, rejected: Any) -> int:
    """Returns the length of the implicit prompt, as `extract_prompt` of TRL finds it."""
    for index, (one, other) in enumerate(zip(chosen, rejected, strict=False)):
        if one != other:
            return index - 1 if index and chosen[index - 1] == " " else index
    return max(min(len(chosen), len(rejected)) - 1, 0)


def _as_messages(answer: Any) -> Any:
    if isinstance(answer, str):
        return [{"role": "assistant", "content": answer}]
    return [answer] if isinstance(answer, dict) else answer


def _is_answer(message: Any) -> bool:
    speaker = message.get("role") or message.get("from") if isinstance(message, dict) else None
    return speaker in ("assistant", "gpt", "function_call")


def _separate(prompt: Any, chosen: Any, rejected: Any, notes: list[str]) -> tuple[Any, Any, Any]:
    """Returns the prompt and the two answers without it, as three strings or three lists."""
    if isinstance(prompt, list) or not (isinstance(chosen, str) and isinstance(rejected, str)):
        chosen, rejected = _as_messages(chosen), _as_messages(rejected)
        for key, answer in zip(_ANSWERS, (chosen, rejected), strict=True):
            if not isinstance(answer, list) or not answer:
                raise ValueError(f"`{key}` must be a string, or a list of at least one message")
        if isinstance(prompt, str):
            if _is_answer(chosen[0]):
                return [{"role": "user", "content": prompt}], chosen, rejected
            # Sets such as UltraFeedback repeat the first message of whole conversations so.
            if not any(isinstance(one, dict) and prompt in one.values() for one in chosen):
                notes.append("`prompt` is not used, as `chosen` and `rejected` have their own")
            prompt = None
        elif (
            isinstance(prompt, list) and chosen[: len(prompt)] == rejected[: len(prompt)] == prompt
        ):
            prompt = None
    if prompt is not None:
        return prompt, chosen, rejected
    if not (shared := _shared_length(chosen, rejected)):
        raise ValueError(_NO_PROMPT)
    return chosen[:shared], chosen[shared:], rejected[shared:]


def _start_together(samples: list[Sample]) -> list[Sample]:
    """Starts both answers at the same token, as TRL does.

    The prompt's last space may join the first word of only one answer. That answer's probability
    then includes the space, so the other's must too.
    """
    starts = [sample.is_target.index(1, 1) for sample in samples]
    start = min(starts)
    if not np.array_equal(samples[0].ids[:start], samples[1].ids[:start]):
        return samples
    return [
        dataclasses.replace(
            sample, is_target=bytes(start) + b"\1" * (own - start) + sample.is_target[own:]
        )
        for sample, own in zip(samples, starts, strict=True)
    ]


def encode_pair(encoder: ChatEncoder, record: Mapping[str, Any]) -> list[Sample]:
    """Returns the prompt with each answer. Raises ValueError as `ChatEncoder.encode` does."""
    for key in _ANSWERS:
        if record.get(key) is None:
            raise ValueError(f"it has no `{key}`; give every row both answers")
    notes: list[str] = []
    prompt, *answers = _separate(record.get("prompt"), record["chosen"], record["rejected"], notes)
    if answers[0] == answers[1]:
        notes.append("`chosen` and `rejected` are the same, so the pair teaches nothing")
    rest = {key: value for key, value in record.items() if key not in _ANSWERS}
    samples = []
    for key, answer in zip(_ANSWERS, answers, strict=True):
        sample = encoder.encode(rest | {"prompt": prompt, key: answer}, answer_key=key)
        if 1 not in sample.is_target[1:]:
            raise ValueError(f"`{key}` has no assistant's answer to train on; remove the row")
        sample.notes.extend(notes)
        samples.append(sample)
    return _start_together(samples)
