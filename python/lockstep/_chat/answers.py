"""Finds the answers in a conversation's text: from after each header through its end token.

An answer starts where the prompt for it ends, and stops where the conversation up to it ends. Many
templates print those shorter conversations differently, so they need not be prefixes of the text.
Then both texts are followed from the last message that they share.
"""

import functools
import os
import re
from typing import NamedTuple

from lockstep._chat.forms import Conversation
from lockstep._chat.probes import locate
from lockstep._chat.rendering import Rendering, first_messages
from lockstep._chat.template import TAG, Template, TemplateError

# Texts are compared in these units, so that `<think>` shares nothing with `<tool_call>`.
_UNIT = re.compile(rf"{TAG.pattern}|\w+|.", re.DOTALL)
_PUNCTUATION = re.compile(rf"(?:{TAG.pattern}|\W)+\Z")
_QUESTION = {"role": "user", "content": "Question"}
_ANSWER = {"role": "assistant", "content": "Reply"}


class _Habits(NamedTuple):
    """What is needed where a template's shorter conversations do not end at a turn's border."""

    # What the template prints between a user's turn and an answer.
    header: str = ""
    # The assistant's header, if the template adds it after every conversation.
    header_trailing: str = ""
    # The tags that end the last answer and an earlier one, if they differ.
    ends: tuple[str, str] | None = None
    # Whether anything but spaces follows an answer that ends the conversation.
    closes_answers: bool = True


def _follow(
    expected: str, text: str, start: int, ends: tuple[str, str] | None = None
) -> tuple[int, list[str]]:
    """Reads `text` from `start` for as long as it agrees with `expected`.

    The text may skip ahead to a tag, as when it lacks a thought, and may have the second of `ends`
    for the first. Returns the offset reached, and the units of `expected` that are left.
    """
    left = _UNIT.findall(expected)[::-1]
    for unit in _UNIT.finditer(text, start):
        if left and (left[-1], unit[0]) == ends:
            left[-1] = unit[0]
        elif TAG.fullmatch(unit[0]) and unit[0] in left:
            while left[-1] != unit[0]:
                left.pop()
        if not left or left[-1] != unit[0]:
            break
        left.pop()
        start = unit.end()
    return start, left[::-1]


def _trailing_header(asked: str, after_answer: str) -> str:
    """Returns the header with which a question and an answer both end, if there is one."""
    units = [_UNIT.findall(text)[::-1] for text in (asked, after_answer)]
    shared = "".join(list(os.path.commonprefix(units))[::-1]).lstrip()
    # The user's turn may end with the same token as the assistant's, which is no part of a header.
    closing = re.match(rf"(?:{TAG.pattern})\s*", shared)
    is_all = after_answer.lstrip() == shared
    if closing and (is_all or closing.end() < len(shared)):
        return shared[closing.end() :]
    return "" if is_all else shared


@functools.lru_cache(maxsize=16)
def _habits(template: Template) -> _Habits:
    """Learns the template's habits from the plainest conversation."""
    try:
        prompt = template.render(Conversation([_QUESTION]), add_prompt=True)
        asked, answered, continued = (
            template.render(Conversation([_QUESTION, _ANSWER, _QUESTION][:count]))
            for count in (1, 2, 3)
        )
    except TemplateError:
        return _Habits()
    before, _, after = answered.rpartition(_ANSWER["content"])
    last, earlier = TAG.match(after), TAG.match(continued.rpartition(_ANSWER["content"])[2])
    ends = (last[0], earlier[0]) if last and earlier and last[0] != earlier[0] else None
    habits = _Habits(ends=ends, closes_answers=bool(after.strip()))
    if prompt != asked:
        added = prompt[len(os.path.commonprefix([prompt, asked])) :]
        start = len(prompt) - len(added)
        return habits._replace(header=answered[start : _follow(added, answered, start)[0]])
    if before.startswith(asked) and before[len(asked) :].strip():
        return habits._replace(header=before[len(asked) :])
    return habits._replace(header_trailing=_trailing_header(asked, after))


