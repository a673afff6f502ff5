# Compares DDP with FSDP on the tiny RegNet, in fp32 with unsynchronised batch norm.
name: tiny-fp32-plain
seed: 7
model: {regnet: {preset: tiny}}
data: {synthetic: {samples: 20}}
steps: 5
batch_size: 4
optimizer: {sgd: {lr: 0.1}}
precision: fp32
compare:
  reference: {name: ddp, mesh: {replicate: 2}}
  candidates:
    - {name: fsdp, mesh: {shard: 2}}
