# A model with the shape of Qwen3-235B-A22B on 256 ranks, for `lockstep plan` to estimate.
# The data is only a placeholder.
name: qwen3-235b
model: {hugging_face: qwen3-235b, init: random}
data: {text: ../../docs/architecture.md, tokenizer: bytes, sequence_length: 4096}
steps: 1000
batch_size: 1024
micro_batch_size: 1
precision: bf16
recompute: true
optimizer: {adamw: {}}
mesh: {pipeline: 4, shard: 2, expert: 32}
sharding: gradients
