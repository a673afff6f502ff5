"""Turns one record of chat data into token ids, and says which of them are targets."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from lockstep._chat.answers import found_answers, marked_answers
from lockstep._chat.forms import Conversation, PlainPair, UnusedError, read_record
from lockstep._chat.rendering import render
from lockstep._chat.template import Template

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclasses.dataclass(frozen=True)
class Sample:
    ids: list[int]
    # Has a 0 or a 1 for each token.
    is_target: bytes
    # Warnings for the user. Their words do not depend on the record, so a caller can count them.
    notes: list[str]
    used_template: bool


class ChatEncoder:
    """Encodes records, each independently of the others. The options are those of `write_chat`."""

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        *,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        allow_unused: Collection[str] = (),
    ) -> None:
        if not getattr(tokenizer, "is_fast", False):
            raise ValueError(
                f"a {type(tokenizer).__name__} gives no offsets of tokens; give a fast tokenizer, "
                "as AutoTokenizer loads it from a tokenizer.json"
            )
        names = sorted(tokenizer.chat_template) if isinstance(tokenizer.chat_template, dict) else []
        if chat_template is not None and chat_template not in names and "{" not in chat_template:
            raise ValueError(
                f"the tokenizer has no chat template named {chat_template!r}; "
                f"give a template's text{f', or one of {names}' if names else ''}"
            )
        self._tokenizer = tokenizer
        self._choice = chat_template
        self._variables = dict(chat_template_kwargs or {})
        self._allow_unused = {allow_unused} if isinstance(allow_unused, str) else set(allow_unused)
        self._added_ids = set(tokenizer.added_tokens_decoder)
        self._templates: dict[str, Template] = {}

    def encode(self, record: Any, answer_key: str = "completion") -> Sample:
        """Raises ValueError if the record is bad, or if the template would lose a part of it."""
        notes: list[str] = []
        content, unused = read_record(record, self._allow_unused, notes, answer_key)
        if isinstance(content, PlainPair):
            ids, is_target = self._encode_pair(content)
        else:
            ids, is_target = self._encode_conversation(content, unused, notes)
        notes += [
            f"the key `{key}` is not used; to accept that, list it in allow_unused"
            for key in unused
        ]
        return Sample(
            ids, bytes(is_target), list(dict.fromkeys(notes)), isinstance(content, Conversation)
        )

    def _encode_pair(self, pair: PlainPair) -> tuple[list[int], list[bool]]:
        end = self._tokenizer.eos_token
        if end is None:
            raise ValueError("the tokenizer has no eos_token to end a `completion`; set one")
        text = pair.prompt + pair.completion.removesuffix(end) + end
        ids, places = self._tokenize(text, add_special_tokens=True)
        # The tokenizer may append an end of its own.
        while places and places[-1] == (0, 0):
            del ids[-1], places[-1]
        return ids, [stop > len(pair.prompt) for _, stop in places]

    def _encode_conversation(
        self, conversation: Conversation, unused: list[str], notes: list[str]
    ) -> tuple[list[int], list[bool]]:
        if self._choice is None and not self._tokenizer.chat_template:
            raise ValueError(
                "the tokenizer has no chat template; give one as chat_template, or take the "
                "tokenizer of the model's instruction-tuned version"
            )
        source = self._tokenizer.get_chat_template(self._choice, conversation.tools)
        if source not in self._templates:
            self._templates[source] = Template(self._tokenizer, source)
        template = self._templates[source]

        if misplaced := [key for key in unused if key in template.variables]:
            raise UnusedError(
                f"`{misplaced[0]}` is a variable of the chat template; move it into "
                "`chat_template_kwargs`, or to train without it,",
                misplaced,
            )
        variables = self._variables | conversation.variables
        if unread := sorted(variables.keys() - template.variables - self._allow_unused):
            raise UnusedError(
                f"`chat_template_kwargs` has `{unread[0]}`, which is no variable of the chat "
                "template; remove it, or",
                unread,
            )
        variables = {key: variables[key] for key in variables if key in template.variables}
        rendering = render(
            dataclasses.replace(conversation, variables=variables), template, self._allow_unused
        )
        notes += rendering.notes

        marked = template.marked_spans(rendering.conversation, rendering.text)
        if marked:
            spans = marked_answers(marked, rendering, template, notes)
        else:
            spans = found_answers(rendering, template, notes)
        in_answer = bytearray(len(rendering.text))
        for span in spans:
            in_answer[span.start : span.stop] = b"\1" * len(span)
        ids, places = self._tokenize(rendering.text, add_special_tokens=False)
        # A token that joins a prompt's last space to an answer's first word belongs to the answer.
        # As in Transformers, so does any token that reaches into a marked block.
        return ids, [
            any(in_answer[min(start, stop - 1) if marked else stop - 1 : stop])
            for start, stop in places
        ]

    def _tokenize(
        self, text: str, add_special_tokens: bool
    ) -> tuple[list[int], list[tuple[int, int]]]:
        """Returns the ids of the text's tokens, and the offsets at which each starts and stops."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(
                f"it has half of a surrogate pair, {text[error.start]!a}; mend or remove it"
            ) from error
        encoding = self._tokenizer(
            text, add_special_tokens=add_special_tokens, return_offsets_mapping=True
        )
        ids, places = encoding["input_ids"], encoding["offset_mapping"]
        for index, (start, stop) in enumerate(places):
            # An added token may swallow the spaces around it, and those must not decide its side.
            if ids[index] in self._added_ids and (core := text[start:stop].strip()):
                start = text.index(core, start)
                places[index] = (start, start + len(core))
        return ids, places
