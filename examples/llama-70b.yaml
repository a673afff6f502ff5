# A model with the shape of Llama 3 70B on 1,024 ranks, for `lockstep plan` to estimate.
# The data is only a placeholder.
name: llama-70b
model:
  llama:
    vocab_size: 128256
    hidden_size: 8192
    intermediate_size: 28672
    num_hidden_layers: 80
    num_attention_heads: 64
    num_key_value_heads: 8
data: {text: ../docs/architecture.md, tokenizer: bytes, sequence_length: 4096}
steps: 1000
batch_size: 1024
micro_batch_size: 1
optimizer: {adamw: {}}
mesh: {pipeline: 8, shard: 16, tensor: 8}
sharding: optimizer
