"""LoRA trains as PEFT's does, with the same bits on every mesh and through a failure."""

import json
import os
import signal

import answers
import exported
import pytest
import torch
from answers import answers_job, packed_job, save_adapter, write_answers
from class_jobs import MODEL, tensor_split, warm
from harness import ENDLESS, TINY_LLAMA, on_meshes, sweep
from model_folders import GPT2, save_model
from safetensors.torch import load_file
from small_models import save_small
from torch import nn

FROM_PEFT = {"lora": {"from": "adapter"}}
shared = pytest.mark.usefixtures("shared_cluster")


def lora_job(**changes):
    lora = changes.pop("lora", {"rank": 3, "alpha": 5, "dropout": 0.2})
    return packed_job(
        model=changes.pop("model", {"hugging_face": "model"}) | {"lora": lora}, **changes
    )


def assert_trains_as_peft(cli, job, model, samples):
    cli.run(warm(cli, job))
    curves = answers.train(model, job, lambda: answers.mean_loss(model, samples))
    answers.assert_curves(cli.folder / "out", curves)
    answers.assert_same_adapter(cli.folder / "out", model, 5e-5)


@shared
@pytest.mark.parametrize(
    ("family", "dtype", "mesh", "settings"),
    [
        ("llama", torch.bfloat16, {"shard": 3}, {}),
        ("llama", torch.float32, {"tensor": 2}, {"modules_to_save": ["norm"], "use_rslora": True}),
        ("llama", torch.bfloat16, {"tensor": 2}, {"target_modules": ["v_proj", "lm_head"]}),
        ("gpt2", torch.float16, {"tensor": 3, "pipeline": 2}, {"fan_in_fan_out": True}),
    ],
)
def test_an_adapter_of_peft_trains_as_it_does_there(cli, family, dtype, mesh, settings):
    config = GPT2 | {"n_positions": 32} if family == "gpt2" else TINY_LLAMA
    model = save_adapter(save_model(cli, family, config, dtype), cli.folder / "adapter", **settings)
    samples = write_answers(cli.folder / "answers")
    assert_trains_as_peft(cli, lora_job(lora={"from": "adapter"}, mesh=mesh), model, samples)


@shared
@pytest.mark.parametrize(
    "model_type", sweep(["phi3", "gemma3_text", "falcon", "gpt_neox", "qwen3_moe"], quick=["phi3"])
)
def test_a_class_trains_as_in_peft(cli, model_type):
    base = save_small(model_type, cli.folder / "model")
    targets = {"target_modules": ["q_proj", "o_proj"]} if model_type == "qwen3_moe" else {}
    model = save_adapter(base, cli.folder / "adapter", **targets)
    samples = write_answers(cli.folder / "answers")
    mesh = {"shard": 2} if model_type in ("falcon", "gpt_neox") else {"tensor": 2}
    job = answers_job(model=MODEL | FROM_PEFT, mesh=mesh, steps=2, optimizer={"sgd": {"lr": 0.01}})
    assert_trains_as_peft(cli, job, model, samples)


@shared
def test_an_exported_model_trains_as_in_peft_and_its_weights_stay_in_the_archive(cli):
    torch.manual_seed(0)
    base = nn.Sequential(
        nn.Linear(6, 40), nn.ReLU(), nn.Linear(40, 40), nn.Tanh(), nn.Linear(40, 3)
    )
    data = {"x": torch.randn(10, 6), "y": torch.randint(3, (10,))}

    def loss(model, x, y):
        return nn.functional.cross_entropy(model(x), y)

    exported.export(cli, base, data, loss)
    model = save_adapter(base, cli.folder / "adapter", target_modules=["0", "2"])
    job = exported.archive_job(cli, data, optimizer=answers.SGD, mesh={"shard": 3})
    job["model"] |= FROM_PEFT

    done = cli.run(job)

    answers.assert_curves(
        cli.folder / "out", answers.train(model, job, lambda: loss(model, **data))
    )
    answers.assert_same_adapter(cli.folder / "out", model)
    (saved,) = cli.json("checkpoints", done["id"])["checkpoints"]
    assert int(saved["size_bytes"]) == 4 * 3 * (6 + 3 * 40)


@shared
def test_a_new_adapter_has_the_layers_and_the_distributions_of_peft(cli):
    settings = TINY_LLAMA | {"hidden_size": 256, "tie_word_embeddings": True}
    base = save_model(cli, settings=settings, dtype=torch.bfloat16)
    samples = write_answers(cli.folder / "answers")
    job = lora_job(lora={"rank": 16}, steps=1, optimizer={"adamw": {"lr": 0}})

    done = cli.run(job)

    assert done["runs"][0]["latest"]["loss"] == pytest.approx(
        answers.mean_loss(base, samples).item()
    )
    save_adapter(base, cli.folder / "adapter", r=16, init_lora_weights=True)
    ours, theirs = (
        load_file(cli.folder / one / "adapter_model.safetensors") for one in ("out", "adapter")
    )
    assert ours.keys() == theirs.keys()
    for name, wanted in theirs.items():
        assert ours[name].shape == wanted.shape
        assert ours[name].std() == pytest.approx(wanted.std(), rel=0.1), name
        assert ours[name].abs().max() == pytest.approx(wanted.abs().max(), rel=0.02), name
    (saved,) = cli.json("checkpoints", done["id"])["checkpoints"]
    assert int(saved["size_bytes"]) == 3 * sum(one.nbytes for one in ours.values())
    # The frozen matrices stay in the files' 16 bits.
    (rank,) = cli.json("plan", cli.write(job))["runs"][0]["ranks"]
    frozen = sum(one.numel() for name, one in base.named_parameters() if "lora" not in name)
    assert int(rank["parameter_bytes"]) < 2.2 * frozen + int(saved["size_bytes"]) / 3


