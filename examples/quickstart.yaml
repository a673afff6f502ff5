# Trains a small Llama on a page of text three times, and compares the runs: on one rank, with
# FSDP on three ranks, and with hybrid sharding on four. docs/concepts.md explains why they agree.
name: quickstart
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
data: {text: quickstart.txt, tokenizer: bytes, sequence_length: 64}
steps: 60
batch_size: 12
optimizer:
  adamw: {lr: 3.0e-3, weight_decay: 0.1}
  clip_norm: 1.0
compare:
  candidates:
    - {name: fsdp, mesh: {shard: 3}}
    - {name: hsdp, mesh: {replicate: 2, shard: 2}}
