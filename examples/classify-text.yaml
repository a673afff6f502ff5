# Teaches DistilBERT, straight from the hub, to tell lines of code from lines of prose.
# Run `prepare.py classify-text` first, to write the data.
name: classify-text
seed: 7
model: {hugging_face: "hf://distilbert/distilbert-base-uncased"}
data: {dataset: data/lines.csv, sequence_length: 32, truncate: true}
steps: 24
batch_size: 8
mesh: {shard: 2}
optimizer:
  adamw: {lr: 1.0e-4}
