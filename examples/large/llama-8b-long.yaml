# A model with the shape of Llama 3 8B, on rows of 128,000 tokens and 16 ranks, for `lockstep plan`
# to estimate. Any file of tokens will do:
#   python3 -c "import numpy; numpy.save('examples/large/tokens.npy', numpy.zeros(512000, 'int32'))"
name: llama-8b-long
model:
  llama:
    vocab_size: 128256
    hidden_size: 4096
    intermediate_size: 14336
    num_hidden_layers: 32
    num_attention_heads: 32
    num_key_value_heads: 8
    max_position_embeddings: 131072
data: {tokens: tokens.npy, sequence_length: 128000}
steps: 1000
batch_size: 4
precision: bf16
recompute: true
optimizer: {adamw: {}}
mesh: {shard: 4, context: 4}
