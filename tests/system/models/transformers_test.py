"""The built-in models and recipes train as stock PyTorch trains Transformers' models."""

import numpy as np
import oracle
import padding
import pytest
import torch
import transformers
from harness import TINY_LLAMA, read_metrics, tiny_job
from model_folders import (
    ADAMW,
    GPT2,
    LLAMA3_ROPE,
    SLIDING,
    assert_trains_alike,
    edit_config,
    folder_job,
    load,
    save_model,
    tokens,
)
from safetensors.torch import load_file, save_file

pytestmark = pytest.mark.usefixtures("shared_cluster")

SGD = {"sgd": {"lr": 0.05, "momentum": 0.9, "dampening": 0.1, "weight_decay": 0.01}}
NESTEROV = {"sgd": {"lr": 0.05, "momentum": 0.9, "nesterov": True}, "clip_norm": 0.5}
AMSGRAD = {"adamw": {"lr": 1e-2, "eps": 1e-3, "betas": [0.8, 0.5], "amsgrad": True}}


@pytest.mark.parametrize(
    ("family", "settings", "optimizer"),
    [
        ("llama", TINY_LLAMA, ADAMW),
        (
            "llama",
            TINY_LLAMA | {"rope_parameters": LLAMA3_ROPE, "pad_token_id": 5, "head_dim": 16},
            SGD,
        ),
        (
            "llama",
            TINY_LLAMA | {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"},
            AMSGRAD,
        ),
        ("mistral", TINY_LLAMA | {"sliding_window": 4}, NESTEROV),
        ("qwen2", TINY_LLAMA | SLIDING | {"tie_word_embeddings": True}, ADAMW),
        ("qwen3", TINY_LLAMA | {"head_dim": 8}, ADAMW),
        ("gpt2", GPT2, ADAMW),
        # So small a probability drops nothing, but takes the decomposed attention.
        ("gpt2", GPT2 | {"attn_pdrop": 1e-12, "scale_attn_by_inverse_layer_idx": True}, SGD),
    ],
)
def test_family_matches_transformers(cli, family, settings, optimizer):
    model = save_model(cli, family, settings)
    assert_trains_alike(cli, model, folder_job(optimizer=optimizer, mesh={"shard": 3}))
    torch.testing.assert_close(
        load(cli.folder / "out").state_dict(), model.state_dict(), rtol=0, atol=1e-4
    )


def test_fp64_matches_to_its_own_rounding(cli):
    model = save_model(cli, "gpt2", GPT2).double()
    job = folder_job(precision="fp64", mesh={"replicate": 2})
    cli.run(job)

    def wide_loss(model, input_ids, labels):
        logits = model(input_ids).logits[:, :-1]
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten())

    curves = oracle.train(
        model, tokens(cli), job, oracle.optimizer_of(job, model.parameters()), wide_loss
    )
    oracle.assert_agrees(cli.folder / "out", curves, model, 1e-11)


# Samples have 3 or 40 targets, and one micro-batch has none. A mean of the micro-batches' means
# would weigh the short samples more.
@pytest.mark.parametrize(
    ("family", "settings"), [("llama", TINY_LLAMA), ("gpt2", GPT2 | {"n_positions": 64})]
)
def test_masked_targets_count_as_in_the_whole_batch(cli, family, settings):
    model = save_model(cli, family, settings)
    ids = torch.randint(101, (6, 41))
    labels, mask = ids.clone(), torch.ones_like(ids)
    labels[0, 4:] = labels[2:4] = labels[5, :11] = -100
    mask[0, 4:] = mask[5, :10] = 0
    data = {"input_ids": ids, "labels": labels, "attention_mask": mask}
    save_file(data, cli.folder / "rows.safetensors")
    job = folder_job(
        data={"tensors": "rows.safetensors", "shuffle": False}, batch_size=6, mesh={"shard": 3}
    )
    assert_trains_alike(cli, model, job, data)


def loss_within_documents(model, input_ids, labels, position_ids, attention_mask=None):
    """Transformers looks for documents only where there is no mask, so this writes one out."""
    real = torch.ones_like(input_ids) if attention_mask is None else attention_mask
    documents = (position_ids == 0).cumsum(1)
    sees = (documents[:, :, None] == documents[:, None, :]) & (real[:, None, :] == 1)
    return model(
        input_ids, attention_mask=sees.tril()[:, None], position_ids=position_ids, labels=labels
    ).loss


