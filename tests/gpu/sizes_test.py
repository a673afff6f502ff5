"""Jobs so large that a GPU's kernels split their sums among blocks, and failures of such jobs."""

import os
import signal

import numpy as np
import pytest
from answers import write_answers
from harness import ENDLESS, on_meshes, tiny_job

pytestmark = [pytest.mark.full, pytest.mark.values]
LLAMA = {
    "vocab_size": 8191,
    "hidden_size": 384,
    "intermediate_size": 1000,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}
GPT2 = {"vocab_size": 8191, "n_positions": 1500, "n_embd": 256, "n_layer": 2, "n_head": 4}
NO_DROPOUT = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
TOKENS = {"tokens": "many.npy", "sequence_length": 1500}
PACKED = {"prepared": "answers", "sequence_length": 1500, "packing": True}
JOBS = {
    "llama": ({"llama": LLAMA}, TOKENS),
    "packed": ({"llama": LLAMA}, PACKED),
    "gpt2": ({"gpt2": GPT2 | NO_DROPOUT}, TOKENS),
    "dropout": ({"gpt2": GPT2}, TOKENS),
}


def long_job(cli, name, **changes):
    generator = np.random.default_rng(0)
    # With few distinct tokens, many rows add to each row of the embedding's gradient.
    np.save(cli.folder / "many.npy", generator.integers(300, size=100_000, dtype=np.int32))
    write_answers(cli.folder / "answers", generator.integers(2, 1400, 40).tolist(), vocabulary=300)
    model, data = JOBS[name]
    optimizer = {"adamw": {"lr": 1e-3}, "clip_norm": 0.5}
    usual = {"model": model, "data": data, "batch_size": 5, "optimizer": optimizer}
    return tiny_job(**usual | {"cut": {"data": 3, "tensor": 2}, "precision": "bf16"} | changes)


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 1e-2), ("fp32", 1e-4)])
@pytest.mark.parametrize("name", JOBS)
def test_long_rows_have_the_same_bits_on_every_axis(cli, name, precision, tolerance):
    job = long_job(cli, name, precision=precision)
    done = cli.train(on_meshes(job, {"shard": 2}, {"tensor": 2}, {"pipeline": 2}))
    assert done["verdict"] == "IDENTICAL"
    cli.assert_follows_cpu(job, done, tolerance)


def test_a_run_keeps_its_bits_through_a_killed_rank(cli):
    cli.start_hosts(2)
    job = long_job(cli, "packed", device=cli.device)
    job_id = cli.submit(job | {"steps": ENDLESS, "mesh": {"shard": 2}, "checkpoint": {"every": 3}})
    cli.await_run(job_id, lambda run: run.get("checkpoint_step"), 300)
    os.kill(cli.pid_of_rank(job_id, 1), signal.SIGKILL)
    saved = cli.await_run(job_id, lambda run: run["attempts"] == 2, 300)["checkpoint_step"]
    cli.await_run(job_id, lambda run: run["checkpoint_step"] > saved, 300)
    steps = cli.json("cancel", job_id)["runs"][0]["checkpoint_step"] + 2

    disturbed = cli.json("resume", job_id, "--steps", steps, "--mesh", "tensor=2")
    calm = cli.train(job | {"steps": steps})

    assert disturbed["runs"][0]["fingerprint"] == calm["runs"][0]["fingerprint"]
    assert cli.metrics(disturbed)["loss"] == cli.metrics(calm)["loss"]
