"""Renders a conversation so that all of it is in the text, or says what the template would lose."""

import contextlib
import dataclasses
import json
from collections.abc import Collection, Iterator

import jinja2

from lockstep._chat.forms import TOOL_ROLES, Conversation, UnusedError, function_of, has_parts
from lockstep._chat.probes import Probe, list_probes, locate
from lockstep._chat.spellings import THOUGHT_KEYS, spellings
from lockstep._chat.template import Template, TemplateError

_MAX_NAMED = 5


@dataclasses.dataclass(frozen=True)
class Rendering:
    # The conversation in the spelling that the template was given.
    conversation: Conversation
    text: str
    # The offset in `text` of each probe that is printed.
    offsets: dict[Probe, int]
    # The probes that the template uses, at an offset that is not known.
    unplaced: list[Probe]
    # The probes that the template has dropped, other than those of thoughts.
    lost: list[Probe]
    # What the template has printed as a Python value or has quoted twice.
    garbled: list[str]
    notes: list[str]


def first_messages(conversation: Conversation, count: int) -> Conversation:
    return dataclasses.replace(conversation, messages=conversation.messages[:count])


def _garbled(conversation: Conversation, template: Template, text: str) -> Iterator[str]:
    def is_quoted(value: object) -> bool:
        return any(json.dumps(value, ensure_ascii=plain) in text for plain in (False, True))

    for index, (name, message) in enumerate(
        zip(conversation.names, conversation.messages, strict=True)
    ):
        content = message.get("content", "")
        if has_parts(message):
            if any(repr(part) in text or is_quoted(part) for part in content or [content]):
                yield f"prints the list of parts of {name} as it is; give the content as a string"
        elif isinstance(content, dict | bool):
            if message["role"] not in TOOL_ROLES and repr(content) in text:
                yield f"prints the `content` of {name} as a Python value; give it as a string"
        elif content is None and "None" in text:
            emptied = list(conversation.messages)
            emptied[index] = message | {"content": ""}
            with contextlib.suppress(TemplateError):
                other = template.render(dataclasses.replace(conversation, messages=emptied))
                if other.count("None") < text.count("None"):
                    yield f'prints the null `content` of {name} as "None"; give it as a string'
        for function in map(function_of, message.get("tool_calls", [])):
            if isinstance(function.get("arguments"), str) and is_quoted(function["arguments"]):
                yield f"quotes the `arguments` of {name} as a string; give them as a JSON object"


def _dropped_thoughts(
    index: int,
    lost: list[Probe],
    printed: Collection[Probe],
    conversation: Conversation,
    template: Template,
) -> tuple[list[Probe], list[Probe]]:
    """Of the `lost` probes of the answer `index`, returns those that are in a thought.

    The first list has those that the template prints while the answer is the last message. The
    second has those that it always cuts from the start of the content.
    """
    message = conversation.messages[index]
    own = [probe for probe in lost if probe.message == index]
    inline = [
        probe
        for probe in own
        if probe.key == "content"
        and (
            probe.precedes_tag
            or any(other.path == probe.path and other > probe for other in printed)
        )
    ]
    thoughts = [
        probe
        for probe in own
        if probe in inline
        or any(key in probe.path for key in THOUGHT_KEYS)
        # Some templates take the content of a message with calls for a thought.
        or (probe.key == "content" and "tool_calls" in message)
    ]
    if not thoughts:
        return [], []
    so_far = first_messages(conversation, index + 1)
    forgotten = locate(thoughts, so_far, template, template.render(so_far))
    return list(forgotten), [probe for probe in inline if probe not in forgotten]