@pytest.mark.parametrize("kind", padding.KINDS)
def test_padding_and_documents_match_transformers(cli, kind):
    is_gpt2 = kind in ("left", "documents")
    model = save_model(cli, *(("gpt2", GPT2) if is_gpt2 else ("llama", TINY_LLAMA)))
    data = padding.rows_of(kind)
    save_file(data, cli.folder / "rows.safetensors")
    job = folder_job(
        data={"tensors": "rows.safetensors", "shuffle": False}, batch_size=6, cut={"data": 2}
    )
    cli.run(job)
    loss = loss_within_documents if "documents" in kind else oracle.own_loss
    curves = oracle.train(model, data, job, oracle.optimizer_of(job, model.parameters()), loss)
    oracle.assert_agrees(cli.folder / "out", curves, model)


def test_a_batch_with_no_target_changes_nothing(cli):
    model = save_model(cli)
    ids = torch.randint(101, (7, 9))
    save_file(
        {"input_ids": ids, "labels": torch.full_like(ids, -100)}, cli.folder / "rows.safetensors"
    )
    cli.run(folder_job(data={"tensors": "rows.safetensors"}, mesh={"shard": 2}))
    oracle.assert_agrees(cli.folder / "out", {"loss": [0] * 5, "grad_norm": [0] * 5}, model, 0)


def test_tied_weights_get_both_gradients_and_are_stored_once(cli):
    model = save_model(cli, settings=TINY_LLAMA | {"tie_word_embeddings": True})
    assert_trains_alike(cli, model, folder_job(optimizer=SGD, mesh={"shard": 3}, cut={"data": 5}))
    assert "lm_head.weight" not in load_file(cli.folder / "out/model.safetensors")
    loaded = load(cli.folder / "out")
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight


# Each rank has four micro-batches. The warm-up starts from 0, so step 1 changes no weight, and a
# lost micro-batch or a second division shows only in its gradients and in the momentum.
def test_every_micro_batch_reaches_the_gradient_once(cli):
    model = save_model(cli)
    optimizer = {"sgd": {"lr": 0.5, "momentum": 0.9}, "schedule": {"warmup_steps": 2}}
    candidates = [
        {"name": name, "mesh": {"shard": 2}, "sharding": name}
        for name in ("optimizer", "gradients", "parameters")
    ]
    job = folder_job(
        steps=2,
        batch_size=16,
        micro_batch_size=2,
        optimizer=optimizer,
        compare={"candidates": candidates},
    )
    result = cli.run(job)
    assert result["verdict"] == "IDENTICAL"
    assert result["runs"][1]["spec"]["cut"]["data"] == 8
    stock = oracle.optimizer_of(job, model.parameters())
    schedule = transformers.get_constant_schedule_with_warmup(stock, 2)
    curves = oracle.train(model, tokens(cli), job, stock, after=lambda _: schedule.step())
    assert curves["lr"] == [0, 0.25]
    for run in candidates:
        oracle.assert_agrees(cli.folder / "out" / run["name"], curves, model)


