"""`lockstep.write_chat` turns conversations into rows of tokens."""

import json

import lockstep
import pytest
import tokenizers
import transformers
from harness import tiny_job
from safetensors.numpy import load_file


@pytest.fixture
def tokenizer():
    words = ["user", "assistant", "end", "ask", "answer", "more"]
    core = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: 1 + i for i, word in enumerate(words)})
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    template = "{% for m in messages %}{{ m.role }} {{ m.content }} end {% endfor %}"
    template += "{% if add_generation_prompt %}assistant {% endif %}"
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template)


def chat(*contents):
    turns = [
        {"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(contents)
    ]
    return json.dumps({"messages": turns})


def test_only_the_answers_of_a_chat_are_targets(cli, tokenizer):
    source, target = cli.folder / "chat.jsonl", cli.folder / "chat.safetensors"
    source.write_text(
        "\ufeff" + chat("ask", "answer more") + "\r\n\r\n" + chat("ask", "answer", "more", "more")
    )
    assert lockstep.write_chat(source, tokenizer, target, sequence_length=12) == 2
    rows = load_file(target)
    no = -100
    assert rows["input_ids"][0].tolist() == [1, 4, 3, 2, 5, 6, 3, 0, 0, 0, 0, 0]
    assert rows["attention_mask"].sum(1).tolist() == [7, 12]
    assert rows["labels"].tolist() == [
        [no] * 4 + [5, 6, 3] + [no] * 5,
        [no] * 4 + [5, 3] + [no] * 4 + [6, 3],
    ]
    assert cli.run(tiny_job(data={"tensors": target.name}))["state"] == "SUCCEEDED"

    with pytest.raises(ValueError, match="line 3: it has 12 tokens"):
        lockstep.write_chat(source, tokenizer, target, sequence_length=8)
    assert lockstep.write_chat(source, tokenizer, target, sequence_length=8, truncate=True) == 2
    source.write_text(chat("ask"))
    with pytest.raises(ValueError, match="line 1: it has no assistant's answer"):
        lockstep.write_chat(source, tokenizer, target, sequence_length=8)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (chat("ask", None), "message 2 has no content"),
        (chat("ask", "answer").replace("content", "text"), "message 1 has no content"),
        (chat("ask", "answer", "ask", "more").replace("assistant", "Assistant", 1), "'Assistant'"),
        (chat(*["ask"] * 6), "the chat template failed: too many turns"),
    ],
)
def test_a_wrong_conversation_is_named_by_its_line(tmp_path, tokenizer, line, words):
    guard = "{% if messages | length > 4 %}{{ raise_exception('too many turns') }}{% endif %}"
    tokenizer.chat_template = guard + tokenizer.chat_template
    (tmp_path / "chat.jsonl").write_text(chat("ask", "answer") + "\n" + line)
    with pytest.raises(ValueError, match=f"line 2: .*{words}"):
        lockstep.write_chat(
            tmp_path / "chat.jsonl", tokenizer, tmp_path / "out", sequence_length=32
        )


def test_an_error_lists_the_bad_lines_and_nothing_is_written(tmp_path, tokenizer):
    good = chat("ask", "answer").encode()
    lines = [good, b"{", good, b"[]", b'{"messages": [], "messages": []}', b'"\xe9"', *[b"{}"] * 60]
    (tmp_path / "chat.jsonl").write_bytes(b"\n".join(lines))
    with pytest.raises(ValueError, match="line 2: it is not valid JSON") as caught:
        lockstep.write_chat(tmp_path / "chat.jsonl", tokenizer, tmp_path / "out", sequence_length=8)
    listed = str(caught.value).replace(str(tmp_path / "chat.jsonl"), "").splitlines()
    assert listed[1].startswith(", line 4: it must be one object")
    assert listed[2] == ", line 5: the key `messages` is given twice; keep one"
    assert listed[3] == ", line 6: it is not UTF-8 text; save the file as UTF-8"
    assert listed[49].startswith(", line 52: it must be")
    assert listed[50:] == [" has 64 bad lines, of which these are the first"]
    assert not (tmp_path / "out").exists()
