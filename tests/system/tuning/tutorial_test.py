"""The tutorial's job, with every field that it has, on a tiny model."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from chats import save_chat_tokenizer, write_chats
from class_jobs import warm
from harness import read_metrics
from model_folders import save_model

pytestmark = [pytest.mark.full, pytest.mark.usefixtures("forked_ranks")]


def test_in_bf16_a_fork_on_one_rank_cools_down_to_the_bits_of_eight(cli):
    save_model(cli)
    save_chat_tokenizer(cli.folder / "model")
    rows = write_chats(cli.folder / "held-out.jsonl", 80)
    (cli.folder / "chats").mkdir()
    for part in range(2):
        pq.write_table(pa.Table.from_pylist(rows[part::2]), cli.folder / f"chats/{part}.parquet")
    schedule = {"warmup_steps": 2, "decay": "LINEAR", "decay_steps": 3}
    job = {
        "seed": 1,
        "model": {"hugging_face": "model", "lora": {"rank": 16, "alpha": 32}},
        "data": {"dataset": "chats/*.parquet", "sequence_length": 64, "packing": True},
        "validation": {"data": {"dataset": "held-out.jsonl"}, "every": 4},
        "epochs": 2,
        "batch_size": 8,
        "precision": "BF16",
        "mesh": {"shard": 8},
        "optimizer": {"adamw": {"lr": 1e-2}, "schedule": schedule},
    }

    (planned,) = cli.run(warm(cli, job))["runs"]

    losses = [one for one in read_metrics(cli.folder / "out")["val_loss"] if one]
    assert losses[-1] < losses[0]
    flat = job | {"steps": planned["step"] - 3, "mesh": {}, "cut": {"data": 8}}
    flat["optimizer"] = {"adamw": {"lr": 1e-2}, "schedule": {"warmup_steps": 2}}
    del flat["epochs"]
    settings = ["epochs=2", "optimizer.schedule.decay=linear", "optimizer.schedule.decay_steps=3"]
    fork = cli.json("fork", cli.run(flat)["id"], *(f"--set={one}" for one in settings))
    assert fork["runs"][0]["fingerprint"] == planned["fingerprint"]
