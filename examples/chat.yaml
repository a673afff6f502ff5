# Teaches SmolLM2 the answers of a help desk, with LoRA on packed conversations.
# Run `prepare.py chat` first, to write the conversations.
name: chat
seed: 7
model:
  hugging_face: hf://HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 16, alpha: 32}
data: {dataset: "data/chats/*.parquet", sequence_length: 192, packing: true}
validation: {data: {dataset: data/held-out.jsonl}, every: 10}
epochs: 2
batch_size: 2
cut: {data: 2}
mesh: {shard: 2}
optimizer:
  adamw: {lr: 1.0e-3}
  schedule: {warmup_steps: 2, decay: linear, decay_steps: 8}
