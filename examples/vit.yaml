# Trains an exported vision transformer on one rank and with FSDP on two, and compares the runs.
# Run `prepare.py vit` first, to export the model and write the data.
name: vit
seed: 7
model: {exported: data/vit.pt2}
data: {tensors: data/stripes.safetensors}
steps: 4
batch_size: 4
optimizer:
  adamw: {lr: 1.0e-4}
compare:
  candidates:
    - {name: fsdp, mesh: {shard: 2}}
