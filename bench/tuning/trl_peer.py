"""Runs the LoRA job of finetune.py in TRL, with its own packing. Each rank writes a report."""

import json
import os
import resource
import sys
import time
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers
import trl
from smollm2 import MARKED_TEMPLATE, MODEL


class Timed(trl.SFTTrainer):
    """Notes when each micro-batch starts, and how many targets it has."""

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self.parts: list[tuple[int, float, int]] = []

    def training_step(self, model: Any, inputs: dict[str, Any], *others: Any) -> Any:
        targets = int((inputs["labels"][:, 1:] != -100).sum())
        self.parts.append((self.state.global_step, time.monotonic(), targets))
        return super().training_step(model, inputs, *others)


def main() -> None:
    path = Path(sys.argv[1])
    job = json.loads(path.read_text())
    ranks = int(os.environ.get("WORLD_SIZE", "1"))
    torch.set_num_threads(2 // ranks)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, chat_template=MARKED_TEMPLATE)
    settings = trl.SFTConfig(
        str(path.parent / "trl"),
        max_length=job["data"]["sequence_length"],
        packing=True,
        assistant_only_loss=True,
        per_device_train_batch_size=job["micro_batch_size"],
        gradient_accumulation_steps=job["batch_size"] // ranks // job["micro_batch_size"],
        max_steps=job["steps"],
        learning_rate=job["optimizer"]["adamw"]["lr"],
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        ddp_backend="gloo" if ranks > 1 else None,
        ddp_find_unused_parameters=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    lora = job["model"]["lora"]
    trainer = Timed(
        transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
        settings,
        processing_class=tokenizer,
        train_dataset=datasets.Dataset.from_parquet(
            str(path.parent / job["data"]["dataset"]), cache_dir=str(path.parent / "datasets")
        ),
        peft_config=peft.LoraConfig(
            r=lora["rank"], lora_alpha=lora["alpha"], target_modules="all-linear"
        ),
    )
    trainer.train()
    timed = [part for part in trainer.parts if part[0] > 0]
    report = {
        "targets": sum(part[2] for part in timed),
        "seconds": time.monotonic() - timed[0][1],
        "peak_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
    }
    (path.parent / f"report-{os.environ.get('RANK', '0')}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main()
