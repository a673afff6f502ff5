"""Trains with Transformers' Trainer or with TRL: with_trainer.py NETWORK WORD..."""

import sys

import networks
import torch
import transformers

name, *words = sys.argv[1:]
has = words.__contains__
torch.manual_seed(0)
model = networks.make_model(name, 0.1 * has("dropout"))
if has("lora"):
    import peft

    lora = peft.LoraConfig(
        r=2, target_modules="all-linear", lora_dropout=0.1 * has("dropout"), task_type="CAUSAL_LM"
    )
    model = peft.get_peft_model(model, lora)
settings = {
    "output_dir": "out",
    "use_cpu": not has("cuda"),
    "report_to": [],
    "disable_tqdm": True,
    "max_steps": 30,
    "warmup_steps": 2,
    "learning_rate": 1e-2,
    "weight_decay": 0.1,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 3,
    "bf16": has("bf16"),
    "gradient_checkpointing": has("recompute"),
    "save_steps": 2,
    "save_total_limit": 1,
}
settings |= {"label_smoothing_factor": 0.1} if has("smooths") else {}
settings |= {"average_tokens_across_devices": False} if has("counts_own_rank") else {}
settings |= {"ddp_find_unused_parameters": False} if has("recompute") else {}
samples = networks.make_dataset(name)


class OwnLossTrainer(transformers.Trainer):
    """Takes each micro-batch's mean, while Trainer expects a sum over the step's targets."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).loss


def word_tokenizer():
    import tokenizers

    vocabulary = {f"w{token}": token for token in range(networks.VOCABULARY)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="w0", bos_token="w1", eos_token="w2"
    )


def text(sample, start, end):
    return "".join(f"w{token} " for token in sample["input_ids"][start:end])


if has("sft") or has("dpo"):
    import datasets
    import trl

    rows = [
        {"prompt": text(sample, 0, 3), "completion": text(sample, 3, 4 + index % 7)}
        for index, sample in enumerate(samples)
    ]
    options = {"processing_class": word_tokenizer()}
    if has("dpo"):
        rows = [
            {"prompt": row["prompt"], "chosen": row["completion"], "rejected": row["prompt"]}
            for row in rows
        ]
        options |= {} if has("lora") else {"ref_model": networks.make_model(name)}
    kind, config = (
        (trl.DPOTrainer, trl.DPOConfig) if has("dpo") else (trl.SFTTrainer, trl.SFTConfig)
    )
    trainer = kind(
        model, args=config(**settings), train_dataset=datasets.Dataset.from_list(rows), **options
    )
else:
    kind = OwnLossTrainer if has("own_loss") else transformers.Trainer
    trainer = kind(model, transformers.TrainingArguments(**settings), train_dataset=samples)
if has("drops_count"):
    trainer.model_accepts_loss_kwargs = False
trainer.train()
trainer.save_model()
