"""An ordinary script for Transformers' Trainer, with nothing of Lockstep in it.

    lockstep check -- python examples/trainer_script.py [MODEL]

It accumulates two micro-batches, whose answers differ in length. With no MODEL it trains a tiny
Llama.
"""

import sys

import torch
import transformers

torch.manual_seed(0)
if len(sys.argv) > 1:
    model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1]).float()
else:
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=100, num_hidden_layers=2, **sizes)
    model = transformers.LlamaForCausalLM(config)

samples = []
for tokens in torch.randint(100, (1000, 32)):
    is_answer = torch.arange(32) >= torch.randint(1, 31, ())
    samples.append({"input_ids": tokens, "labels": tokens.where(is_answer, -100)})

settings = transformers.TrainingArguments(
    output_dir="tuned",
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    use_cpu=not torch.cuda.is_available(),
    report_to=[],
)
trainer = transformers.Trainer(model, settings, train_dataset=samples)
trainer.train()
trainer.save_model()