def _render_as_spelt(conversation: Conversation, template: Template) -> Rendering:
    text = template.render(conversation)
    probes = list_probes(conversation, template)
    found = locate(probes, conversation, template, text)
    lost = [probe for probe in probes if probe not in found]
    notes = []
    for index in sorted({probe.message for probe in lost if probe.message is not None}):
        if conversation.messages[index]["role"] != "assistant":
            continue
        forgotten, cut_out = _dropped_thoughts(index, lost, found, conversation, template)
        lost = [probe for probe in lost if probe not in forgotten and probe not in cut_out]
        if forgotten and index in conversation.answers:
            notes.append(
                "the chat template leaves out the thoughts of earlier answers, so those are not "
                "trained on; to train on one, end a line with its answer"
            )
        if cut_out and index in conversation.answers:
            notes.append(
                "the chat template cuts the thought out of the `content` of every answer, so it is "
                "not trained on; to train on it, use a template that keeps it"
            )
    offsets = {probe: offset for probe, offset in found.items() if offset is not None}
    unplaced = [probe for probe in found if probe not in offsets]
    garbled = list(_garbled(conversation, template, text))
    return Rendering(conversation, text, offsets, unplaced, lost, garbled, notes)


def _explain_loss(lost: list[Probe], given: Conversation) -> ValueError:
    names: dict[str, None] = {}
    keys: dict[str, None] = {}
    advice = "remove that, or use a template that prints it"
    for probe in lost:
        if probe.message is None:
            inner = f"`{probe.path[2]}` of " if probe.key == "documents" else ""
            names[f"{inner}`{probe.key}`"] = keys[probe.key] = None
            continue
        message, name, key = given.messages[probe.message], given.names[probe.message], probe.key
        if key == "content":
            extra = f"`{probe.path[-1]}` in " if has_parts(message) else ""
            names[f"{extra}the `content` of {name}, whose role is {message['role']!r}"] = None
            if message["role"] == "developer":
                advice = "write that role as 'system'"
            continue
        if key in THOUGHT_KEYS and key not in message:
            key = next(one for one in THOUGHT_KEYS if one in message)
        names[f"`{key}` of {name}"] = keys[key] = None
    listed = " and ".join(list(names)[:_MAX_NAMED])
    if len(names) > _MAX_NAMED:
        listed += f" and {len(names) - _MAX_NAMED} more"
    if "train" in keys:
        advice = "in place of Axolotl's `train`, give a message a `weight` of 0 or 1"
    problem = f"the chat template leaves out {listed}; {advice}"
    if keys:
        return UnusedError(f"{problem}; to train without it,", list(keys))
    return ValueError(problem)


def render(
    conversation: Conversation, template: Template, allow_unused: Collection[str]
) -> Rendering:
    """Renders the first spelling of the conversation of which the template loses nothing.

    Raises ValueError if there is none, unless all that is lost has its key in `allow_unused`.
    """
    allowed = set(allow_unused)
    if not allowed.isdisjoint(THOUGHT_KEYS):
        allowed.update(THOUGHT_KEYS)

    def refused(rendering: Rendering) -> list[Probe]:
        return [probe for probe in rendering.lost if probe.key not in allowed]

    def faults(rendering: Rendering) -> tuple[int, int]:
        values = {probe.path[:3] for probe in refused(rendering)}
        return len(values) + len(rendering.garbled), len({one.path[:3] for one in rendering.lost})

    renderings, errors = [], []
    for messages in spellings(conversation.messages):
        try:
            rendering = _render_as_spelt(
                dataclasses.replace(conversation, messages=messages), template
            )
        except TemplateError as error:
            errors.append(error)
            continue
        if not rendering.lost and not rendering.garbled:
            return rendering
        renderings.append(rendering)

    # What a template says in its own words explains more than its failure on a value's type.
    stated = [error for error in errors if type(error.__cause__) is jinja2.TemplateError]
    if not renderings:
        raise (stated or errors)[0]
    best = min(renderings, key=faults)
    if refused(best):
        raise _explain_loss(refused(best), conversation)
    if best.garbled:
        raise ValueError(f"the chat template {best.garbled[0]}")
    return best
