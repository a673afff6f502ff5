"""The chat encoder remembers the tokens of words only where that changes no id and no offset."""

import random

import pytest
import tokenizers
import transformers
from lockstep._chat import tokens
from tokenizers import AddedToken, normalizers, pre_tokenizers, processors

PIECES = [
    *[" "] * 12,
    *"\n\r\t\x1c\x85\xa0\u2003\u2028\u3000\u180e\u200b\u0301\x00",
    *["the", "The", "HTTP", "it", "'s", "'LL", "é", "e", "世界", "🙂", "1", "2345", "٣"],
    *[".", "?!", "/", "<|end|>", "<left>", "\r\n", "x" * 40],
]
BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False)
ONLY_BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)


def split_by(pattern, behavior="isolated", invert=False):
    split = pre_tokenizers.Split(tokenizers.Regex(pattern), behavior, invert)
    return pre_tokenizers.Sequence([split, ONLY_BYTES])


def make_texts(seed):
    draws = random.Random(seed)
    return ["".join(draws.choices(PIECES, k=draws.randrange(40))) for _ in range(400)]


def make_tokenizer(added=(), **steps):
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    # Trained with no splitting, the vocabulary has tokens that would reach across any border.
    core.pre_tokenizer = ONLY_BYTES
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=700, initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator(make_texts(0), trainer)
    for name, step in ({"pre_tokenizer": BYTES} | steps).items():
        setattr(core, name, step)
    core.add_tokens(["<|end|>", "   ", AddedToken("<left>", lstrip=True), *added])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core)


PATTERNS = sorted(tokens._WORDWISE_PATTERNS)
WORDWISE = [
    {},
    {"pre_tokenizer": pre_tokenizers.Sequence([pre_tokenizers.Digits(True), BYTES])},
    {"normalizer": normalizers.NFC(), "post_processor": processors.ByteLevel(trim_offsets=False)},
    {"pre_tokenizer": split_by(PATTERNS[0], "removed", invert=True)},
    *({"pre_tokenizer": split_by(pattern)} for pattern in PATTERNS),
]
OTHERS = [
    {"pre_tokenizer": ONLY_BYTES},
    {"pre_tokenizer": pre_tokenizers.ByteLevel(add_prefix_space=True)},
    {"pre_tokenizer": split_by(r"\w+ ?")},
    {"normalizer": normalizers.Replace("e t", "x")},
    {"post_processor": processors.ByteLevel(trim_offsets=True)},
    {"added": ["the the"]},
    {"added": [AddedToken("HTTP", rstrip=True)]},
]


@pytest.mark.parametrize("settings", WORDWISE + OTHERS)
def test_ids_and_offsets_are_those_of_the_whole_text(settings, monkeypatch):
    monkeypatch.setattr(tokens, "_MOST_WORDS", 300)
    tokenizer = make_tokenizer(**settings)
    assert tokens.encodes_words_apart(tokenizer) == (settings in WORDWISE)
    ours = tokens.Tokenizer(tokenizer)
    for text in make_texts(1):
        found = ours.encode(text, add_special_tokens=False)
        assert found[:, 0].tolist() == tokenizer(text)["input_ids"], text
        # With special tokens, of which this tokenizer adds none, the text is encoded whole.
        assert found.tolist() == ours.encode(text, add_special_tokens=True).tolist(), text
