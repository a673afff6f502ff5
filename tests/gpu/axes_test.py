"""The expert and the context axis, and Muon."""

import padding
import pytest
from class_jobs import class_job, warm, write_rows
from harness import TINY_LLAMA, on_meshes, sweep, tiny_job
from mixtures import qwen_job
from safetensors.torch import save_file
from small_models import save_small

MESHES = {
    "with context": [{"expert": 2, "context": 2}],
    "with the others": [
        {"expert": 3, "tensor": 2},
        {"pipeline": 2, "expert": 2},
        {"shard": 2, "expert": 2},
    ],
}


@pytest.mark.parametrize("precision", sweep(["BF16", "FP32", "FP16"], quick=["BF16"]))
@pytest.mark.parametrize("meshes", sweep(MESHES, quick=["with context"]))
def test_a_mixture_under_muon_has_the_same_bits_on_every_axis(cli, meshes, precision):
    job = qwen_job(cli.folder, cut={"data": 5, "tensor": 2, "context": 2}, precision=precision)
    job["optimizer"] = {"muon": {"lr": 1e-4}, "adamw": {"lr": 1e-4}, "clip_norm": 0.1}
    job["validation"] = {"data": {"tensors": "rows.safetensors"}}

    done = cli.train(warm(cli, on_meshes(job, *MESHES[meshes])))

    assert done["verdict"] == "IDENTICAL"
    assert {run["step"] for run in done["runs"]} == {2}
    cli.assert_follows_cpu(job, done, 5e-2)


@pytest.mark.full
@pytest.mark.parametrize("model_type", ["gpt_oss", "deepseek_v3"])
def test_an_experts_rank_adds_up_its_micro_batches_in_bf16(cli, model_type):
    save_small(model_type, cli.folder / "model")
    write_rows(cli.folder)
    job = class_job(cut={"data": 7}, precision="BF16", optimizer={"adamw": {"lr": 1e-4}})
    candidate = {"mesh": {"expert": 3}, "recompute": True, "audit": {"every": 2}}

    done = cli.train(warm(cli, job | {"compare": {"candidates": [candidate]}}))

    assert done["verdict"] == "IDENTICAL"
    cli.assert_follows_cpu(job, done, 5e-2)


@pytest.mark.full
@pytest.mark.parametrize("rows", ["right", "holes", "padded_documents"])
@pytest.mark.parametrize("dropout", [0, 0.1])
def test_a_context_cut_takes_every_kind_of_mask(cli, rows, dropout):
    save_file(padding.rows_of(rows), cli.folder / "rows.safetensors")
    config = TINY_LLAMA | {"hidden_size": 64, "attention_dropout": dropout}
    job = tiny_job(
        model={"llama": config},
        data={"tensors": "rows.safetensors"},
        precision="BF16",
        cut={"context": 4},
    )

    done = cli.train(on_meshes(job, {"context": 3}))

    assert done["verdict"] == "IDENTICAL"
    cli.assert_follows_cpu(job, done, 3e-2)


@pytest.mark.full
@pytest.mark.graphs
def test_cuda_graphs_take_a_context_cut_and_muon(cli):
    job = tiny_job(
        steps=5, precision="BF16", cut={"context": 2}, optimizer={"muon": {}, "adamw": {}}
    )
    candidate = {"mesh": {"context": 2}, "cuda_graphs": True}
    assert cli.train(job | {"compare": {"candidates": [candidate]}})["verdict"] == "IDENTICAL"
