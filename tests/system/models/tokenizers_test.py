"""The tokenizer gives the ids of the tokenizers library, and takes from a folder's other files what
Transformers takes. These tests run the tokenizer alone, without a job."""

import json
import random
import subprocess

import pytest
import tokenizers
import transformers
from harness import BUILT
from tokenizers import AddedToken, models, normalizers, pre_tokenizers, trainers

# The pieces of random texts and tokens. The accents compose under NFC, and ² is no part of a word.
PIECES = [*"aab <>_1²\n。中", "  ", "\u2003", "e\u0301", "\u00e9", "\u0323", "\u1100", "\u1161"]
FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def random_text(rng, most, pieces=PIECES):
    return "".join(rng.choices(pieces, k=rng.randint(1, most)))


def small_tokenizer(pattern=None):
    """Its merges cross the borders of words, so a border in another place gives other ids."""
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(
        vocab_size=700, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    rng = random.Random(0)
    tokenizer.train_from_iterator([random_text(rng, 4) for _ in range(3000)], trainer)
    steps = [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=pattern is None)]
    if pattern is not None:
        steps.insert(0, pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    return tokenizer


def tokenise(folder, texts, passage_bytes=1 << 20, code=0):
    done = subprocess.run(
        [BUILT / "tests/engine/tokenise", folder, str(passage_bytes)],
        input="".join(json.dumps(text) + "\n" for text in texts),
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == code, done.stderr
    return done.stderr if code else [json.loads(line) for line in done.stdout.splitlines()]


def assert_same_ids(folder, tokenizer, texts):
    tokenizer.save(str(folder / "tokenizer.json"))
    want = [tokenizer.encode(text).ids for text in texts]
    for passage_bytes in (7, 1 << 20):
        assert tokenise(folder, texts, passage_bytes) == want


@pytest.mark.parametrize("count", [1500, 100_000])
def test_any_number_of_added_tokens(tmp_path, count):
    tokenizer = small_tokenizer()
    names = [f"<|code_{number}|>" if number % 2 else f"w{number}" for number in range(count)]
    tokenizer.add_tokens(names)
    text = random_text(random.Random(0), 3000, [*PIECES * 5, *names[:: count // 100], names[-1]])
    assert_same_ids(tmp_path, tokenizer, [text, names[-1]])


def test_added_tokens_with_random_flags(tmp_path):
    rng = random.Random(1)
    plain = small_tokenizer().to_str()
    for _ in range(60):
        tokenizer = tokenizers.Tokenizer.from_str(plain)
        if rng.random() < 0.7:
            tokenizer.normalizer = normalizers.NFC()
        contents = {}
        for _ in range(6):
            content = random_text(rng, 3)
            # Which of two tokens wins if both have one normalised form is left to chance there.
            contents[normalizers.NFC().normalize_str(content)] = content
        for content in contents.values():
            flags = {flag: rng.random() < 0.4 for flag in FLAGS}
            # The library crashes where one token has taken in the white space that is another.
            flags["lstrip"] &= not content.isspace()
            flags["lstrip"] &= not content[0].isspace() or not flags["rstrip"]
            tokenizer.add_tokens([AddedToken(content, **flags)])
        pieces = [*PIECES, *contents.values()]
        assert_same_ids(tmp_path, tokenizer, [random_text(rng, 60, pieces) for _ in range(20)])


def test_the_stated_ids_of_added_tokens_count_as_little_as_in_the_library(tmp_path):
    tokenizer = small_tokenizer()
    tokenizer.add_tokens(["<x>", "<y>", "a"])
    file = json.loads(tokenizer.to_str())
    for token in file["added_tokens"]:
        token["id"] = 5000 - token["id"]
    file["added_tokens"].append(file["added_tokens"][-1] | {"lstrip": True})
    (tmp_path / "tokenizer.json").write_text(json.dumps(file))
    want = tokenizers.Tokenizer.from_str(json.dumps(file)).encode(text := "b <x>a <y>").ids
    assert tokenise(tmp_path, [text]) == [want]


def test_truncation_and_padding_drop_and_add_nothing(tmp_path):
    tokenizer = small_tokenizer()
    want = tokenizer.encode(text := "a b " * 9).ids
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=99)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert tokenise(tmp_path, [text]) == [want]


# PCRE2 reads each of these otherwise than the library's Oniguruma does, or finds empty matches.
@pytest.mark.parametrize(
    "pattern", [r"\s+$", r"\p{Han}+", r"\w+|[^\w\s]+", r"\W", "a*", r"(?=(1{3})+(?!1))", r"\u00e9"]
)
def test_patterns_mean_what_they_mean_in_the_library(tmp_path, pattern):
    rng = random.Random(2)
    texts = [random_text(rng, 80, [*PIECES, "11"]) for _ in range(50)]
    assert_same_ids(tmp_path, small_tokenizer(pattern), texts)


@pytest.mark.parametrize(
    ("pattern", "named"),
    [
        (r"\p{N}{1,3}+", "{1,3}+"),
        (r"[a-z&&[^b]]", "&& within a class"),
        (r"[^(\s|[.,])]+", "[ within a class"),
        (r"\h", r"\h"),
        ("(?m:a.)", "(?m:"),
        ("(?<=a)b", "(?<="),
        ("^a", "^"),
    ],
)
def test_other_patterns_are_refused(tmp_path, pattern, named):
    small_tokenizer(pattern).save(str(tmp_path / "tokenizer.json"))
    assert f"uses {named}" in tokenise(tmp_path, [], code=2)


def save_with_settings(folder, files):
    tokenizer = small_tokenizer()
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    files = {"tokenizer_config": {}} | files
    files["tokenizer_config"] = {"tokenizer_class": "TokenizersBackend"} | files["tokenizer_config"]
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return tokenizer


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config": {"split_special_tokens": True}},
        {"tokenizer_config": {"pad_token": "<x>", "eos_token": "<y>", "bos_token": "<s>"}},
        {"tokenizer_config": {"additional_special_tokens": ["<y>", "b"], "image_token": "<x>"}},
        {"tokenizer_config": {"extra_special_tokens": {"tool_token": "<y>"}}},
        {
            "tokenizer_config": {
                "added_tokens_decoder": {
                    "700": {"content": "<s>", "lstrip": True, "special": True},
                    "1000": {"content": "<x>"},
                    "999": {"content": "<y>", "rstrip": True},
                }
            },
            "added_tokens": {"a b": 1001},
        },
        {"special_tokens_map": {"eos_token": {"content": "<x>", "lstrip": True}}},
        {"special_tokens_map": {"additional_special_tokens": ["<x>"]}},
        {"added_tokens": {"<x>": 702, "<y>": 701}},
    ],
)
def test_the_folders_other_files_count_as_in_transformers(tmp_path, files):
    alone = save_with_settings(tmp_path, files)
    text = "a <s> a b <x> ab<y> a"
    want = transformers.AutoTokenizer.from_pretrained(tmp_path)(text).input_ids
    assert want != alone.encode(text).ids
    assert tokenise(tmp_path, [text]) == [want]


def test_add_bos_token_counts_as_little_as_in_transformers(tmp_path):
    settings = {"bos_token": "<s>", "add_bos_token": True, "model_max_length": 2}
    save_with_settings(tmp_path, {"tokenizer_config": settings})
    want = transformers.AutoTokenizer.from_pretrained(tmp_path)("a b a b").input_ids
    assert tokenise(tmp_path, ["a b a b"]) == [want]


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"add_prefix_space": True, "fix_mistral_regex": True}, "space and fix_mistral_regex"),
        ({"fast_tokenizer_files": ["tokenizer.4.0.json"]}, "fast_tokenizer_files"),
        ({"b_token": "<x>", "a_token": "<y>"}, "ids of the special tokens <x>, <y>"),
        ({"eos_token": 5}, "special tokens is damaged"),
    ],
)
def test_settings_that_cannot_be_followed_are_refused(tmp_path, settings, named):
    save_with_settings(tmp_path, {"tokenizer_config": settings})
    assert named in tokenise(tmp_path, [], code=2)
