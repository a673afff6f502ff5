"""Reads a record of chat data, in the forms of TRL, OpenAI and ShareGPT, as one `Conversation`.

Nothing here knows a chat template. Every function raises ValueError for a bad record.
"""

import copy
import difflib
import functools
import json
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]

_KEYS = (
    "messages",
    "conversations",
    "prompt",
    "completion",
    "system",
    "tools",
    "documents",
    "chat_template_kwargs",
)
# Other formats give these keys a meaning that a row of tokens would lose.
_REFUSED_KEYS = {
    "chat_template": "give one template for all, as the setting chat_template",
    "functions": "write them as `tools`",
    "history": "write its turns as messages",
    "weight": "give each assistant's message its own `weight`",
    **dict.fromkeys(("chosen", "rejected", "label"), "every answer would be trained on as good"),
    **dict.fromkeys(
        ("audio", "audios", "image", "images", "video", "videos"), "only text can be trained on"
    ),
}
KNOWN_KEYS = {*_KEYS, *_REFUSED_KEYS}
# The roles of a tool's reply. Llama 3.1 uses the second.
TOOL_ROLES = ("tool", "ipython")
_ROLES = ("system", "developer", "user", "assistant", *TOOL_ROLES)
_OTHER_NAMES_OF_ASSISTANT = ("ai", "bot", "chatbot", "chatgpt", "function_call", "gpt", "model")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}


class UnusedError(ValueError):
    """A part of a record would not reach the text. With `keys` in `allow_unused`, it need not."""

    def __init__(self, problem: str, keys: list[str]) -> None:
        super().__init__(f"{problem} pass allow_unused={keys}")
        # The message up to its advice, which a job words otherwise than a call does.
        self.problem = problem
        self.keys = keys


@dataclass(frozen=True)
class Conversation:
    """What a chat template is given, and which of the messages are to be trained on."""

    messages: list[Message]
    # How errors name each message, such as "message 2".
    names: list[str] = field(default_factory=list)
    # The indices of the assistant's messages that are to be targets.
    answers: list[int] = field(default_factory=list)
    tools: list[dict[str, Any]] | None = None
    documents: list[dict[str, Any]] | None = None
    variables: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class PlainPair:
    """A `prompt` and a `completion` that are strings, to which TRL applies no template."""

    prompt: str
    completion: str


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"the key `{key}` is given twice; keep one")
        result[key] = value
    return result


def parse_json(text: str, what: str, advice: str = "mend it") -> Any:
    """Parses JSON in which no object repeats a key. An error calls the text `what`."""
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{what} is not valid JSON ({error.msg}, at character {error.pos + 1}); {advice}"
        ) from error


def _without_nulls(mapping: Mapping[str, Any]) -> dict[str, Any]:
    """Drops the keys that are null or NaN, as a table fills in those that only other rows have."""
    return {
        key: value
        for key, value in mapping.items()
        if value is not None and not (isinstance(value, float) and math.isnan(value))
    }


def _objects(value: Any, what: str) -> list[dict[str, Any]]:
    """Reads a list of objects, which may be written as a JSON string."""
    if isinstance(value, str):
        value = parse_json(value, what) if value.strip() else []
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise ValueError(f"{what} must be a list of objects")
    return value


def has_parts(message: Message) -> bool:
    """Whether the content is a list of typed parts. A tool may also reply with a list of data."""
    content = message.get("content")
    if not isinstance(content, list):
        return False
    return message["role"] not in TOOL_ROLES or any(
        isinstance(part, dict) and part.get("type") == "text" and "text" in part for part in content
    )


def _read_part(part: Any, name: str) -> dict[str, Any]:
    if not isinstance(part, dict) or "type" not in part:
        raise ValueError(f'each part of {name} must be {{"type": "text", "text": ...}}')
    # OpenAI's Responses API has two more names for text.
    if part["type"] in ("input_text", "output_text"):
        part = {"type": "text", "text": part.get("text")}
    if part["type"] not in ("text", "thinking"):
        raise ValueError(f"{name} has a part of type {part['type']!r}; give only parts of text")
    if part["type"] == "text" and not isinstance(part.get("text"), str):
        raise ValueError(f"{name} has a part of text with no string under `text`")
    return _without_nulls(part)


