"""Built-in models on each axis and sharding, with comparisons, audits, checkpoints and graphs."""

import padding
import pytest
from harness import TINY_LLAMA, tiny_job
from safetensors.torch import save_file

full = pytest.mark.full
# Heads of 8 are the smallest that flash kernels take as they are.
LLAMA = TINY_LLAMA | {"hidden_size": 32, "tie_word_embeddings": True}
GPT2 = {"vocab_size": 101, "n_positions": 16, "n_embd": 32, "n_layer": 2, "n_head": 4}
JOB = tiny_job(model={"llama": LLAMA}, steps=4, optimizer={"adamw": {}, "clip_norm": 0.1})
TOLERANCES = {"fp64": 1e-9, "fp32": 1e-4, "bf16": 3e-2, "fp16": 1e-2}
SWAV = JOB | {
    "model": {
        "regnet": {"depth": 4, "w_0": 8, "w_a": 8, "w_m": 2, "group_width": 8},
        "head": {"swav": {"widths": [16, 8], "prototypes": [10]}},
    },
    "data": {"synthetic": {"samples": 20}, "crops": [{"size": 32, "count": 2}]},
    "loss": "swav",
    "batch_norm": {"sync": True},
}


def compared(job, *candidates):
    return job | {"compare": {"candidates": list(candidates)}}


def assert_identical(cli, job):
    done = cli.train(job)
    assert done["verdict"] == "IDENTICAL"
    assert [run["step"] for run in done["runs"]] == [job["steps"]] * len(done["runs"])
    return done


@pytest.mark.parametrize(
    "precision", [pytest.param("fp32", marks=full), "bf16", pytest.param("fp16", marks=full)]
)
def test_gpt2_with_its_dropout_on_two_ranks(cli, precision):
    job = compared(JOB | {"model": {"gpt2": GPT2}, "precision": precision}, {"mesh": {"shard": 2}})
    cli.assert_follows_cpu(job, assert_identical(cli, job), TOLERANCES[precision])


@full
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_every_sharding(cli, precision):
    candidates = [
        {"mesh": {"shard": 3}, "sharding": name}
        for name in ("optimizer", "gradients", "parameters")
    ]
    candidates += [
        {"mesh": {"replicate": 2}},
        {"mesh": {"replicate": 2, "shard": 2}, "recompute": True},
    ]
    job = compared(JOB | {"precision": precision, "cut": {"data": 5}}, *candidates)
    cli.assert_follows_cpu(job, assert_identical(cli, job), TOLERANCES[precision])


@pytest.mark.parametrize(
    "meshes",
    [
        [{"pipeline": 2, "shard": 2}],
        pytest.param(
            [
                {"pipeline": 3},
                {"tensor": 2},
                {"pipeline": 2, "tensor": 2},
                {"shard": 3, "tensor": 2},
            ],
            marks=full,
        ),
    ],
    ids=["short", "long"],
)
def test_pipelines_and_tensor_slices_with_audits_and_validation(cli, meshes):
    save_file(padding.rows_of("padded_documents"), cli.folder / "rows.safetensors")
    data = {"tensors": "rows.safetensors"}
    job = JOB | {"precision": "bf16", "cut": {"data": 5, "tensor": 2}, "audit": {"every": 2}}
    job = compared(
        job | {"data": data, "validation": {"data": data, "every": 2}},
        *({"mesh": mesh} for mesh in meshes),
    )
    cli.assert_follows_cpu(job, assert_identical(cli, job), TOLERANCES["bf16"])


@full
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_synchronised_batch_norm(cli, precision):
    assert_identical(
        cli, compared(SWAV | {"precision": precision}, {"mesh": {"shard": 2}, "recompute": True})
    )


@full
def test_native_reductions_are_judged_by_twins(cli):
    done = cli.train(
        compared(
            JOB | {"cut": {"data": 4}},
            {"mesh": {"replicate": 2, "shard": 2}, "reduction": "native"},
        )
    )
    assert done["verdict"] in ("IDENTICAL", "EQUIVALENT")


@full
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("kind", padding.KINDS)
def test_padding_and_documents(cli, kind, precision):
    save_file(padding.rows_of(kind), cli.folder / "rows.safetensors")
    job = JOB | {"data": {"tensors": "rows.safetensors"}, "precision": precision}
    done = cli.train(job)
    assert done["state"] == "SUCCEEDED"
    cli.assert_follows_cpu(job, done, TOLERANCES[precision])


@full
def test_a_run_resumes_on_another_mesh_with_its_bits(cli):
    job = JOB | {"precision": "bf16", "cut": {"data": 2}, "checkpoint": {"every": 2}}
    cli.provide(job | {"mesh": {"shard": 2}})
    whole = cli.train(job)
    half = cli.train(job | {"steps": 2, "mesh": {"shard": 2}})
    rest = cli.json("resume", half["id"], "--steps", 4, "--mesh", "pipeline=2")
    assert rest["runs"][0]["fingerprint"] == whole["runs"][0]["fingerprint"]
    assert cli.metrics(rest)["loss"] == cli.metrics(whole)["loss"]


@pytest.mark.graphs
@pytest.mark.parametrize(
    "mesh",
    [pytest.param({"shard": 1}, marks=full), {"shard": 2}, pytest.param({"tensor": 2}, marks=full)],
    ids=str,
)
def test_cuda_graphs_change_no_bit(cli, mesh):
    job = JOB | {"precision": "bf16", "steps": 10, "mesh": mesh}
    job |= {"validation": {"data": {"tokens": "tokens.npy"}, "every": 5}, "batch_size": 64}
    captured = cli.train(job | {"cuda_graphs": True})
    if cli.dry:
        launches = [cli.dry.counts(step)[0]["graph_launches"] for step in range(1, 10)]
        assert launches == [0, 0, 1, 1, 1, 1, 1, 1, 1]
    else:
        assert captured["runs"][0]["fingerprint"] == cli.train(job)["runs"][0]["fingerprint"]
