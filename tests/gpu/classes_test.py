"""Classes of Transformers in bf16, with their experts, delta rules, soft caps and sinks."""

import pytest
from class_jobs import class_job, tensor_split, warm, write_rows
from harness import on_meshes, sweep
from small_models import POPULAR, save_small


@pytest.mark.parametrize("model_type", sweep(POPULAR, quick=["qwen3_5_text"]))
def test_a_class_has_the_same_bits_on_every_axis(cli, model_type):
    save_small(model_type, cli.folder / "model")
    write_rows(cli.folder)
    job = class_job(model=tensor_split(model_type), cut={"tensor": 2, "data": 3}, precision="BF16")
    job["optimizer"] = {"adamw": {"lr": 1e-4}}

    done = cli.train(warm(cli, on_meshes(job, {"tensor": 2}, {"pipeline": 2, "shard": 2})))

    assert done["verdict"] == "IDENTICAL"
    assert [run["step"] for run in done["runs"]] == [2] * 3
    cli.assert_follows_cpu(job, done, 3e-2)


@pytest.mark.full
@pytest.mark.graphs
def test_cuda_graphs_take_a_class_unless_it_has_experts(cli):
    write_rows(cli.folder)
    job = class_job(precision="BF16", steps=4, device="CUDA")
    for model_type in ("gemma2", "qwen3_5_text"):
        save_small(model_type, cli.folder / "model")
        done = cli.train(warm(cli, job | {"compare": {"candidates": [{"cuda_graphs": True}]}}))
        assert done["verdict"] == "IDENTICAL"
    save_small("mixtral", cli.folder / "model")
    assert "mlp.experts" in cli.refusal(warm(cli, job | {"cuda_graphs": True}))