def function_of(call: dict[str, Any]) -> Any:
    """Returns the object with the `name` of a tool or a call, which OpenAI's form nests."""
    return call.get("function", call)


def _read_call(given: dict[str, Any], name: str, notes: list[str]) -> dict[str, Any]:
    call = copy.deepcopy(_without_nulls(given))
    function = function_of(call)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError(f"{name} has an entry of `tool_calls` with no function's `name`")
    if isinstance(arguments := function.get("arguments"), str):
        # OpenAI's API gives an empty string for a call with no arguments.
        function["arguments"] = arguments if arguments.strip() else "{}"
        try:
            json.loads(function["arguments"])
        except ValueError:
            notes.append("the `arguments` of a call are not valid JSON, and are used as they are")
    return call


def _read_calls(message: Message, name: str, notes: list[str]) -> None:
    calls = _objects(message.pop("tool_calls", []), f"`tool_calls` of {name}")
    if not calls:
        return
    if message["role"] != "assistant":
        raise ValueError(f"{name} has `tool_calls`, which only an assistant's message may have")
    message["tool_calls"] = [_read_call(call, name, notes) for call in calls]


def _from_sharegpt(message: Message, name: str) -> None:
    for theirs, ours in (("from", "role"), ("value", "content")):
        if theirs in message:
            if ours in message:
                raise ValueError(f"{name} has both `{theirs}` and `{ours}`; keep one")
            message[ours] = message.pop(theirs)
    role = str(message["role"])
    if role == "function_call" and isinstance(message.get("content"), str):
        calls = parse_json(message.pop("content"), f"the function_call in {name}")
        message["role"] = "assistant"
        message["tool_calls"] = [
            {"type": "function", "function": call}
            for call in (calls if isinstance(calls, list) else [calls])
        ]
    elif role in _SHAREGPT_ROLES:
        message["role"] = _SHAREGPT_ROLES[role]


def _check_role(role: Any, name: str, notes: list[str]) -> None:
    if role in _ROLES:
        return
    if not isinstance(role, str) or not role:
        raise ValueError(f"{name} has the role {role!r}; give one of {', '.join(_ROLES)}")
    if role != role.strip().lower():
        raise ValueError(f"{name} has the role {role!r}; write {role.strip().lower()!r}")
    if role in _OTHER_NAMES_OF_ASSISTANT or difflib.get_close_matches(role, ["assistant"], 1, 0.8):
        raise ValueError(f"{name} has the role {role!r}; write 'assistant' to make it an answer")
    notes.append(f"messages of the role {role!r} are not targets; only an assistant's are")


def _read_message(given: Any, name: str, is_sharegpt: bool, notes: list[str]) -> Message:
    message = _without_nulls(given) if isinstance(given, dict) else {}
    if "role" not in message and "from" not in message:
        raise ValueError(f'{name} must be {{"role": ..., "content": ...}}')
    if is_sharegpt or "role" not in message:
        _from_sharegpt(message, name)
    _check_role(message["role"], name, notes)
    if "function_call" in message:
        raise ValueError(f"{name} has `function_call`; write it as `tool_calls`")
    _read_calls(message, name, notes)
    if has_parts(message):
        message["content"] = [_read_part(part, name) for part in message["content"]]
    if "content" not in message:
        if "tool_calls" not in message:
            raise ValueError(f"{name} has no content")
        if "content" in given:
            # Some templates tell a null content from a missing one.
            message["content"] = None
    return message


def _take_weight(message: Message, name: str, may_be_target: bool) -> bool:
    """Removes OpenAI's `weight` from the message, and returns whether the message is a target."""
    weight = message.pop("weight", may_be_target)
    if weight not in (0, 1):
        raise ValueError(f"{name} has the `weight` {weight!r}; give 0 or 1")
    if weight and not may_be_target:
        raise ValueError(f"{name} has the `weight` 1, but is not an answer; remove the weight")
    return bool(weight)