@pytest.mark.parametrize(
    "spelling",
    [
        {"rope_parameters": {"rope_type": "default", "rope_theta": 3.0}},
        {"rope_parameters": "absent", "rope_theta": 3.0, "rope_scaling": None},
        {
            "rope_parameters": "absent",
            "rope_theta": 3,
            "rope_scaling": {"type": "linear", "factor": 2.0},
        },
    ],
)
def test_rope_is_read_as_transformers_4_and_5_write_it(cli, spelling):
    usual = save_model(cli)
    edit_config(cli, **spelling)
    model = load(cli.folder / "model")
    batch = oracle.batch_of(tokens(cli), 0, 7)
    assert abs(model(**batch).loss - usual(**batch).loss) > 1e-3
    assert_trains_alike(cli, model, folder_job(steps=1))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"factor": None},
        {"truncate": False, "beta_fast": 4, "beta_slow": 0.5},
        {"mscale": 3.0, "mscale_all_dim": 0.5},
        {"mscale": 3.0},
        {"attention_factor": 0.7, "mscale": 3.0, "mscale_all_dim": 0.5},
    ],
    ids=str,
)
def test_yarn_is_that_of_transformers(cli, settings):
    usual = save_model(cli)
    yarn = {"rope_type": "yarn", "rope_theta": 50.0, "factor": 4.0}
    yarn |= {"original_max_position_embeddings": 32} | settings
    edit_config(cli, rope_parameters=yarn, max_position_embeddings=256)
    model = load(cli.folder / "model")
    batch = oracle.batch_of(tokens(cli), 0, 7)
    assert abs(model(**batch).loss - usual(**batch).loss) > 1e-3
    assert_trains_alike(cli, model, folder_job(steps=1))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"rope_parameters": {"rope_type": "yarn"}}, "yarn scaling needs it"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, 'rope_scaling.type is "dynamic"'),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "longrope"}}, "give `implementation: transformers`"),
        ({"hidden_act": "mish"}, 'hidden_act is "mish"'),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"intermediate_size": 41}, "gate_proj.weight has the shape [40, 24]"),
        ({"num_hidden_layers": 3}, "lacks model.layers.2"),
        ({"num_hidden_layers": 1}, "no use for model.layers.1"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused_by_name(cli, change, named):
    save_model(cli)
    edit_config(cli, **change)
    assert named in cli.refusal(folder_job())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sharded_half_precision_files_load_and_exports_are_sharded(cli, dtype):
    model = save_model(cli, dtype=dtype, max_shard_size="8KB")
    assert len(list(cli.folder.glob("model/*.safetensors"))) > 2
    (cli.folder / "model/chat_template.jinja").write_text("{{ messages }}")
    assert_trains_alike(cli, model, folder_job(mesh={"shard": 2}))
    export = ("export", cli.json("list")["jobs"][0]["id"], "out", "--max-shard-size", "20KB")
    assert "another form (model.safetensors)" in cli(*export, code=2).stderr
    (cli.folder / "out/model.safetensors").unlink()
    cli(*export)
    names = {path.name for path in (cli.folder / "out").iterdir()}
    assert {
        "model-00002-of-00003.safetensors",
        "generation_config.json",
        "chat_template.jinja",
    } <= names
    assert "model.safetensors" not in names
    torch.testing.assert_close(
        load(cli.folder / "out").state_dict(), model.state_dict(), rtol=0, atol=1e-4
    )


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", TINY_LLAMA | {"hidden_size": 128}),
        ("gpt2", GPT2 | {"n_embd": 96}),
        ("llama", TINY_LLAMA | {"hidden_size": 128, "initializer_range": 0.0}),
    ],
)
def test_random_weights_have_transformers_distributions(cli, family, settings):
    cli.run(tiny_job(model={family: settings}, steps=1, optimizer={"sgd": {"lr": 0}}))
    ours = load(cli.folder / "out")
    theirs = transformers.AutoModelForCausalLM.from_config(ours.config).state_dict()
    for name, tensor in ours.state_dict().items():
        assert tensor.std() == pytest.approx(theirs[name].std().item(), rel=0.1), name
        assert tensor.mean() == pytest.approx(theirs[name].mean().item(), abs=0.003), name
    matrices = [tensor.flatten()[0].item() for tensor in ours.parameters() if tensor.dim() == 2]
    assert len(set(matrices)) == len(matrices)


