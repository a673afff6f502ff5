# Trains a small Llama whose layers are split into two tensor-parallel slices. The job compares one
# rank that computes both slices with two ranks that compute one each.
name: tensor
seed: 7
model:
  llama:
    vocab_size: 256
    hidden_size: 64
    intermediate_size: 192
    num_hidden_layers: 2
    num_attention_heads: 4
    num_key_value_heads: 2
    attention_dropout: 0.1
    tie_word_embeddings: true
data: {text: ../docs/architecture.md, tokenizer: bytes, sequence_length: 64}
steps: 20
batch_size: 12
optimizer:
  adamw: {lr: 3.0e-3, weight_decay: 0.1}
  clip_norm: 1.0
cut: {tensor: 2}
compare:
  candidates:
    - {name: tensor, mesh: {tensor: 2}}