def _keys_of_turns(record: Mapping[str, Any], answer_key: str) -> list[str]:
    found = [key for key in ("messages", "conversations", answer_key) if key in record]
    if len(found) > 1:
        raise ValueError(f"it has both `{found[0]}` and `{found[1]}`; keep one")
    if found == [answer_key] and "prompt" in record:
        return ["prompt", answer_key]
    if found in ([], [answer_key]):
        has = ", ".join(f"`{key}`" for key in record) or "no key"
        raise ValueError(
            'it must be {"messages": [{"role": ..., "content": ...}, ...]}, or have '
            f"`conversations`, or `prompt` and `completion`; it has {has}"
        )
    return found


def _read_conversation(record: dict[str, Any], keys: list[str], notes: list[str]) -> Conversation:
    """Removes from `record` the keys that it reads."""
    messages: list[Message] = []
    names, answers = [], []
    if system := record.pop("system", ""):
        messages.append(_read_message({"role": "system", "content": system}, "`system`", False, []))
        names.append("`system`")
    for key in keys:
        turns = record.pop(key)
        if not isinstance(turns, list) or not turns:
            raise ValueError(f"`{key}` must be a list of at least one message")
        for number, given in enumerate(turns, 1):
            name = f"message {number}" + (f" of `{key}`" if len(keys) > 1 else "")
            message = _read_message(given, name, key == "conversations", notes)
            if _take_weight(message, name, message["role"] == "assistant" and key != "prompt"):
                answers.append(len(messages))
            messages.append(message)
            names.append(name)
    if system and messages[1]["role"] == "system":
        if messages[1] != messages[0]:
            raise ValueError("it has both `system` and another system message; keep one")
        messages, names, answers = messages[1:], names[1:], [index - 1 for index in answers]

    variables = record.pop("chat_template_kwargs", {})
    if isinstance(variables, str):
        variables = parse_json(variables, "`chat_template_kwargs`")
    if not isinstance(variables, dict):
        raise ValueError("`chat_template_kwargs` must be an object")
    variables = _without_nulls(variables)
    lists = {}
    for key in ("tools", "documents"):
        if key in record and key in variables:
            raise ValueError(f"it has `{key}` also in `chat_template_kwargs`; keep one")
        # Some templates announce tools even if the list is empty.
        lists[key] = _objects(record.pop(key, variables.pop(key, [])), f"`{key}`") or None
    return Conversation(messages, names, answers, lists["tools"], lists["documents"], variables)


@functools.lru_cache(maxsize=1024)
def _advice_on_misspelling(key: str) -> str | None:
    # Many datasets repeat the first message under `prompt`.
    near = difflib.get_close_matches(key.strip().lower(), set(_KEYS) - {"prompt"}, 1, 0.88)
    return f"did you mean `{near[0]}`?" if near else None


def read_record(
    given: Any, allow_unused: Collection[str], notes: list[str], answer_key: str
) -> tuple[Conversation | PlainPair, list[str]]:
    """Returns what a record holds, and those of its keys that mean nothing in any known form.

    Keys in `allow_unused` are neither refused nor returned. Warnings are added to `notes`.
    `answer_key` is the key that completes a `prompt`.
    """
    if not isinstance(given, Mapping):
        raise ValueError('it must be one object, such as {"messages": [...]}, for one conversation')
    record = _without_nulls(given)
    keys = _keys_of_turns(record, answer_key)
    result: Conversation | PlainPair
    if len(keys) == 2 and all(isinstance(record[key], str) for key in keys):
        result = PlainPair(record.pop("prompt"), record.pop(answer_key))
        reason = f"a `prompt` and a `{answer_key}` that are strings get no template; write messages"
        refused = _REFUSED_KEYS | dict.fromkeys(_KEYS, reason)
    elif len(keys) == 2 and not all(isinstance(record[key], list) for key in keys):
        kinds = " and ".join(type(record[key]).__name__ for key in keys)
        raise ValueError(
            f"`prompt` and `{answer_key}` must be two strings or two lists of messages, not {kinds}"
        )
    else:
        result = _read_conversation(record, keys, notes)
        refused = _REFUSED_KEYS

    rest = [key for key in record if key not in allow_unused and record[key] not in ("", [], {})]
    for key in rest:
        if advice := refused.get(key) or _advice_on_misspelling(key):
            raise UnusedError(
                f"it has `{key}`, which cannot be used ({advice}); to train without it,", [key]
            )
    return result, rest
