# Teaches a ViT, straight from the hub, to tell horizontal stripes from vertical ones.
# Run `prepare.py classify-images` first, to draw the images.
name: classify-images
seed: 7
model: {hugging_face: "hf://google/vit-base-patch16-224"}
data: {images: data/stripes/train}
validation: {data: {images: data/stripes/held-out}, every: 6}
steps: 6
batch_size: 4
mesh: {shard: 2}
optimizer:
  adamw: {lr: 1.0e-4}
