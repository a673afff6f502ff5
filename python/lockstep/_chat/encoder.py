"""Turns one record of chat data into token ids, and says which of them are targets."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from lockstep._chat.answers import found_answers, marked_answers
from lockstep._chat.forms import Conversation, PlainPair, UnusedError, read_record
from lockstep._chat.rendering import render
from lockstep._chat.template import Template
from lockstep._chat.tokens import Tokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_Ids = npt.NDArray[np.int32]
_Flags = npt.NDArray[np.bool_]


@dataclasses.dataclass(frozen=True)
class Sample:
    ids: _Ids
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
        self._tokens = Tokenizer(tokenizer)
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
            ids, is_target.tobytes(), list(dict.fromkeys(notes)), isinstance(content, Conversation)
        )

    def _encode_pair(self, pair: PlainPair) -> tuple[_Ids, _Flags]:
        end = self._tokenizer.eos_token
        if end is None:
            raise ValueError("the tokenizer has no eos_token to end a `completion`; set one")
        text = pair.prompt + pair.completion.removesuffix(end) + end
        tokens = self._tokens.encode(text, add_special_tokens=True)
        # The tokenizer may append an end of its own.
        while len(tokens) and not tokens[-1, 1:].any():
            tokens = tokens[:-1]
        return tokens[:, 0], tokens[:, 2] > len(pair.prompt)

    def _encode_conversation(
        self, conversation: Conversation, unused: list[str], notes: list[str]
    ) -> tuple[_Ids, _Flags]:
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
        ids, starts, stops = self._tokens.encode(rendering.text, add_special_tokens=False).T
        # A token that joins a prompt's last space to an answer's first word belongs to the answer.
        # As in Transformers, so does any token that reaches into a marked block.
        firsts = np.minimum(starts, stops - 1) if marked else stops - 1
        is_target = np.zeros(len(ids), np.bool_)
        for span in filter(None, spans):
            is_target |= (firsts < span.stop) & (stops > span.start)
        return ids, is_target