class _Finder:
    def __init__(self, rendering: Rendering, template: Template) -> None:
        self._conversation = rendering.conversation
        self._text = rendering.text
        self._offsets = rendering.offsets
        self._unplaced = {probe.message for probe in rendering.unplaced if probe.key == "content"}
        self._template = template
        self._habits = _habits(template)

    def span(self, index: int) -> range:
        """Returns the place of the answer that is message `index`."""
        own = {probe: at for probe, at in self._offsets.items() if probe.message == index}
        body = [at for probe, at in own.items() if probe.key != "name"]
        name = [at for probe, at in own.items() if probe.key == "name"]
        stop = self._stop(index)
        span = range(self._start(index, min(body, default=stop), name), stop)
        # The prompt may supply an answer's first letters, so the body may start before the span.
        whole = range(min([span.start, *body]), stop)
        others = (at for probe, at in self._offsets.items() if probe.message != index)
        if max([span.start - 1, *body]) >= stop or any(at in whole for at in others):
            raise self._not_found(index)
        return span

    def opening(self) -> range:
        """Returns the place of the first message, with all that the template prints before it."""
        return range(self._stop(0))

    def _start(self, index: int, limit: int, name: list[int]) -> int:
        """`limit` is the offset of the answer's first letter, and `name` has those of its name."""
        before = first_messages(self._conversation, index)
        prompt = self._template.render(before, add_prompt=True)
        start, left = self._reach(before, prompt, prompt, add_prompt=True)
        header = self._habits.header
        place = self._text.find(header, start, limit)
        if header.strip() and place >= 0 and not self._text.endswith(header, 0, start):
            # The prompt lacks the header, as when the template ignores `add_generation_prompt`.
            return place + len(header)
        if left and name and start <= max(name) < limit:
            # The header holds the speaker's name, and ends as the prompt's header does.
            ending = _PUNCTUATION.search("".join(left))
            place = self._text.find(ending[0], max(name), limit) if ending else -1
            if not ending or place < 0:
                raise self._not_found(index)
            return place + len(ending[0])
        return start

    def _stop(self, index: int) -> int:
        through = first_messages(self._conversation, index + 1)
        is_all = index + 1 == len(self._conversation.messages)
        text = self._text if is_all else self._template.render(through)
        expected = text.removesuffix(self._habits.header_trailing)
        return self._reach(through, text, expected, add_prompt=False)[0]

    def _reach(
        self, part: Conversation, rendered: str, expected: str, add_prompt: bool
    ) -> tuple[int, list[str]]:
        """Returns the offset in the text at which the first messages, `part`, end.

        `rendered` is their own text, and `expected` is that less any surplus end. The units at the
        end of `expected` that the whole text lacks are returned too.
        """
        if self._text.startswith(expected):
            return len(expected), []
        if len(part.messages) - 1 in self._unplaced:
            raise self._not_found(len(part.messages) - 1)
        shared = [
            probe
            for probe in self._offsets
            if probe.message is not None and probe.message < len(part.messages)
        ]
        for probe in sorted(shared, key=self._offsets.__getitem__, reverse=True):
            offset = locate([probe], part, self._template, rendered, add_prompt).get(probe)
            if offset is not None:
                start = self._offsets[probe]
                return _follow(expected[offset:], self._text, start, self._habits.ends)
        return _follow(expected, self._text, 0, self._habits.ends)

    def _not_found(self, index: int) -> ValueError:
        return ValueError(
            f"the chat template mixes {self._conversation.names[index]} with other messages, so "
            "its end or start is unknown; use a template with {% generation %} marks"
        )


def _overlap(one: range, other: range) -> bool:
    return one.start < other.stop and other.start < one.stop


def found_answers(rendering: Rendering, template: Template, notes: list[str]) -> list[range]:
    """Returns the places of the answers to train on, under a template with no marks."""
    answers = rendering.conversation.answers
    if 0 in answers:
        notes.append(
            "an assistant's message that opens a conversation has no prompt, and is not a target; "
            "to train on it, put a system message before it"
        )
    if not _habits(template).closes_answers:
        notes.append(
            "the chat template ends an answer with no token, so the model does not learn to stop; "
            "to teach that, use a template whose `generation` marks include an end"
        )
    finder = _Finder(rendering, template)
    return [finder.span(index) for index in answers if index > 0]


def marked_answers(
    marked: list[range], rendering: Rendering, template: Template, notes: list[str]
) -> list[range]:
    """Returns those of the template's `marked` places that belong to answers to train on."""
    conversation = rendering.conversation
    for index in conversation.answers:
        own = [at for probe, at in rendering.offsets.items() if probe.message == index]
        if own and not any(max(own) in span for span in marked):
            notes.append(
                "the chat template's `generation` marks leave out an answer or its end, so that is "
                "not a target; to train on it, mark it in the template"
            )
    roles = [message["role"] for message in conversation.messages]
    if roles.count("assistant") == len(conversation.answers):
        return marked

    finder = _Finder(rendering, template)
    wanted = [finder.span(index) for index in conversation.answers if index > 0]
    for index, role in enumerate(roles):
        if role != "assistant" or index in conversation.answers:
            continue
        unwanted = finder.span(index) if index > 0 else finder.opening()
        dropped = [span for span in marked if _overlap(span, unwanted)]
        if any(_overlap(span, other) for span in dropped for other in wanted):
            raise ValueError(
                f"{conversation.names[index]} is not to be trained on, but the chat template puts "
                "it in one `generation` block with an answer; give both the same `weight`"
            )
        marked = [span for span in marked if span not in dropped]
    return marked
