"""Text gets the ids of the tokenizers library. A run on those ids is the reference, and takes every
sample, so IDENTICAL means that the ids are equal."""

import inspect
import json
import pydoc_data.topics

import numpy as np
import pytest
import tokenizers
import transformers
from harness import TINY_LLAMA, sweep, tiny_job
from tokenizers import models, normalizers, pre_tokenizers, processors, trainers

pytestmark = pytest.mark.usefixtures("shared_cluster")

PASSAGES = [
    # English prose and code that come with Python.
    pydoc_data.topics.topics["execmodel"],
    inspect.getsource(json.decoder),
    "I'M sure they'LL say it's 1234567.89, or ٣٤٥ and ½.",
    "\n\n\n  \tIndented,   spaced \u00a0\u2003\u180e out. ",
    "同じジョブはどのメッシュでも同じビットになる。任何网格都给出相同的结果！\n",
    "같은 작업은 같은 비트를 낸다.",
    "👩‍👩‍👧‍👦 🇯🇵👍🏽🎉🎉 cafe\u0301 café \u212b \u1100\u1161 Ωμέγα привет नमस्ते",
    "one<|end|>two <|end|>\n<|end|><|end|>x  <mask>  y <|en" + " " * 3000 + "\n" + "a" * 3000,
]
WORDS = r"(?i:'[stmd]|'re|'ve|'ll)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
WORDS += r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def make_tokenizer(style):
    tokenizer = tokenizers.Tokenizer(models.BPE(ignore_merges=style == "split"))
    steps = [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=style != "split")]
    if style == "digits":
        steps.insert(0, pre_tokenizers.Digits(individual_digits=True))
    if style == "split":
        steps.insert(0, pre_tokenizers.Split(tokenizers.Regex(WORDS), "isolated"))
        tokenizer.normalizer = normalizers.NFC()
        tokenizer.post_processor = processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", 1)]
        )
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    trainer = trainers.BpeTrainer(
        vocab_size=1500,
        special_tokens=["<|end|>", "<s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
    )
    tokenizer.train_from_iterator(PASSAGES, trainer)
    tokenizer.add_tokens([tokenizers.AddedToken("<mask>", lstrip=True, rstrip=True)])
    return tokenizer


def text_job(cli, tokenizer, name):
    (cli.folder / "model").mkdir(exist_ok=True)
    tokenizer.save(str(cli.folder / "model/tokenizer.json"))
    config = {"model_type": "llama", "vocab_size": tokenizer.get_vocab_size(), "eos_token_id": 0}
    config |= {
        "hidden_size": 2,
        "intermediate_size": 1,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }
    (cli.folder / "model/config.json").write_text(json.dumps(config))
    return tiny_job(
        model={"hugging_face": "model", "init": "random"},
        data={"text": name, "sequence_length": 16},
    )


def assert_has_ids(cli, job, ids):
    np.save(cli.folder / "ids.npy", ids)
    reference = {"data": {"tokens": "ids.npy", "sequence_length": 16}}
    job = job | {
        "epochs": 1,
        "batch_size": 64,
        "compare": {"reference": reference, "candidates": [{}]},
    }
    del job["steps"]
    assert cli.json("run", cli.write(job))["verdict"] == "IDENTICAL"


def assert_plain_text_matches(cli, tokenizer, text):
    (cli.folder / "corpus.txt").write_bytes(text.encode())
    assert_has_ids(cli, text_job(cli, tokenizer, "corpus.txt"), tokenizer.encode(text).ids)


@pytest.mark.parametrize("style", ["plain", "digits", "split"])
def test_prose_code_cjk_and_emoji(cli, style):
    assert_plain_text_matches(cli, make_tokenizer(style), "".join(PASSAGES) + " the end" * 16)


def test_a_job_reads_the_files_beside_tokenizer_json(cli):
    tokenizer, text = make_tokenizer("plain"), "a <tool> call<|end|>" * 16
    (cli.folder / "corpus.txt").write_text(text)
    job = text_job(cli, tokenizer, "corpus.txt")
    size = tokenizer.get_vocab_size()
    job["model"]["config"] = {"vocab_size": size + 1}
    settings = cli.folder / "model/tokenizer_config.json"
    added = {str(size): {"content": "<tool>", "special": False}}
    settings.write_text(json.dumps({"added_tokens_decoder": added, "split_special_tokens": True}))
    ids = transformers.TokenizersBackend.from_pretrained(cli.folder / "model")(text).input_ids
    assert ids.count(size) == 16
    assert_has_ids(cli, job, ids)
    settings.write_text(json.dumps({"add_prefix_space": True}))
    assert "tokenizer_config.json: it sets add_prefix_space" in cli.refusal(job)


def test_an_export_warns_of_a_tokenizer_that_the_job_did_not_use(cli):
    (cli.folder / "corpus.txt").write_text("the end " * 16)
    job = text_job(cli, make_tokenizer("plain"), "corpus.txt")
    job["data"]["tokenizer"] = "bytes"
    assert "was trained on bytes" in cli("run", cli.write(job), "--out", "out").stderr


def test_1500_added_tokens(cli):
    tokenizer = make_tokenizer("plain")
    tokenizer.add_tokens(names := [f"<|reserved_special_token_{n}|>" for n in range(1500)])
    assert_plain_text_matches(cli, tokenizer, " the end".join(names[::-7]))


TAILS = {
    "token": "<|end|>",
    "accents": "e\u0301\u0301",
    "emoji": "🎉🎉",
    "spaces": "\n" + " " * 3000 + "\n",
}


# The file is read a MiB at a time, and the first read ends within the tail.
@pytest.mark.parametrize("kind", sweep(TAILS, quick=["spaces"]))
def test_nothing_changes_where_a_read_ends(cli, kind):
    tail, head = TAILS[kind], ("a" * 2047 + " ") * 512
    text = head[: (1 << 20) - len(tail.encode()) + 2] + tail + " the end" * 16
    assert_plain_text_matches(cli, make_tokenizer("split"), text)


def test_json_lines_as_people_save_them(cli):
    tokenizer = make_tokenizer("split")
    lines = [json.dumps({"id": 1, "body": text}, ensure_ascii=len(text) > 100) for text in PASSAGES]
    (cli.folder / "corpus.jsonl").write_bytes(("\ufeff" + "\r\n\r\n".join(lines)).encode())
    job = text_job(cli, tokenizer, "corpus.jsonl")
    error = cli.refusal(job)
    assert f"corpus.jsonl: {len(PASSAGES)} errors" in error
    assert 'line 1: it has no string under the key "text", only "body" (string), "id"' in error
    job["data"]["field"] = "body"
    assert_has_ids(
        cli, job, [token for text in PASSAGES for token in [*tokenizer.encode(text).ids, 0]]
    )


def test_bytes_of_a_file_with_crlf_and_a_byte_order_mark(cli):
    text = "".join(PASSAGES)
    (cli.folder / "corpus.txt").write_bytes(("\ufeff" + text.replace("\n", "\r\n")).encode())
    data = {"text": "corpus.txt", "tokenizer": "bytes", "sequence_length": 16}
    assert "the model's vocab_size is 101" in cli.refusal(tiny_job(data=data))
    assert_has_ids(
        cli,
        tiny_job(model={"llama": TINY_LLAMA | {"vocab_size": 256}}, data=data),
        list(text.encode()),
    )


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [
        ("a.txt", ("words\n" * 99 + "café").encode("latin-1"), "line 100: this is not UTF-8"),
        ("a.jsonl", b'{"messages": []}', "lockstep.write_chat"),
    ],
)
def test_a_wrong_text_file_is_refused(cli, name, content, named):
    (cli.folder / name).write_bytes(content)
    assert named in cli.refusal(text_job(cli, make_tokenizer("plain"), name))


