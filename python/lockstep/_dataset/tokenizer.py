"""Loads and runs a tokenizer, and describes it for the engine."""

import itertools
from pathlib import Path
from typing import Any

import transformers

from lockstep._chat.tokens import is_plain
from lockstep._errors import PreparationError, summary


def load_tokenizer(folder: Path) -> Any:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # Each class of tokenizer fails in a way of its own.
        raise PreparationError(
            f"Transformers cannot load the tokenizer in {folder}, and code in a model's folder is "
            f"never run: {summary(error)}"
        ) from error
    # Given no files, Transformers makes a tokenizer that has only its special tokens.
    if len(tokenizer) <= len(tokenizer.get_added_vocab()) + 1:
        raise PreparationError(
            f"{folder} has no tokenizer; save the model's tokenizer there, or give another folder "
            "as data.tokenizer"
        )
    return tokenizer


def encode_texts(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    """Returns the `input_ids` of `tokenizer(texts)`, without the cost of the tokens' offsets."""
    if not is_plain(tokenizer):
        encoded = tokenizer(texts, verbose=False)
        return list(encoded["input_ids"])
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = tokenizer.split_special_tokens
    return [one.ids for one in backend.encode_batch_fast(texts)]


def describe_tokenizer(tokenizer: Any) -> dict[str, Any]:
    """Returns what the engine needs in order to pad and to truncate as the tokenizer would."""
    added = tokenizer("a", return_special_tokens_mask=True)["special_tokens_mask"]
    before = len(list(itertools.takewhile(bool, added)))
    pads = (tokenizer.pad_token_id, tokenizer.eos_token_id, 0)
    return {
        "pad_token": next(token for token in pads if token is not None),
        "special_before": before,
        "special_after": sum(added) - before,
        "truncation_side": tokenizer.truncation_side,
    }


def has_template(tokenizer: Any, choice: str) -> bool:
    """Whether `choice` is the name or the text of one of the tokenizer's own chat templates."""
    own = tokenizer.chat_template or {}
    templates = own if isinstance(own, dict) else {"default": own}
    return choice in templates or choice.strip() in map(str.strip, templates.values())
