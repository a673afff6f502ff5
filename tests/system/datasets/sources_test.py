"""Mixes, other tokenizers and packing, from the job file to the plan."""

import re

import numpy as np
import pytest
from class_jobs import MODEL, class_job, warm
from dataset_rigs import CHATS, DPO, assistant, prepare, save_chat_model, user, write_lines
from harness import TINY_LLAMA, read_metrics, tiny_job
from lockstep._errors import PreparationError
from small_models import save_small, save_tokenizer

pytestmark = pytest.mark.usefixtures("shared_cluster")


def write_sources(folder):
    save_chat_model(folder / "tokenizer")
    chats = [[user("Sky?"), assistant("blue " * (count * 7 % 23))] for count in range(1, 60)]
    write_lines(folder / "chats.jsonl", [{"chat": chat} for chat in chats])
    write_lines(
        folder / "texts.jsonl", [{"body": "It is green. " * count} for count in range(1, 9)]
    )
    return {
        "mix": [
            {"dataset": "chats.jsonl", "weight": 3},
            {"tokens": "tokens.npy", "weight": 1},
            {"dataset": "texts.jsonl", "columns": {"text": "body"}, "weight": 1},
        ],
        "columns": {"messages": "chat"},
        "chat_template_kwargs": {"mood": "!"},
        "tokenizer_folder": "tokenizer",
        "sequence_length": 48,
        "packing": True,
        "truncate": True,
    }


def test_sources_and_validation_inherit_the_settings_which_then_leave_the_job(tmp_path):
    data = write_sources(tmp_path)
    validation = {"data": {"dataset": "chats.jsonl"}}
    job = prepare(tmp_path, data, model={"llama": {}}, validation=validation).job
    chats, tokens, texts = job["data"].pop("mix")
    record = {"chat_template_kwargs": {"mood": "!"}}
    assert job["data"].pop("prepared_with") == record
    assert job["validation"]["data"] == {"prepared": chats["prepared"], "prepared_with": record}
    assert (tokens, sorted(texts)) == (data["mix"][1], ["prepared", "weight"])
    assert sorted(job["data"]) == ["packing", "sequence_length", "tokenizer_folder", "truncate"]
    validation["data"]["chat_template_kwargs"] = {"mood": "?"}
    job = prepare(tmp_path, data, model={"llama": {}}, validation=validation).job
    assert job["validation"]["data"]["prepared"] != chats["prepared"]


def test_a_run_of_a_comparison_reads_the_columns_of_its_own_loss(tmp_path):
    save_chat_model(tmp_path / "model")
    row = {"messages": CHATS[0], "chosen": CHATS[0], "rejected": [CHATS[0][0], assistant("No.")]}
    data = {"dataset": write_lines(tmp_path / "a.jsonl", [row])}
    job = prepare(tmp_path, data, compare={"candidates": [DPO]}).job
    assert job["compare"]["candidates"][0]["data"]["prepared"] != job["data"]["prepared"]


@pytest.mark.full
def test_a_mix_is_prepared_ahead_and_packs_as_the_report_says(cli):
    data = write_sources(cli.folder)
    model = {"llama": TINY_LLAMA | {"vocab_size": 320, "max_position_embeddings": 64}}
    job = tiny_job(model=model, data=data, validation={"data": {"dataset": "chats.jsonl"}})
    wanted = cli.run(job)["runs"][0]["fingerprint"]
    result = cli("prepare", "job.yaml", "--out", "made")
    assert result.stdout.splitlines() == [
        "data.mix[0].prepared: made/mix-0",
        "data.mix[2].prepared: made/mix-2",
        "validation.data.prepared: made/validation",
    ]
    reported = re.findall(r"mix.*packed into (\d+) rows of 48 tokens, with (\S+) ", result.stderr)
    sources = cli.json("plan", "job.yaml")["runs"][0]["sources"][::2]
    assert reported == [(one["rows"], f"{one.get('padding', 0):.1%}") for one in sources]

    for index in (0, 2):
        data["mix"][index] = {
            "prepared": f"made/mix-{index}",
            "weight": data["mix"][index]["weight"],
        }
    del data["columns"], data["chat_template_kwargs"]
    ahead = job | {"validation": {"data": {"prepared": "made/validation"}}}
    python, cli.env["LOCKSTEP_PYTHON"] = cli.env["LOCKSTEP_PYTHON"], "no-such-python"
    assert cli.run(ahead)["runs"][0]["fingerprint"] == wanted

    # A folder that held answers keeps none of their files when it gets texts.
    cli.env["LOCKSTEP_PYTHON"] = python
    texts = {"dataset": "texts.jsonl", "columns": {"text": "body"}, "tokenizer": "tokenizer"}
    cli.write(tiny_job(model=model, data=texts | {"sequence_length": 9}))
    cli("prepare", "job.yaml", "--out", "made/mix-0")
    assert not (cli.folder / "made/mix-0/targets.npy").exists()


@pytest.mark.full
def test_the_report_packs_each_window_as_the_engine_does(cli):
    save_chat_model(cli.folder / "model")
    counts = np.random.default_rng(0).integers(1, 14, 70_000)
    data = {"dataset": write_lines(cli.folder / "a.jsonl", [{"text": "z" * n} for n in counts])}
    data |= {"sequence_length": 23, "packing": True}
    cli.write(tiny_job(model={"hugging_face": "model", "init": "random"}, data=data))
    rows = int(cli.json("plan", "job.yaml")["runs"][0]["sources"][0]["rows"])
    assert f"packed into {rows:,} rows" in cli("plan", "job.yaml").stderr


def packed_job(folder, model_type, **changes):
    save_small(model_type, folder / "model")
    save_tokenizer(folder / "model")
    rows = [{"text": "the sky"[:count]} for count in range(1, 8)]
    data = {"dataset": write_lines(folder / "a.jsonl", rows), "sequence_length": 9}
    validation = {"data": {"dataset": "a.jsonl", "packing": True}}
    return class_job(data=data, validation=validation, **changes)


@pytest.mark.full
def test_a_class_packs_as_the_built_in_model_does(cli):
    job = packed_job(cli.folder, "llama")
    job["data"]["packing"] = True
    losses = []
    for model in (MODEL, {"hugging_face": "model"}):
        cli.run(warm(cli, job | {"model": model}))
        losses.append(read_metrics(cli.folder / "out")["loss"])
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


@pytest.mark.full
@pytest.mark.parametrize(
    ("model_type", "model", "words"),
    [
        ("lfm2_moe", MODEL, "cannot keep packed samples apart, because of .*; remove data.packing"),
        ("bloom", MODEL, "takes no position_ids, so it cannot keep packed samples apart"),
        ("llama", MODEL | {"task": "SEQUENCE_CLASSIFICATION"}, "packing is for a language model"),
    ],
)
def test_a_model_that_cannot_pack_is_refused(tmp_path, model_type, model, words):
    job = packed_job(tmp_path, model_type, model=model)
    with pytest.raises(PreparationError, match=words):
        prepare(tmp_path, **job)
