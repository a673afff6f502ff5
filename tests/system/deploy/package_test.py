"""The Python package, as pip installs it."""

import json
import os
import shutil
import subprocess
import sys

import lockstep
import pytest
import tokenizers
import transformers
from harness import ROOT, SMALL_REGNET, tiny_job
from PIL import Image
from safetensors.numpy import load_file

SCRIPT = """
import json, sys, lockstep
with lockstep.Client(sys.argv[1]) as client:
    job = client.wait(client.submit(json.load(open("job.yaml"))).id)
    waiting = client.submit(json.load(open("job.yaml")) | {"mesh": {"shard": 7}})
    client.delete(client.cancel(waiting.id).id)
    print(json.dumps({
        "fingerprint": job.runs[0].fingerprint,
        "steps": [row.step for row in client.metrics(job.id)],
        "ranks": sorted({line.rank for line in client.logs(job.id)}),
        "jobs": len(client.jobs()),
        "workers": [worker.name for worker in client.workers()],
        "needs_torch": "torch" in sys.modules,
    }))
"""


def call(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def assert_client_works(cli, python, environment):
    cli.start_coordinator()
    cli.start_worker("one", 2)
    for shade, name in enumerate(
        ["a/1.png", "a/deep/2.JPG", "a-b/é.png", "b/.hidden.png", "b/1.png"]
    ):
        (path := cli.folder / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (9, 9), 50 * shade).save(path)
    job = tiny_job(
        model={"regnet": SMALL_REGNET, "head": {"classifier": {"classes": 3}}},
        loss="cross_entropy",
        data={"images": "photos", "crops": [{"size": 8}]},
        mesh={"shard": 2},
        sharding="gradients",
    )
    cli.write(job)
    found = json.loads(call(python, "-c", SCRIPT, cli.address, cwd=cli.folder, env=environment))
    fingerprint = cli.run(job)["runs"][0]["fingerprint"]
    assert found == {"fingerprint": fingerprint, "steps": [1, 2, 3], "ranks": [0, 1], "jobs": 1,
                     "workers": ["one"], "needs_torch": False}  # fmt: skip


def test_the_wheel_installs_and_its_client_runs_a_job(cli):
    source = shutil.copytree(ROOT / "python", cli.folder / "source")
    call(sys.executable, "-m", "build", "--no-isolation", "--skip-dependency-check", source)
    (wheel,) = source.glob("dist/*.whl")
    call(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--target",
        cli.folder / "site",
        wheel,
    )
    assert (cli.folder / "site/lockstep/py.typed").exists()
    assert_client_works(cli, sys.executable, os.environ | {"PYTHONPATH": str(cli.folder / "site")})


@pytest.mark.full
def test_it_installs_from_a_git_url(cli):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    call(sys.executable, "-m", "venv", cli.folder / "venv")
    python = cli.folder / "venv/bin/python"
    call(python, "-m", "pip", "install", f"git+file://{ROOT}#subdirectory=python", env=environment)
    assert_client_works(cli, python, environment)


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