# One tensor inside a trainable unit is frozen in steps 1 to 3, and weight decay must not move it.
@pytest.mark.parametrize(
    ("decay", "stock_schedule"), [("cosine", "cosine_with_min_lr"), ("linear", "linear")]
)
def test_a_whole_recipe_matches(cli, decay, stock_schedule):
    model = save_model(cli)
    late, never = "model.layers.0.mlp.up_proj.weight", "model.layers.1.self_attn.q_proj.weight"
    ratio = 0.1 if decay == "cosine" else 0
    groups = [
        {"match": [late], "frozen_steps": 3},
        {"match": [never], "frozen": True},
        {"match": ["*norm*"], "weight_decay": 0},
        {"match": ["model.layers.1.*", "lm_head.*"], "lr_scale": 0.5},
    ]
    optimizer = ADAMW | {
        "groups": groups,
        "schedule": {"warmup_steps": 2, "decay": decay, "min_lr_ratio": ratio},
    }
    held_out = np.random.default_rng(1).integers(101, size=9 * 16 + 4)
    np.save(cli.folder / "held.npy", held_out)
    validation = {"data": {"tokens": "held.npy"}, "every": 3}
    job = folder_job(steps=7, optimizer=optimizer, mesh={"shard": 3}, validation=validation)
    cli.run(job)

    parts = [{"params": []}, {"params": [], "weight_decay": 0}, {"params": [], "lr": 0.5e-2}]
    for name, parameter in model.named_parameters():
        part = 1 if "norm" in name else 2 if name.startswith(("model.layers.1", "lm_head")) else 0
        parts[part]["params"].append(parameter)
    model.get_parameter(never).requires_grad_(False)
    stock = oracle.optimizer_of(job, parts)
    extra = {"min_lr_rate": ratio} if ratio else {}
    schedule = transformers.get_scheduler(stock_schedule, stock, 2, 7, extra)
    losses = []

    def after(step):
        schedule.step()
        losses.append(
            model.eval()(**oracle.samples_of(held_out, 9)).loss.item() if step % 3 == 0 else None
        )

    def before(step):
        model.get_parameter(late).requires_grad_(step > 3)

    curves = oracle.train(model, tokens(cli), job, stock, before=before, after=after)
    oracle.assert_agrees(cli.folder / "out", curves | {"val_loss": losses}, model)

    cli.run(job | {"steps": 3})
    start, end = (load_file(cli.folder / name / "model.safetensors") for name in ("model", "out"))
    assert {name for name in start if torch.equal(start[name], end[name])} == {late, never}


def test_validation_turns_dropout_off_and_leaves_the_bits_alone(cli):
    save_model(cli, "gpt2", GPT2 | {"resid_pdrop": 0.5, "attn_pdrop": 0.5})
    checked = {"mesh": {"shard": 2}, "validation": {"data": {"tokens": "tokens.npy"}}}
    assert cli.run(folder_job(compare={"candidates": [checked]}))["verdict"] == "IDENTICAL"
    folder = cli.folder / "out/candidate-1"
    want = load(folder).eval()(**tokens(cli)).loss.item()
    assert read_metrics(folder)["val_loss"] == pytest.approx([None] * 4 + [want], rel=1e-5)


def test_each_epoch_takes_every_sample_once_in_a_new_order(cli):
    model = save_model(cli).eval()
    np.save(cli.folder / "few.npy", np.load(cli.folder / "tokens.npy")[: 9 * 11])
    data = {"tokens": "few.npy", "sequence_length": 9}
    job = cli.run(
        folder_job(data=data, steps=None, epochs=2, batch_size=1, optimizer={"sgd": {"lr": 0}})
    )
    assert job["runs"][0]["step"] == 22
    want = sorted(model(**oracle.batch_of(tokens(cli), row, 1)).loss.item() for row in range(11))
    losses = read_metrics(cli.folder / "out")["loss"]
    assert losses[:11] != losses[11:]
    assert sorted(losses[:11]) == sorted(losses[11:]) == pytest.approx(want, rel=1e-5)


def test_weights_replace_the_initial_ones_where_they_may(cli):
    save_model(cli)
    start = load_file(cli.folder / "model/model.safetensors")
    given = {name: tensor + 1 for name, tensor in start.items() if name != "lm_head.weight"}
    save_file(given, cli.folder / "trunk.safetensors")
    model = {"hugging_face": "model", "weights": {"from": "trunk.safetensors"}}
    job = folder_job(model=model, steps=1, optimizer={"sgd": {"lr": 0}}, mesh={"shard": 2})
    assert "lacks lm_head.weight" in cli.refusal(job)
    cli("run", "job.yaml", "--set", "model.weights.allow_missing=[lm_head.*]", "--out", "out")
    torch.testing.assert_close(
        load_file(cli.folder / "out/model.safetensors"), start | given, rtol=0, atol=0
    )
