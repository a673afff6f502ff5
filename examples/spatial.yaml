# Trains a 3-D convolutional network with a gradient penalty. Each volume is split into four slabs,
# and the job compares one rank that computes all four with two ranks that compute two each.
name: spatial
seed: 7
model:
  layers:
    - conv3d: {in_channels: 1, out_channels: 8, kernel_size: 3, padding: 1, padding_mode: circular}
    - group_norm: {num_groups: 2, num_channels: 8}
    - tanh
    - conv3d: {in_channels: 8, out_channels: 8, kernel_size: 3, padding: 1, stride: 2}
    - gelu
    - conv3d: {in_channels: 8, out_channels: 1, kernel_size: 1}
data: {synthetic: {samples: 2, shape: [1, 32, 16, 16]}}
loss: {mse: {}, gradient_penalty: 0.1}
steps: 10
batch_size: 2
optimizer: {adamw: {lr: 1.0e-2}}
cut: {spatial: 4, spatial_dim: 2}
compare:
  candidates:
    - {name: spatial, mesh: {spatial: 2}}
