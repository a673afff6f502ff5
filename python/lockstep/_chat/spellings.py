"""The equivalent ways to write a conversation's messages, of which a template may read only one.

One template wants a call's arguments as an object and another as a string. They differ likewise on
lists of parts, on null content, and on the key of a thought.
"""

import contextlib
import functools
import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any

from lockstep._chat.forms import TOOL_ROLES, Message, function_of, has_parts, parse_json

THOUGHT_KEYS = ("reasoning_content", "thinking", "reasoning")


def _as_given(message: Message) -> Message:
    return message


def _content_as_text(message: Message) -> Message:
    content = message.get("content")
    if has_parts(message):
        if all(part.keys() == {"type", "text"} for part in message["content"]):
            return message | {"content": "".join(part["text"] for part in message["content"])}
    elif isinstance(content, int | float) or (
        isinstance(content, dict | list) and message["role"] in TOOL_ROLES
    ):
        return message | {"content": json.dumps(content, ensure_ascii=False)}
    return message


def _content_as_parts(message: Message) -> Message:
    if not isinstance(message.get("content"), str):
        return message
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def _no_content_as(nothing: str | None, message: Message) -> Message:
    if "tool_calls" not in message or message.get("content"):
        return message
    return message | {"content": nothing}


def _as_object(arguments: Any) -> Any:
    if isinstance(arguments, str):
        # A string that is not JSON stays as it is, which suits a template that prints it so.
        with contextlib.suppress(ValueError):
            return parse_json(arguments, "")
    return arguments


def _as_string(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def _calls_with(convert: Callable[[Any], Any], message: Message) -> Message:
    """Writes the message's calls in OpenAI's nested form, with converted arguments."""
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        function = dict(function_of(call))
        outer = call
        if "function" not in call:
            outer = {key: function.pop(key) for key in ("id", "type") if key in function}
        arguments = function.get("arguments")
        function["arguments"] = convert({} if arguments is None else arguments)
        calls.append({"type": "function"} | outer | {"function": function})
    return message | {"tool_calls": calls}


def _thought_under(key: str, message: Message) -> Message:
    thoughts = [message[one] for one in THOUGHT_KEYS if message.get(one)]
    if not thoughts or any(thought != thoughts[0] for thought in thoughts):
        return message
    return {one: message[one] for one in message if one not in THOUGHT_KEYS} | {key: thoughts[0]}


_CHOICES: tuple[list[Callable[[Message], Message]], ...] = (
    [_content_as_text, _content_as_parts],
    [functools.partial(_thought_under, key) for key in THOUGHT_KEYS],
    [functools.partial(_no_content_as, nothing) for nothing in ("", None)],
    [functools.partial(_calls_with, convert) for convert in (_as_object, _as_string)],
)


def spellings(messages: list[Message]) -> Iterator[list[Message]]:
    """Yields the messages as they are, and then each other way to write them."""
    yield messages
    choices = [
        [_as_given, *(change for change in changes if list(map(change, messages)) != messages)]
        for changes in _CHOICES
    ]
    for changes in itertools.islice(itertools.product(*choices), 1, None):
        spelt = messages
        for change in changes:
            spelt = list(map(change, spelt))
        yield spelt
