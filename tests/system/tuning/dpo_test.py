"""Direct preference optimization against its formula in stock PyTorch."""

import math

import answers
import pytest
import torch
from answers import answers_job, pairs_job, save_adapter, write_answers
from class_jobs import MODEL, warm
from harness import TINY_LLAMA, on_meshes, read_metrics, sweep
from model_folders import GPT2, save_model
from small_models import save_small
from torch.nn import functional as F

pytestmark = pytest.mark.usefixtures("shared_cluster")


def assert_follows_the_formula(cli, job, model, tolerance=2e-4):
    samples = write_answers(cli.folder / "pairs", kind="pairs")
    held_out = write_answers(cli.folder / "held-out", answers.LENGTHS * 2, "pairs", seed=1)
    model.eval()
    with torch.no_grad():
        reference, of_held_out = (
            answers.log_probabilities(model, one) for one in (samples, held_out)
        )

    cli.run(warm(cli, job | {"validation": {"data": {"prepared": "held-out"}}}))

    def loss():
        return -F.logsigmoid(0.3 * answers.margins(model, reference, samples)).mean()

    answers.assert_curves(cli.folder / "out", answers.train(model, job, loss), tolerance)
    margins = answers.margins(model, of_held_out, held_out).detach()
    metrics = read_metrics(cli.folder / "out")
    assert metrics["val_loss"][-1] == pytest.approx(
        -F.logsigmoid(0.3 * margins).mean(), rel=tolerance
    )
    assert metrics["val_accuracy"][-1] == pytest.approx((margins > 0).double().mean())
    assert metrics["loss"][-1] < 0.9 * metrics["loss"][0]


@pytest.mark.parametrize("mesh", [{"shard": 3}, {"tensor": 2, "pipeline": 2}])
def test_a_whole_model_with_a_tied_head(cli, mesh):
    model = save_model(cli, settings=TINY_LLAMA | {"tie_word_embeddings": True})
    assert_follows_the_formula(cli, pairs_job(mesh=mesh), model)


def test_the_models_own_dropout_is_off(cli):
    model = save_model(
        cli, "gpt2", GPT2 | {"n_positions": 32, "resid_pdrop": 0.3, "attn_pdrop": 0.3}
    )
    assert_follows_the_formula(cli, pairs_job(recompute=True), model)


@pytest.mark.parametrize("settings", [{}, {"target_modules": ["lm_head", "up_proj"]}])
def test_the_reference_of_a_given_adapter_has_that_adapter(cli, settings):
    model = save_adapter(save_model(cli, dtype=torch.bfloat16), cli.folder / "adapter", **settings)
    lora = {"hugging_face": "model", "lora": {"from": "adapter"}}
    assert_follows_the_formula(cli, pairs_job(model=lora, mesh={"tensor": 2, "shard": 2}), model)
    answers.assert_same_adapter(cli.folder / "out", model, 1e-4)


@pytest.mark.parametrize(
    "model_type", sweep(["gemma2", "mixtral", "qwen3_5_text"], quick=["gemma2"])
)
def test_a_class(cli, model_type):
    model = save_small(model_type, cli.folder / "model")
    job = pairs_job(model=MODEL, mesh={"shard": 2}, steps=2, optimizer={"sgd": {"lr": 0.02}})
    assert_follows_the_formula(cli, job, model, 2e-3)


@pytest.mark.parametrize("has_lora", [False, True])
@pytest.mark.parametrize("precision", sweep(["fp32", "bf16"], quick=["bf16"]))
def test_a_random_model_has_the_same_bits_on_every_axis(cli, precision, has_lora):
    write_answers(cli.folder / "pairs", kind="pairs")
    model = {"llama": TINY_LLAMA} | ({"lora": {}} if has_lora else {})
    job = pairs_job(model=model, precision=precision, cut={"data": 3, "tensor": 2}, batch_size=5)
    job["optimizer"] = {"adamw": {"lr": 0.01}}

    done = cli.run(on_meshes(job, {"shard": 3, "tensor": 2}, {"pipeline": 2, "replicate": 2}))

    assert done["verdict"] == "IDENTICAL"
    losses = read_metrics(cli.folder / "out/reference")["loss"]
    assert losses[0] == pytest.approx(math.log(2))
    assert losses[-1] < losses[0]


def test_a_fork_with_another_seed_keeps_a_random_reference(cli):
    write_answers(cli.folder / "pairs", kind="pairs")
    job = pairs_job(model={"llama": TINY_LLAMA}, steps=2, checkpoint={"every": 1})
    job["data"]["shuffle"] = False
    parent = cli.json("run", cli.write(job))

    fork = cli.json("fork", parent["id"], "--step", 1, "--set", "seed=8")

    assert fork["runs"][0]["fingerprint"] == parent["runs"][0]["fingerprint"]


def test_a_new_adapter_needs_no_copy_for_its_reference(cli):
    save_model(cli)
    write_answers(cli.folder / "pairs", kind="pairs")
    write_answers(cli.folder / "answers")
    model = {"hugging_face": "model", "lora": {}}
    plans = [
        cli.json("plan", cli.write(job(model=model)))["runs"][0] for job in (pairs_job, answers_job)
    ]
    assert plans[0]["ranks"][0]["parameter_bytes"] == plans[1]["ranks"][0]["parameter_bytes"]


def test_what_has_no_pairs_or_another_loss_is_refused(cli):
    write_answers(cli.folder / "pairs", kind="pairs")
    write_answers(cli.folder / "answers")
    save_small("mixtral", cli.folder / "model", output_router_logits=True)
    assert "output_router_logits" in cli.refusal(warm(cli, pairs_job(model=MODEL)))
    job = pairs_job(model={"llama": TINY_LLAMA})
    for changes, words in (({"prepared": "answers"}, "`chosen`"), ({"packing": True}, "packing")):
        assert words in cli.refusal(job | {"data": job["data"] | changes})
