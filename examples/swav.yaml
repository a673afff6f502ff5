# Trains a small RegNet with SwAV, and compares one rank with DDP and FSDP.
# Run draw_patterns.py first, to write the images.
name: swav
seed: 7
model:
  regnet: {depth: 4, w_0: 16, w_a: 12, w_m: 2, group_width: 8}
  head: {swav: {widths: [64, 16], batch_norm: true, prototypes: [12]}}
data:
  images: data/patterns
  crops:
    - {size: 32, count: 2, scale: [0.4, 1]}
    - {size: 16, count: 2, scale: [0.1, 0.4]}
  augment:
    flip: 0.5
    color_jitter: {brightness: 0.2, contrast: 0.2, saturation: 0.2, hue: 0.02, p: 0.8}
    blur: {sigma: [0.1, 1], p: 0.5}
loss: {swav: {queue_length: 48, queue_start: 50}}
steps: 100
batch_size: 24
optimizer:
  sgd: {lr: 1.0, momentum: 0.9, weight_decay: 1.0e-6}
  larc: {trust_coefficient: 0.005}
  schedule: {warmup_steps: 5, decay: cosine}
  groups:
    - {match: ["head.prototypes.*"], frozen_steps: 10}
batch_norm: {sync: true}
recompute: true
compare:
  candidates:
    - {name: ddp, mesh: {replicate: 2}}
    - {name: fsdp, mesh: {shard: 2}}
    - {name: fsdp-3, mesh: {shard: 3}}