@shared
@pytest.mark.parametrize("precision", sweep(["fp32", "bf16", "fp16"], quick=["bf16"]))
@pytest.mark.parametrize("model_type", sweep(["llama", "mixtral"], quick=["mixtral"]))
def test_the_bits_are_the_same_on_every_axis(cli, model_type, precision):
    save_small(model_type, cli.folder / "model").bfloat16().save_pretrained(cli.folder / "model")
    write_answers(cli.folder / "answers")
    model = {"hugging_face": "model"} if model_type == "llama" else tensor_split(model_type)
    job = lora_job(model=model, cut={"data": 3, "tensor": 2}, precision=precision.upper())
    job = on_meshes(job, {"shard": 3, "tensor": 2}, {"pipeline": 2, "replicate": 2})
    job["compare"]["candidates"] += [
        {"mesh": {"shard": 2}, "recompute": True, "sharding": "OPTIMIZER"}
    ]

    done = cli.run(warm(cli, job | {"audit": {"every": 2}}))

    assert done["verdict"] == "IDENTICAL"
    folders = [cli.folder / "out" / run["name"] for run in done["runs"]]
    assert len({(one / "adapter_model.safetensors").read_bytes() for one in folders}) == 1


@shared
def test_bf16_and_another_cut_only_round_differently(cli):
    save_model(cli, dtype=torch.bfloat16)
    write_answers(cli.folder / "answers")
    candidates = [{"cut": {"data": 3, "tensor": 2}}, {"precision": "bf16"}]

    done = cli.run(lora_job(compare={"candidates": candidates}))

    assert [run["verdict"] for run in done["runs"][1:]] == ["EQUIVALENT"] * 2
    assert done["runs"][2]["latest"]["loss"] == pytest.approx(
        done["runs"][0]["latest"]["loss"], rel=0.02
    )


@pytest.mark.parametrize("kind", sweep(["lora", "dpo", "both"], quick=["both"]))
def test_a_killed_rank_changes_no_bit(cli, kind):
    save_model(cli, dtype=torch.bfloat16)
    write_answers(cli.folder / "answers")
    write_answers(cli.folder / "pairs", kind="pairs")
    job = lora_job() if kind == "lora" else answers.pairs_job(batch_size=3)
    if kind == "both":
        job["model"] |= {"lora": {"dropout": 0.1, "also_train": ["norm"]}}
    job |= {"cut": {"data": 3}, "optimizer": {"adamw": {"lr": 1e-5}}, "checkpoint": {"every": 3}}
    cli.start_coordinator()
    cli.start_worker("one", 2)
    job_id = cli.submit(job | {"steps": ENDLESS, "mesh": {"shard": 2}})
    cli.await_run(job_id, lambda run: run.get("checkpoint_step"))

    os.kill(cli.pid_of_rank(job_id, 1), signal.SIGKILL)
    cli.await_training(job_id, 2)
    steps = cli.json("cancel", job_id)["runs"][0]["checkpoint_step"] + 2
    done = cli.json("resume", job_id, "--steps", steps)

    assert cli.events(job_id, "ATTEMPT_FAILED")
    assert (
        done["runs"][0]["fingerprint"] == cli.run(job | {"steps": steps})["runs"][0]["fingerprint"]
    )


@shared
def test_what_an_adapter_cannot_be_is_refused(cli):
    base = save_model(cli, settings=TINY_LLAMA | {"tie_word_embeddings": True})
    write_answers(cli.folder / "answers")
    save_adapter(base, cli.folder / "adapter")

    def refusal(lora, **changes):
        return cli.refusal(lora_job(lora=lora, **changes))

    assert "q_prog matches no linear layer" in refusal({"targets": ["v_proj", "q_prog"]})
    assert "list it under also_train" in refusal({"targets": ["lm_head"]})
    assert "matches no module" in refusal({"also_train": ["*.weight"]})
    assert "model.lora.rank differs" in refusal({"from": "adapter", "rank": 4})
    groups = [{"match": ["model.norm.*"], "frozen": False}]
    assert "also_train instead" in refusal({}, optimizer=answers.SGD | {"groups": groups})
    one_layer = {"hugging_face": "model", "config": {"num_hidden_layers": 1}}
    assert "layers.1.mlp" in refusal({"from": "adapter"}, model=one_layer)
    path = cli.folder / "adapter/adapter_config.json"
    config = json.loads(path.read_text())
    for key, value in {
        "use_dora": True,
        "alpha_pattern": {"q_proj": 2},
        "init_lora_weights": "pissa",
    }.items():
        path.write_text(json.dumps(config | {key: value}))
        assert key in refusal({"from": "adapter"})
