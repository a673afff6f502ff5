# Compares DDP with FSDP on the tiny RegNet, in fp32 with synchronised batch norm.
name: tiny-fp32-sync
seed: 7
model: {regnet: {preset: tiny}}
data: {synthetic: {samples: 20}}
steps: 5
batch_size: 4
optimizer: {sgd: {lr: 0.1}}
precision: fp32
batch_norm: {sync: true}
compare:
  reference: {name: ddp, mesh: {replicate: 2}}
  candidates:
    - {name: fsdp, mesh: {shard: 2}}
