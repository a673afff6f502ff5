"""Classes of Transformers on every axis, through failures, and with the engine's other features."""

import os
import signal

import pytest
import torch
from class_jobs import (
    MODEL,
    assert_same_updates,
    class_job,
    tensor_shapes,
    tensor_split,
    warm,
    write_rows,
)
from harness import BIN, ENDLESS, assert_same_exports, on_meshes, read_metrics, sweep
from safetensors.torch import save_file
from small_models import POPULAR, load_eager, next_token_loss, save_small

pytestmark = pytest.mark.usefixtures("shared_cluster")
full = pytest.mark.full


@pytest.mark.parametrize("model_type", sweep(POPULAR, quick=["gpt_oss", "qwen3_moe"]))
def test_tensor_and_pipeline_meshes_give_the_same_bits(cli, model_type):
    model = save_small(model_type, cli.folder / "model")
    data = write_rows(cli.folder)
    job = class_job(model=tensor_split(model_type), cut={"tensor": 2, "data": 3})

    result = cli.run(warm(cli, on_meshes(job, {"tensor": 2}, {"pipeline": 2, "shard": 2})))

    assert_same_exports(cli, result)
    out = cli.folder / "out/reference"
    assert tensor_shapes(out) == tensor_shapes(cli.folder / "model")
    assert_same_updates(out, load_eager(out), model, data, job)


@pytest.mark.parametrize("length", sweep([600, 1100], quick=[600]))
def test_the_delta_rule_carries_its_state_over_chunks_and_segments(cli, length):
    model = save_small(
        "qwen3_5_text",
        cli.folder / "model",
        num_hidden_layers=2,
        layer_types=["linear_attention"] * 2,
    )
    # A slow decay makes early tokens matter at the end.
    with torch.no_grad():
        for layer in model.model.layers:
            layer.linear_attn.A_log.fill_(-6)
    model.save_pretrained(cli.folder / "model")
    data = write_rows(cli.folder, rows=2, length=length)
    job = warm(cli, class_job(batch_size=2, steps=1))

    cli.run(job)

    assert_same_updates(cli.folder / "out", load_eager(cli.folder / "out"), model, data, job)


@full
def test_the_delta_rule_needs_memory_in_proportion_to_its_inputs(cli):
    sizes = {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "num_hidden_layers": 1}
    save_small("qwen3_5_text", cli.folder / "model", layer_types=["linear_attention"], **sizes)
    peaks = {}
    for length in (2048, 4096):
        write_rows(cli.folder, rows=1, length=length)
        job = class_job(batch_size=1, steps=1)
        peaks[length] = int(cli.run(job)["runs"][0]["peak_tensor_bytes"])
        planned = cli.json("plan", cli.write(job))["runs"][0]["ranks"][0]["peak_tensor_bytes"]
        assert int(planned) == pytest.approx(peaks[length], rel=0.3)

    assert len(list((cli.folder / "cache/graphs").iterdir())) == 1
    # An unrolled loop keeps a state for each token, which is 64 times the size of its value.
    assert (peaks[4096] - peaks[2048]) / 2048 < 24 * (4 * 64 * 4)


def packed_rows(folder):
    data = write_rows(folder)
    starts = 2 + torch.arange(len(data["labels"]))[:, None] % 3
    places = torch.arange(9).expand_as(data["labels"])
    data["position_ids"] = torch.where(places < starts, places, places - starts)
    data["labels"][data["position_ids"] == 0] = -100
    save_file(data, folder / "rows.safetensors")
    return data


def loss_of_documents(model, labels, input_ids, attention_mask, position_ids):
    """Gives each document to the model alone."""
    total = 0
    for row, positions in enumerate(position_ids):
        second = int((positions == 0).nonzero()[1])
        for part in (slice(0, second), slice(second, int(attention_mask[row].sum()))):
            targets = labels[row : row + 1, part]
            if count := (targets[:, 1:] != -100).sum():
                total += count * next_token_loss(
                    model, targets, input_ids=input_ids[row : row + 1, part]
                )
    return total / (labels[:, 1:] != -100).sum()


@pytest.mark.parametrize(
    "model_type", sweep([one for one in POPULAR if one != "qwen3_5_text"], quick=["gemma3_text"])
)
def test_packed_documents_see_nothing_of_one_another(cli, model_type):
    model = save_small(model_type, cli.folder / "model")
    data = packed_rows(cli.folder)
    job = warm(cli, class_job(mesh={"shard": 2}))

    cli.run(job)

    out = cli.folder / "out"
    assert_same_updates(out, load_eager(out), model, data, job, loss_of_documents)


@full
@pytest.mark.parametrize(
    ("model_type", "words"),
    [
        ("qwen3_5_text", "cannot keep the documents of a sample apart, because of aten.conv1d"),
        ("gptj", "cannot keep the documents of a sample apart"),
        ("bloom", "takes no position_ids"),
    ],
)
def test_packing_is_refused_where_documents_would_mix(cli, model_type, words):
    save_small(model_type, cli.folder / "model")
    packed_rows(cli.folder)
    assert words in cli.refusal(class_job())


