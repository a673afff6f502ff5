# Trains a small Qwen3-MoE with its balancing loss, and with Muon for the hidden matrices. The job
# compares one rank with three that divide each layer's eight experts unevenly.
name: experts
seed: 7
model:
  hugging_face: qwen3-moe
  init: random
  config:
    vocab_size: 256
    hidden_size: 64
    moe_intermediate_size: 48
    num_hidden_layers: 2
    num_attention_heads: 4
    num_key_value_heads: 2
    num_experts: 8
    num_experts_per_tok: 2
    output_router_logits: true
    router_aux_loss_coef: 0.01
data: {text: ../docs/architecture.md, tokenizer: bytes, sequence_length: 64}
steps: 20
batch_size: 12
optimizer:
  muon: {lr: 0.02}
  adamw: {lr: 3.0e-3}
  clip_norm: 1.0
compare:
  candidates:
    - {name: experts, mesh: {expert: 3}}
