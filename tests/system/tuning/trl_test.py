"""From the same files, adapter and batches, the losses are those of TRL's trainers."""

import answers
import datasets
import pytest
import trl
from chats import save_chat_tokenizer, write_chats
from class_jobs import warm
from harness import TINY_LLAMA, tiny_job
from model_folders import save_model

pytestmark = pytest.mark.usefixtures("shared_cluster")

STEPS = 6
# A large eps keeps AdamW from blowing up the rounding of gradients that are nearly zero.
OPTIMIZER = {
    "adamw": {"lr": 5e-3, "eps": 1e-4, "weight_decay": 0},
    "clip_norm": 1.0,
    "schedule": {"warmup_steps": 2, "decay": "LINEAR"},
}
ARGUMENTS = {
    "learning_rate": 5e-3,
    "adam_epsilon": 1e-4,
    "warmup_steps": 2,
    "max_steps": STEPS,
    "max_length": 64,
    "logging_steps": 1,
    "use_cpu": True,
    "bf16": False,
    "gradient_checkpointing": False,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
    "train_sampling_strategy": "sequential",
}


def set_up(cli, has_lora, has_pairs=False):
    model = save_model(cli, settings=TINY_LLAMA | {"tie_word_embeddings": True})
    tokenizer = save_chat_tokenizer(cli.folder / "model")
    rows = write_chats(cli.folder / "chats.jsonl", 12, has_pairs)
    job = tiny_job(
        model={"hugging_face": "model"} | ({"lora": {"from": "adapter"}} if has_lora else {}),
        data={"dataset": "chats.jsonl", "sequence_length": 64, "shuffle": False},
        steps=STEPS,
        batch_size=4,
        optimizer=OPTIMIZER,
        mesh={"shard": 2},
    )
    if has_lora:
        model = answers.save_adapter(model, cli.folder / "adapter", task_type="CAUSAL_LM")
    given = {"processing_class": tokenizer, "train_dataset": datasets.Dataset.from_list(rows)}
    return job, model, given


def assert_same_curves(cli, job, trainer):
    cli.run(warm(cli, job))
    trainer.train()
    logged = trainer.state.log_history[:STEPS]
    curves = {name: [row[name] for row in logged] for name in ("loss", "grad_norm")}
    answers.assert_curves(cli.folder / "out", curves, 5e-5)
    if "lora" in job["model"]:
        answers.assert_same_adapter(cli.folder / "out", trainer.model, 5e-5)


@pytest.mark.parametrize("has_lora", [False, True])
def test_supervised_fine_tuning(cli, has_lora):
    job, model, given = set_up(cli, has_lora)
    # TRL takes each batch in two parts.
    batches = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    settings = trl.SFTConfig(cli.folder / "trl", assistant_only_loss=True, **batches, **ARGUMENTS)
    assert_same_curves(cli, job, trl.SFTTrainer(model, settings, **given))


def test_a_packed_batch_has_the_loss_of_the_unpacked_one(cli):
    job, model, given = set_up(cli, has_lora=True)
    job["data"]["packing"] = True
    job["batch_size"] = int(cli.json("plan", cli.write(warm(cli, job)))["runs"][0]["samples"])
    assert job["batch_size"] < 9
    settings = trl.SFTConfig(
        cli.folder / "trl", assistant_only_loss=True, per_device_train_batch_size=12, **ARGUMENTS
    )
    assert_same_curves(cli, job, trl.SFTTrainer(model, settings, **given))


@pytest.mark.parametrize("has_lora", [False, True])
def test_direct_preference_optimization(cli, has_lora):
    job, model, given = set_up(cli, has_lora, has_pairs=True)
    settings = trl.DPOConfig(cli.folder / "trl", per_device_train_batch_size=4, **ARGUMENTS)
    assert_same_curves(
        cli, job | {"loss": {"dpo": {}}}, trl.DPOTrainer(model, args=settings, **given)
    )
