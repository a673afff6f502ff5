# Compares DDP with FSDP on the tiny RegNet, in fp16 with synchronised batch norm.
name: tiny-fp16-sync
seed: 7
model: {regnet: {preset: tiny}}
data: {synthetic: {samples: 20}}
steps: 12  # The loss scaler skips the first few steps.
batch_size: 4
optimizer: {sgd: {lr: 0.1}}
precision: fp16
batch_norm: {sync: true}
compare:
  reference: {name: ddp, mesh: {replicate: 2}}
  candidates:
    - {name: fsdp, mesh: {shard: 2}}
