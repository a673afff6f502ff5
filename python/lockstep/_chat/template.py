"""Runs a tokenizer's chat template, always through Transformers' `apply_chat_template`."""

import inspect
import re
from typing import TYPE_CHECKING

import jinja2
import jinja2.meta

from lockstep._chat.forms import Conversation

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# A template's markup, such as `<|im_end|>`, `</think>` or `[/INST]`.
TAG = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{1,40}\]")

_GENERATION = re.compile(r"\{%([-+]?)\s*generation\s*([-+]?)%\}")
_END_GENERATION = re.compile(r"\{%([-+]?)\s*endgeneration\s*([-+]?)%\}")
# Unicode sets these two characters aside for a program's internal use.
_OPEN, _CLOSE = "\ufdd0", "\ufdd1"


class TemplateError(ValueError):
    """The template raised an exception, which is the `__cause__`."""


class Template:
    """The Jinja template `source`, with the special tokens of `tokenizer`."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", source: str) -> None:
        self._tokenizer = tokenizer
        self._source = source
        # This copy also prints where each `generation` block opens and closes. Transformers' own
        # mask is wrong if a block is in a macro, or if no token covers its first or last character.
        self._marking_source = _END_GENERATION.sub(
            rf'{{%\1 endgeneration %}}{{% print "{_CLOSE}" \2%}}',
            _GENERATION.sub(rf'{{%\1 print "{_OPEN}" %}}{{% generation \2%}}', source),
        )
        plain = _END_GENERATION.sub("", _GENERATION.sub("", source))
        try:
            tree = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(plain)
            read = jinja2.meta.find_undeclared_variables(tree)
        except jinja2.TemplateError as error:
            raise ValueError(f"the chat template is not valid Jinja: {error}") from error
        options = inspect.signature(tokenizer.apply_chat_template).parameters
        # The names that `chat_template_kwargs` can set.
        self.variables = read - {"messages", *options}
        self.tags = set(TAG.findall(source))

    def render(self, conversation: Conversation, add_prompt: bool = False) -> str:
        """Returns the conversation's text, which `add_prompt` ends with an assistant's header."""
        return self._run(self._source, conversation, add_prompt)

    def marked_spans(self, conversation: Conversation, text: str) -> list[range]:
        """Returns the parts of the conversation's `text` that are in `generation` blocks."""
        if self._marking_source == self._source:
            return []
        parts = re.split(f"([{_OPEN}{_CLOSE}])", self._run(self._marking_source, conversation))
        marks = parts[1::2]
        if "".join(parts[::2]) != text or marks != [_OPEN, _CLOSE] * (len(marks) // 2):
            raise ValueError(
                "the chat template nests its `generation` blocks or edits their text; "
                "use a template that prints each block as it is"
            )
        borders = [0]
        for part in parts[::2]:
            borders.append(borders[-1] + len(part))
        return [range(*pair) for pair in zip(borders[1::2], borders[2::2], strict=False)]

    def _run(self, source: str, conversation: Conversation, add_prompt: bool = False) -> str:
        try:
            text = self._tokenizer.apply_chat_template(
                conversation.messages,
                tools=conversation.tools,
                documents=conversation.documents,
                chat_template=source,
                add_generation_prompt=add_prompt,
                tokenize=False,
                **conversation.variables,
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise TemplateError(f"the chat template failed: {error}") from error
        return str(text)