def test_another_kind_of_tokenizer_is_refused(cli):
    tokenizer = make_tokenizer("plain")
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    (cli.folder / "a.txt").write_text("words " * 99)
    assert "tokenizer.json: its pre-tokenizer is Metaspace" in cli.refusal(
        text_job(cli, tokenizer, "a.txt")
    )


def from_hub(name):
    import huggingface_hub

    return tokenizers.Tokenizer.from_file(huggingface_hub.hf_hub_download(name, "tokenizer.json"))


@pytest.mark.full
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_real_tokenizers(cli, name):
    text = "".join(PASSAGES) + "<|endoftext|><|im_start|>user\n" + " the end" * 16
    assert_plain_text_matches(cli, from_hub(name), text)


@pytest.mark.full
def test_memory_is_the_same_for_100_mb_and_1_gb(cli):
    job = text_job(cli, from_hub("openai-community/gpt2"), "corpus.txt")
    block = "".join(PASSAGES[:-1]).encode()
    peaks = []
    for size in (10**8, 10**9):
        with open(cli.folder / "corpus.txt", "wb") as file:
            while file.tell() < size:
                file.write(block + str(file.tell()).encode())
        done = cli.json("run", cli.write(job))
        peaks.append(int(done["runs"][0]["peak_memory_bytes"]))
        print(
            f"{size} bytes: {peaks[-1] >> 20} MiB, from {done['create_time']} to {done['end_time']}"
        )
        cli("delete", done["id"])
    (cli.folder / "corpus.txt").unlink()
    assert peaks[1] < 1.05 * peaks[0]
