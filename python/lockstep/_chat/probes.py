"""Finds where each value of a conversation is in its rendered text, or that it is nowhere.

A probe replaces one character of a value with a mark, and the template runs again. Where the text
changes is where the value is printed. If the text stays the same, the template has dropped the
value. This needs no knowledge of the template, and holds however it trims, escapes or reorders.
"""

import dataclasses
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from lockstep._chat.forms import TOOL_ROLES, Conversation, Message, function_of, has_parts
from lockstep._chat.template import TAG, Template, TemplateError

Path = tuple[str | int, ...]

_FIRST_MARK = 0xF0000  # Unicode's two planes for private use start here.
_MARK = re.compile(f"[{chr(_FIRST_MARK)}-\U0010ffff]")
# These keys give a call its form, and a template need not print them.
_CALL_FRAME = ("id", "index", "type")


class Probe(NamedTuple):
    # Leads from the `Conversation` to a string, a number or a Boolean.
    path: Path
    # The index of the character to replace, if the value is a string.
    character: int | None = None
    # Whether one of the template's tags follows in the same string, as `</think>` ends a thought.
    precedes_tag: bool = False

    @property
    def message(self) -> int | None:
        """The index of the message, or None for a tool's declaration or a document."""
        return int(self.path[1]) if self.path[0] == "messages" else None

    @property
    def key(self) -> str:
        """The key of the message, or else of the record, that holds the value."""
        return str(self.path[2] if self.path[0] == "messages" else self.path[0])


def _probes_of_text(text: str, path: Path, tags: set[str]) -> Iterator[Probe]:
    """Probes both ends of each stretch between the tags, at which a template may cut the text."""
    start = 0
    borders = [tag.span() for tag in TAG.finditer(text) if tag[0] in tags]
    for stop, next_start in [*borders, (len(text), len(text))]:
        stretch = text[start:stop]
        # Letters come first, as a template neither trims nor escapes them.
        for pattern in (r"\w", r"\S"):
            if (first := re.search(pattern, stretch)) and (
                last := re.search(pattern, stretch[::-1])
            ):
                for index in sorted({start + first.start(), stop - last.end()}):
                    yield Probe(path, index, precedes_tag=stop < len(text))
                break
        start = next_start


def _probes_within(value: Any, path: Path, tags: set[str]) -> Iterator[Probe]:
    if isinstance(value, str):
        found = list(_probes_of_text(value, path, tags))
        # A string may consist of tags alone.
        yield from found or _probes_of_text(value, path, set())
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _probes_within(item, (*path, key), tags)
    elif value is not None:
        yield Probe(path)


def _implied_keys(messages: list[Message]) -> set[tuple[int, str]]:
    """Returns the `tool_call_id` and `name` of replies that the order of messages already gives."""
    implied = set()
    calls: list[dict[str, Any]] = []
    replies = 0
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            calls, replies = message.get("tool_calls", []), 0
        elif message["role"] in TOOL_ROLES and replies < len(calls):
            call, given = calls[replies], message.get("tool_call_id")
            replies += 1
            if call.get("id", given) == given:
                implied.add((index, "tool_call_id"))
            elif given is not None:
                call = next((one for one in calls if one.get("id") == given), call)
            if function_of(call)["name"] == message.get("name"):
                implied.add((index, "name"))
    return implied


def list_probes(conversation: Conversation, template: Template) -> list[Probe]:
    """Returns probes for all that the template should print of the conversation."""
    probes: list[Probe] = []
    implied = _implied_keys(conversation.messages)
    for index, message in enumerate(conversation.messages):
        for key, value in message.items():
            if key == "role" or (index, key) in implied:
                continue
            for probe in _probes_within(value, ("messages", index, key), template.tags):
                is_frame = key == "tool_calls" and probe.path[4] in _CALL_FRAME
                is_type = key == "content" and has_parts(message) and probe.path[-1] == "type"
                if not is_frame and not is_type:
                    probes.append(probe)
    for index, tool in enumerate(conversation.tools or []):
        found = list(_probes_within(tool, ("tools", index), set()))
        # A template may write a tool's schema in a notation of its own, which omits keywords.
        probes += [
            probe
            for probe in found
            if probe.path[2:] in (("name",), ("function", "name"))
            or probe.path[2:] in (("description",), ("function", "description"))
        ] or found[:1]
    probes += _probes_within(conversation.documents, ("documents",), set())
    return probes


def _with_mark(
    value: Any, path: Path, character: int | None, mark: str, replaced: dict[str, str]
) -> Any:
    """Returns a copy of `value` with the mark at `path`, and notes what the mark has replaced."""
    if path:
        result = value.copy()
        result[path[0]] = _with_mark(value[path[0]], path[1:], character, mark, replaced)
        return result
    if character is None:
        return not value if isinstance(value, bool) else value + 1
    replaced[mark] = value[character]
    return value[:character] + mark + value[character + 1 :]


def _without_marks(marked: str, replaced: dict[str, str]) -> str:
    return _MARK.sub(lambda mark: replaced.get(mark[0], mark[0]), marked)


def _offset(mark: str, marked: str, text: str) -> int | None:
    """Returns the offset in `text` that the mark has taken in `marked`, if that can be told."""
    first_change = len(os.path.commonprefix([marked, text]))
    before, found, after = marked.partition(mark)
    # A number or an escaped mark shows only as a change.
    if not found or len(before) == first_change:
        return first_change
    return len(text) - len(after) - 1 if text.endswith(after) else None


def locate(
    probes: Sequence[Probe],
    conversation: Conversation,
    template: Template,
    text: str,
    add_prompt: bool = False,
) -> dict[Probe, int | None]:
    """Maps each probe that the template uses to its first offset in the conversation's `text`.

    The offset is None if a change of the value makes the template fail, or changes too much else.
    """
    if not probes:
        return {}
    marks = [chr(_FIRST_MARK + number) for number in range(len(probes))]
    fields = {key: getattr(conversation, key) for key in ("messages", "tools", "documents")}
    replaced: dict[str, str] = {}
    for probe, mark in zip(probes, marks, strict=True):
        fields = _with_mark(fields, probe.path, probe.character, mark, replaced)
    try:
        marked = template.render(dataclasses.replace(conversation, **fields), add_prompt)
    except TemplateError:
        marked = None

    if marked == text:
        return {}
    if len(probes) == 1:
        return {probes[0]: None if marked is None else _offset(marks[0], marked, text)}
    # One run places all probes if the marks are all that has changed. Otherwise some value is
    # escaped or steers the template, and halving the probes isolates it.
    if marked is not None and _without_marks(marked, replaced) == text:
        offsets = zip(probes, map(marked.find, marks), strict=True)
        return {probe: offset for probe, offset in offsets if offset >= 0}
    half = len(probes) // 2
    return locate(probes[:half], conversation, template, text, add_prompt) | locate(
        probes[half:], conversation, template, text, add_prompt
    )
