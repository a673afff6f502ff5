# Fine-tunes distilgpt2 on one rank and with FSDP on two, and compares the runs.
# Run `prepare.py distilgpt2` first, to download the model and write the data.
name: distilgpt2
seed: 7
model: {hugging_face: data/distilgpt2}
data: {tokens: data/english.npy, sequence_length: 64}
steps: 20
batch_size: 4
optimizer:
  adamw: {lr: 1.0e-4, weight_decay: 0.1}
  clip_norm: 1.0
compare:
  candidates:
    - {name: fsdp, mesh: {shard: 2}}
