"""Runs a tokenizer of Transformers for its ids alone."""

from typing import Any


def _is_plain(tokenizer: Any) -> bool:
    """Whether calling the tokenizer does no more than its backend from `tokenizers` does."""
    methods = [getattr(type(tokenizer), name, None) for name in ("__call__", "_encode_plus")]
    return (
        hasattr(getattr(tokenizer, "backend_tokenizer", None), "encode_batch_fast")
        and not hasattr(type(tokenizer), "_switch_to_input_mode")
        and all(getattr(one, "__module__", "").startswith("transformers.tok") for one in methods)
    )


def encode_texts(tokenizer: Any, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
    """Returns the `input_ids` of `tokenizer(texts)`, without the cost of the tokens' offsets."""
    if not _is_plain(tokenizer):
        encoded = tokenizer(texts, add_special_tokens=add_special_tokens, verbose=False)
        return list(encoded["input_ids"])
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = tokenizer.split_special_tokens
    return [
        one.ids for one in backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
    ]
