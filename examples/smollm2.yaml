# Fine-tunes SmolLM2 on a text file, with a learning-rate schedule and a validation loss.
# Run `prepare.py smollm2` first, to download the model and write the data.
name: smollm2
seed: 7
model: {hugging_face: data/smollm2}
data: {text: data/english.txt, sequence_length: 64}
validation: {data: {text: data/held-out.txt}, every: 4}
steps: 12
batch_size: 4
mesh: {shard: 2}
optimizer:
  adamw: {lr: 1.0e-4, weight_decay: 0.1}
  clip_norm: 1.0
  schedule: {warmup_steps: 3, decay: cosine, min_lr_ratio: 0.1}
  groups:
    - {match: ["*norm.weight"], weight_decay: 0}
