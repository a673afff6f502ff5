# Trains a small Llama on rows of 2,047 tokens, each of which is cut into two slices. The job compares
# one rank that computes both slices with two ranks that compute one each.
name: context
seed: 7
model:
  llama:
    vocab_size: 256
    hidden_size: 64
    intermediate_size: 192
    num_hidden_layers: 2
    num_attention_heads: 4
    num_key_value_heads: 2
data: {text: ../docs/architecture.md, tokenizer: bytes, sequence_length: 2047}
steps: 20
batch_size: 1
optimizer:
  adamw: {lr: 3.0e-3, weight_decay: 0.1}
  clip_norm: 1.0
cut: {context: 2}
compare:
  candidates:
    - {name: context, mesh: {context: 2}}