@full
@pytest.mark.parametrize("model_type", ["gemma2", "gpt_oss", "qwen3_5_moe_text"])
@pytest.mark.parametrize("precision", ["BF16", "FP16"])
def test_dropout_recompute_and_16_bits_keep_the_bits(cli, model_type, precision):
    save_small(model_type, cli.folder / "model", attention_dropout=0.2)
    write_rows(cli.folder)
    candidates = [{"mesh": {"tensor": 2}}, {"mesh": {"shard": 3}, "recompute": True}]
    job = class_job(
        model=tensor_split(model_type), cut={"tensor": 2, "data": 3}, precision=precision
    )
    job["validation"] = {"data": {"tensors": "rows.safetensors"}}

    assert_same_exports(cli, cli.run(warm(cli, job | {"compare": {"candidates": candidates}})))
    narrow = read_metrics(cli.folder / "out/reference")["loss"][0]
    # Any cut draws the same masks.
    cli.run(job | {"precision": "FP32", "cut": {"data": 1}})
    assert narrow == pytest.approx(read_metrics(cli.folder / "out")["loss"][0], rel=0.02)


@full
def test_rotary_angles_stay_in_fp32_under_bf16(cli):
    model = save_small("olmo3", cli.folder / "model", max_position_embeddings=8192)
    data = write_rows(cli.folder, rows=7)
    # bf16 cannot tell these positions apart.
    data["position_ids"] = (torch.arange(9) + 4096).repeat(7, 1)
    save_file(data, cli.folder / "rows.safetensors")

    cli.run(warm(cli, class_job(precision="BF16", steps=1)))

    wanted = next_token_loss(model, **data).item()
    blurred = next_token_loss(model, **data | {"position_ids": data["position_ids"] * 0 + 4096})
    found = read_metrics(cli.folder / "out")["loss"][0]
    assert abs(found - wanted) < abs(blurred.item() - wanted) / 3


@full
def test_another_cut_is_equivalent_and_another_setting_diverges(cli):
    save_small("gemma2", cli.folder / "model")
    write_rows(cli.folder)
    uncapped = MODEL | {"config": {"attn_logit_softcapping": 50}}
    candidates = [{"cut": {"tensor": 2}}, {"model": uncapped}]

    result = cli.run(class_job(compare={"candidates": candidates}), code=1)

    assert [run["verdict"] for run in result["runs"][1:]] == ["EQUIVALENT", "DIVERGED"]


@full
def test_a_killed_rank_and_another_mesh_change_no_bit(cli):
    save_small("qwen3_5_moe_text", cli.folder / "model", attention_dropout=0.1)
    write_rows(cli.folder)
    cli.programs = BIN
    cli.start_coordinator()
    cli.start_worker("one", 3)
    job = class_job(cut={"data": 3, "tensor": 2}, optimizer={"adamw": {}}, checkpoint={"every": 4})
    job_id = cli.submit(warm(cli, job | {"steps": ENDLESS, "mesh": {"shard": 3}}))
    cli.await_run(job_id, lambda run: run.get("checkpoint_step", 0) > 0)
    os.kill(cli.pid_of_rank(job_id, 1), signal.SIGKILL)
    cli.await_training(job_id, attempt=2)
    steps = cli.json("cancel", job_id)["runs"][0]["checkpoint_step"] + 2

    cli("resume", job_id, "--steps", steps, "--mesh", "tensor=2", "--out", "disturbed")

    cli.run(job | {"steps": steps})
    weights = [
        (cli.folder / name / "model.safetensors").read_bytes() for name in ("out", "disturbed")
    ]
    assert weights[0] == weights[1]


@full
def test_terms_that_a_class_adds_to_its_loss_are_kept(cli):
    model = save_small(
        "mixtral", cli.folder / "model", output_router_logits=True, router_aux_loss_coef=0.5
    )
    data = write_rows(cli.folder)
    job = warm(cli, class_job())

    cli.run(job)

    out = cli.folder / "out"
    assert_same_updates(
        out, load_eager(out), model, data, job, lambda model, **batch: model(**batch).loss
    )
    assert "cut.data" not in cli("plan", cli.write(job | {"cut": {"data": 2}})).stderr


@full
@pytest.mark.parametrize("length", [9, 20])
def test_longrope_takes_the_frequencies_of_the_length(cli, length):
    rope = {
        "rope_type": "longrope",
        "short_factor": [1.0] * 4,
        "long_factor": [1.0, 3.0, 9.0, 27.0],
    }
    model = save_small(
        "phi3",
        cli.folder / "model",
        original_max_position_embeddings=16,
        rope_parameters=rope | {"rope_theta": 100.0, "original_max_position_embeddings": 16},
    )
    data = write_rows(cli.folder, length=length)
    job = warm(cli, class_job())

    cli.run(job)

    assert_same_updates(cli.folder / "out", load_eager(cli.folder / "out"), model, data, job)
