"""Packing, the head in blocks, LoRA, DPO, and steering such a job."""

import json

import pytest
import torch
from answers import answers_job, packed_job, pairs_job, write_answers
from class_jobs import MODEL, warm
from harness import TINY_LLAMA, on_meshes, sweep
from model_folders import save_model
from small_models import save_small

# Heads of 8 are the smallest that flash kernels take as they are.
LLAMA = TINY_LLAMA | {"hidden_size": 32, "tie_word_embeddings": True}
TOLERANCES = {"FP32": 1e-4, "BF16": 3e-2, "FP16": 1e-2}


@pytest.mark.parametrize("precision", sweep(list(TOLERANCES), quick=["BF16"]))
@pytest.mark.parametrize("kind", sweep(["sft", "lora", "dpo", "lora-dpo"], quick=["lora", "dpo"]))
def test_the_bits_are_the_same_on_every_axis(cli, kind, precision):
    save_model(cli, settings=LLAMA, dtype=torch.bfloat16)
    write_answers(cli.folder / "answers")
    write_answers(cli.folder / "pairs", kind="pairs")
    job = (pairs_job if "dpo" in kind else packed_job)(cut={"tensor": 2, "data": 3})
    job |= {"precision": precision, "optimizer": {"adamw": {"lr": 1e-4}}}
    job["validation"] = {"data": {"prepared": job["data"]["prepared"]}}
    if "lora" in kind:
        job["model"] |= {"lora": {"dropout": 0.1}}

    done = cli.train(on_meshes(job, {"tensor": 2}, {"pipeline": 2, "shard": 2}))

    assert done["verdict"] == "IDENTICAL"
    assert [run["step"] for run in done["runs"]] == [3] * 3
    cli.assert_follows_cpu(job, done, TOLERANCES[precision])


@pytest.mark.parametrize("precision", sweep(["BF16", "FP32"], quick=["BF16"]))
@pytest.mark.parametrize("model_type", sweep(["mistral", "llama", "gemma2"], quick=["mistral"]))
def test_a_long_packed_row_needs_no_square_mask_and_no_wait(cli, model_type, precision):
    length = 16384 if cli.device == "cuda" else 2048
    save_small(model_type, cli.folder / "model", max_position_embeddings=length)
    write_answers(cli.folder / "answers", [length - 100, 100])
    data = {"packing": True, "sequence_length": length}
    model = (MODEL if model_type == "gemma2" else {"hugging_face": "model"}) | {"lora": {}}
    job = answers_job(data, model=model, batch_size=1, precision=precision, steps=4)

    done = cli.train(warm(cli, job))

    if cli.device == "cuda":
        scores = 2 if model_type == "gemma2" else 1
        assert int(done["runs"][0]["peak_tensor_bytes"]) < scores * length * length
    if cli.dry:
        (counts,) = cli.dry.counts(step=3)
        assert counts["waits"] == 1, json.dumps(counts)
    cli.assert_follows_cpu(job, done, TOLERANCES[precision])


@pytest.mark.full
def test_a_run_of_a_sweep_on_a_mix_is_forked_to_the_bits_of_a_longer_one(cli):
    save_model(cli, settings=LLAMA, dtype=torch.bfloat16)
    write_answers(cli.folder / "answers")
    mix = [{"prepared": "answers", "weight": 2}, {"tokens": "tokens.npy", "weight": 1}]
    job = packed_job(precision="BF16", cut={"data": 2}, sweep={"steps": [2, 4]})
    job["model"] |= {"lora": {}}
    job["data"] = {"mix": mix, "sequence_length": 32, "packing": True}
    job["validation"] = {"data": {"prepared": "answers"}, "every": 1}

    both = cli.train(job | {"checkpoint": {"keep_best": True}})
    fork = cli.json("fork", both["id"], "--run", "steps=2", "--set", "steps=4", "--out", "out")

    (run,) = fork["runs"]
    assert (run["step"], run["spec"]["device"]) == (4, cli.device.upper())
    assert run["fingerprint"] == both["runs"][1]["fingerprint"]
    assert run["best_step"] in (2, 3, 4)
    assert (cli.folder / "out/adapter_model.safetensors").exists()
