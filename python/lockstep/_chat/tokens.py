"""Gives the ids and offsets of a text's tokens, as its tokenizer does.

Tokenising takes longer than all else that happens to a conversation. Most byte-level tokenizers
encode each word without regard to the others, so for those a word's tokens are remembered.
"""

import itertools
import json
import re
from typing import Any

import numpy as np
import numpy.typing as npt

# Has a row for each token: its id, and the offsets of the characters at which it starts and stops.
Tokens = npt.NDArray[np.int32]

_TOKEN_BYTES = 3 * 4
_MOST_WORDS = 1 << 17
_LONGEST_WORD = 32
# A word ends where a space follows anything but white space.
_WORD_BORDER = re.compile(r" (?<=\S )")
# In a text without any other space, `str.split` finds the borders faster.
_INNER_SPACE = re.compile(r" (?<!\S )")

# No match of these patterns reaches across such a border, and none looks beyond it.
_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_START, _UPPER, _LOWER = (
    r"[^\r\n\p{L}\p{N}]?",
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]",
)
_WORDWISE_PATTERNS = {
    # Llama 3 and Qwen 2.
    rf"{_SUFFIX}|{_START}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",
    rf"{_SUFFIX}|{_START}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",
    # Qwen 3.5.
    rf"{_SUFFIX}|{_START}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}",
    # OpenAI's o200k, and Mistral's Tekken.
    rf"{_START}{_UPPER}*{_LOWER}+{_SUFFIX}?|{_START}{_UPPER}+{_LOWER}*{_SUFFIX}?|\p{{N}}{{1,3}}"
    rf"| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",
    rf"{_START}{_UPPER}*{_LOWER}+|{_START}{_UPPER}+{_LOWER}*|\p{{N}}"
    rf"| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",
}


def is_plain(tokenizer: Any) -> bool:
    """Whether calling the tokenizer does no more than its backend from `tokenizers` does."""
    methods = [getattr(type(tokenizer), name, None) for name in ("__call__", "_encode_plus")]
    return (
        hasattr(getattr(tokenizer, "backend_tokenizer", None), "encode_batch_fast")
        and not hasattr(type(tokenizer), "_switch_to_input_mode")
        and all(getattr(one, "__module__", "").startswith("transformers.tok") for one in methods)
    )


def _steps(part: Any) -> list[dict[str, Any]]:
    """Lists the settings of each step of a normalizer, a pre-tokenizer or a post-processor."""
    try:
        whole: dict[str, Any] = (
            {"type": "Sequence"} if part is None else json.loads(part.__getstate__())
        )
    except Exception:  # A step that is written in Python has no settings to read.
        return [{"type": "unknown"}]
    if whole["type"] != "Sequence":
        return [whole]
    return [step for key, steps in whole.items() if key != "type" for step in steps]


def _splits_at_words(steps: list[dict[str, Any]]) -> bool:
    splits = False
    for index, step in enumerate(steps, 1):
        if step["type"] == "ByteLevel":
            is_last = index == len(steps)
            return is_last and not step["add_prefix_space"] and (splits or step["use_regex"])
        if step["type"] == "Split":
            is_known = step["pattern"].get("Regex") in _WORDWISE_PATTERNS
            splits = is_known and (
                step["behavior"] == "Isolated"
                or (step["behavior"], step["invert"]) == ("Removed", True)
            )
            if not splits:
                return False
        elif step["type"] != "Digits":
            return False
    return False


def encodes_words_apart(tokenizer: Any) -> bool:
    """Whether a text's tokens are certain to be those of its words, one after another."""
    if not is_plain(tokenizer):
        return False
    backend = tokenizer.backend_tokenizer
    return (
        not getattr(backend.model, "dropout", None)
        and all(step["type"] == "NFC" for step in _steps(backend.normalizer))
        and _splits_at_words(_steps(backend.pre_tokenizer))
        # A trimmed offset need not lie in its token's word.
        and not any(
            step["type"] == "Sequence" or step.get("trim_offsets")
            for step in _steps(backend.post_processor)
        )
        and not any(
            token.rstrip or token.single_word or (" " in token.content and token.content.strip())
            for token in tokenizer.added_tokens_decoder.values()
        )
    )


def _starts(words: list[str]) -> npt.NDArray[np.int32]:
    """Returns the offset of the space before each word in their text, and 0 for the first word."""
    sizes = np.fromiter(map(len, words), np.int32, len(words)) + 1
    starts: npt.NDArray[np.int32] = np.maximum(sizes.cumsum(dtype=np.int32) - sizes - 1, 0)
    return starts


class Tokenizer:
    """Wraps a fast tokenizer of Transformers."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._added_ids = set(tokenizer.added_tokens_decoder)
        self._is_wordwise = encodes_words_apart(tokenizer)
        # The bytes of the `Tokens` of each word with a space before it.
        self._words: dict[str, bytes] = {}

    def encode(self, text: str, add_special_tokens: bool) -> Tokens:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(
                f"it has half of a surrogate pair, {text[error.start]!a}; mend or remove it"
            ) from error
        if add_special_tokens or not self._is_wordwise:
            return self._encode_whole(text, add_special_tokens)
        words = _WORD_BORDER.split(text) if _INNER_SPACE.search(text) else text.split(" ")
        parts: list[Any] = list(map(self._words.get, words))
        # The first word has no space before it, and the last may have some after it.
        parts[0] = parts[-1] = None
        unknown = [index for index, part in enumerate(parts) if part is None]
        learnt = self._encode_words([words[index] for index in unknown])
        for index, part in zip(unknown, learnt, strict=True):
            parts[index] = part
        if len(self._words) > _MOST_WORDS:
            # Common words come early, so the older half is the one to keep.
            self._words = dict(itertools.islice(self._words.items(), _MOST_WORDS // 2))
        for index in unknown[1:-1]:
            if len(words[index]) <= _LONGEST_WORD:
                self._words[words[index]] = parts[index]

        tokens = np.frombuffer(bytearray().join(parts), np.int32).reshape(-1, 3)
        counts = np.fromiter(map(len, parts), np.int64, len(parts)) // _TOKEN_BYTES
        tokens[:, 1:] += _starts(words).repeat(counts)[:, None]
        return tokens

    def _encode_words(self, words: list[str]) -> list[bytes]:
        """Encodes the words as one text, which is faster than to encode each by itself."""
        tokens = self._encode_whole(" ".join(words), add_special_tokens=False)
        starts = _starts(words)
        owners = starts.searchsorted(tokens[:, 1], side="right") - 1
        tokens[:, 1:] -= starts[owners, None]
        data = tokens.tobytes()
        borders = owners.searchsorted(np.arange(len(words) + 1)) * _TOKEN_BYTES
        return [data[start:stop] for start, stop in itertools.pairwise(borders.tolist())]

    def _encode_whole(self, text: str, add_special_tokens: bool) -> Tokens:
        encoded = self._tokenizer(
            text,
            add_special_tokens=add_special_tokens,
            return_offsets_mapping=True,
            return_attention_mask=False,
            verbose=False,
        )
        ids, places = encoded["input_ids"], encoded["offset_mapping"]
        for index in itertools.compress(itertools.count(), map(self._added_ids.__contains__, ids)):
            # An added token may swallow the spaces around it, and those must not decide its side.
            start, stop = places[index]
            if core := text[start:stop].strip():
                start = text.index(core, start)
                places[index] = (start, start + len(core))
        tokens = np.empty((len(ids), 3), np.int32)
        tokens[:, 0] = ids
        tokens[:, 1:] = np.fromiter(itertools.chain.from_iterable(places), np.int32).reshape(-1, 2)
        return tokens
