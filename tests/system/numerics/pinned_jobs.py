"""Small jobs whose bits are pinned. Together they pass through all of the engine's arithmetic.

Each function writes its inputs into a folder and returns the job. Every input comes from integer
arithmetic, as the random numbers of NumPy and PyTorch vary with the version and the processor.
A change to a job or to its inputs changes its bits, so add a new job instead.
"""

import hashlib
import json
import math

import lockstep
import numpy as np
import torch
from answers import LENGTHS, write_answers
from PIL import Image
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional
from torchvision.models import VisionTransformer

PORTABLE_JOBS, VENDOR_JOBS = {}, {}

LLAMA = {
    "vocab_size": 101,
    "hidden_size": 32,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
GPT2 = {"vocab_size": 101, "n_positions": 16, "n_embd": 24, "n_layer": 2, "n_head": 3}
REGNET = {"depth": 4, "w_0": 8, "w_a": 8, "w_m": 2, "group_width": 8}
ADAMW = {"adamw": {"lr": 0.01, "weight_decay": 0.1}, "clip_norm": 0.5}
SGD = {"sgd": {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.001}}


def pinned(make):
    PORTABLE_JOBS[make.__name__] = make
    return make


def pinned_by_processor(make):
    VENDOR_JOBS[make.__name__] = make
    return make


def job(**fields):
    usual = {"seed": 11, "device": "cpu", "steps": 4, "batch_size": 7, "cut": {"data": 3}}
    return usual | fields


def integers(name, limit, *shape):
    """Returns numbers from 0 to below `limit`, which depend only on the arguments."""
    stream = hashlib.shake_128(name.encode()).digest(2 * math.prod(shape))
    return torch.from_numpy(np.frombuffer(stream, "<u2").astype(np.int64) % limit).view(shape)


def reals(name, *shape):
    """Returns numbers from -1 to below 1, which fp32 holds exactly."""
    return integers(name, 2**16, *shape) / 2**15 - 1


def tokens(folder):
    np.save(folder / "ids.npy", integers("tokens", 101, 300).numpy())
    return {"tokens": "ids.npy", "sequence_length": 12}


def tensors(folder, rows):
    save_file(rows, folder / "rows.safetensors")
    return {"tensors": "rows.safetensors"}


def masked_rows():
    """Returns rows of tokens with different numbers of targets."""
    ids = integers("ids", 101, 10, 12)
    return {"input_ids": ids, "labels": ids.masked_fill(integers("hidden", 3, 10, 12) == 0, -100)}


def exported(folder, model, rows, loss=None):
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_gain = parameter.dim() == 1 and name.endswith("weight")
            parameter.copy_(reals(name, *parameter.shape) / 4 + is_gain)
    batch = {name: column[:4] for name, column in rows.items()}
    lockstep.export(model, batch, folder / "model.pt2", loss=loss)
    return {"exported": "model.pt2"}


def convolution(dims, inner, outer, **more):
    sizes = {"in_channels": inner, "out_channels": outer, "kernel_size": 3, "padding": 1}
    return {f"conv{dims}d": sizes | more}


@pinned
def llama_with_frozen_and_tied_tensors(folder):
    groups = [
        {"match": ["model.layers.0.mlp.up_proj.weight"], "frozen_steps": 2},
        {"match": ["model.layers.1.self_attn.q_proj.weight"], "frozen": True},
        {"match": ["*norm*"], "weight_decay": 0, "lr_scale": 0.5},
    ]
    schedule = {"warmup_steps": 2, "decay": "cosine", "min_lr_ratio": 0.1}
    return job(
        model={"llama": LLAMA | {"attention_dropout": 0.1, "tie_word_embeddings": True}},
        data=tokens(folder),
        validation={"data": tokens(folder), "every": 3},
        optimizer=ADAMW | {"groups": groups, "schedule": schedule},
        steps=6,
        mesh={"shard": 2},
    )


@pinned
def llama_on_masked_documents_in_bf16(folder):
    places = torch.arange(12)
    mask = (places < 6 + integers("lengths", 7, 10, 1)).long()
    starts = (places * (integers("starts", 4, 10, 12) == 0) * mask).cummax(1).values
    rows = masked_rows() | {"attention_mask": mask, "position_ids": places - starts}
    rows["labels"][mask == 0] = -100
    return job(
        model={"llama": LLAMA},
        data=tensors(folder, rows),
        optimizer={"adamw": {"lr": 0.01, "amsgrad": True}},
        precision="bf16",
        recompute=True,
    )


@pinned
def llama_in_tensor_slices(folder):
    return job(
        model={"llama": LLAMA | {"attention_dropout": 0.1, "attention_bias": True}},
        data=tensors(folder, masked_rows()),
        optimizer=ADAMW,
        cut={"data": 2, "tensor": 2},
        mesh={"tensor": 2},
    )


@pinned
def llama_in_fp64(folder):
    optimizer = {"sgd": {"lr": 0.1, "momentum": 0.9, "nesterov": True}, "clip_norm": 0.5}
    return job(
        model={"llama": LLAMA},
        data=tokens(folder),
        optimizer=optimizer | {"schedule": {"decay": "linear"}},
        precision="fp64",
    )


def answers(folder, kind):
    write_answers(folder / kind, kind=kind)
    np.save(folder / kind / "tokens.npy", integers("tokens", 101, sum(LENGTHS)).int().numpy())
    np.save(
        folder / kind / "targets.npy", (integers("targets", 3, sum(LENGTHS)) > 0).byte().numpy()
    )
    return {"prepared": kind, "sequence_length": 32}


@pinned
def lora_on_packed_answers(folder):
    return job(
        model={"llama": LLAMA, "lora": {"rank": 3, "dropout": 0.1}},
        data=answers(folder, "answers") | {"packing": True},
        optimizer=ADAMW | {"schedule": {"decay": "linear", "decay_steps": 2}},
    )


@pinned
def dpo_in_tensor_slices(folder):
    return job(
        model={"llama": LLAMA},
        data=answers(folder, "pairs"),
        loss={"dpo": {}},
        optimizer=ADAMW,
        cut={"data": 2, "tensor": 2},
    )


@pinned
def gpt2_on_text_in_a_pipeline(folder):
    words = ["the", "same", "bits", "on", "every", "mesh", "café", "同じ", "\n"]
    text = " ".join(words[index] for index in integers("words", len(words), 200))
    (folder / "words.txt").write_bytes(text.encode())
    return job(
        model={"gpt2": GPT2 | {"vocab_size": 256}},
        data={"text": "words.txt", "tokenizer": "bytes", "sequence_length": 16},
        optimizer=ADAMW,
        cut={"data": 5},
        mesh={"pipeline": 2},
    )


@pinned_by_processor
def gpt2_in_fp16(folder):
    return job(
        model={"gpt2": GPT2},
        data=tokens(folder),
        optimizer=SGD | {"clip_norm": 0.5},
        precision="fp16",
        steps=8,
        recompute=True,
    )


class Block(nn.Module):
    """Has dropout in three places, and the patterns for which the engine has fused kernels."""

    def __init__(self):
        super().__init__()
        self.first_norm, self.second_norm = nn.RMSNorm(16, eps=1e-5), nn.RMSNorm(16, eps=1e-5)
        self.query, self.key, self.value, self.mix = (nn.Linear(16, 16) for _ in range(4))
        self.gate, self.up, self.down = nn.Linear(16, 24), nn.Linear(16, 24), nn.Linear(24, 16)

    def forward(self, x):
        normed = self.first_norm(x)
        heads = (
            layer(normed).unflatten(2, (2, 8)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        attended = functional.scaled_dot_product_attention(*heads, dropout_p=0.1, is_causal=True)
        x = x + functional.dropout(self.mix(attended.transpose(1, 2).flatten(2)), 0.2)
        normed = self.second_norm(x)
        hidden = functional.silu(self.gate(normed)) * self.up(normed)
        return x + functional.dropout(self.down(hidden), 0.2)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(101, 16)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(16, 101, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, input_ids, labels):
        x = self.embed(input_ids)
        logits = self.head(self.blocks(x + 0.125 * torch.randn_like(x)))
        return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


@pinned
def archive_with_dropout_and_a_mean_loss(folder):
    return job(
        model=exported(folder, Decoder(), masked_rows()),
        data=tensors(folder, masked_rows()),
        optimizer=ADAMW,
        recompute=True,
    )


@pinned
def archive_in_tensor_slices_and_bf16(folder):
    plan = {
        "column": ["*.query", "*.key", "*.value", "*.gate", "*.up"],
        "row": ["*.mix", "*.down"],
    }
    return job(
        model=exported(folder, Decoder(), masked_rows()) | {"tensor_plan": plan},
        data=tensors(folder, masked_rows()),
        optimizer=SGD,
        precision="bf16",
        cut={"data": 2, "tensor": 2},
    )


@pinned
def vit_archive(folder):
    def loss(model, x, y):
        return functional.cross_entropy(model(x), y, label_smoothing=0.1)

    model = VisionTransformer(16, 4, 2, 2, 16, 24, dropout=0.1, num_classes=5)
    rows = {"x": reals("images", 10, 3, 16, 16), "y": integers("classes", 5, 10)}
    return job(
        model=exported(folder, model, rows, loss), data=tensors(folder, rows), optimizer=ADAMW
    )


def photos(folder, crops):
    for index in range(8):
        path = folder / f"photos/{index % 2}/{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(integers(path.name, 256, 28, 36, 3).byte().numpy()).save(path)
    jitter = {"brightness": 0.2, "contrast": 0.2, "saturation": 0.2, "hue": 0.05}
    augment = {"flip": 0.5, "color_jitter": jitter, "grayscale": 0.2, "blur": {"p": 0.5}}
    return {"images": "photos", "crops": crops, "augment": augment}


def fresh_class(folder, **config):
    (folder / "model").mkdir()
    (folder / "model/config.json").write_text(json.dumps(config))
    return {"hugging_face": "model", "init": "RANDOM"}


@pinned
def llama_that_is_large_enough_for_threads(folder):
    sizes = {"hidden_size": 128, "intermediate_size": 264, "num_hidden_layers": 1}
    rope = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 64}
    return job(
        model={"llama": LLAMA | sizes | {"attention_dropout": 0.1, "rope_scaling": rope}},
        data=tokens(folder) | {"sequence_length": 150},
        optimizer=ADAMW,
        steps=2,
        batch_size=2,
        cut={"data": 1},
    )


@pinned
def class_of_gemma2_with_windows_and_soft_caps(folder):
    config = LLAMA | {"model_type": "gemma2", "head_dim": 64, "sliding_window": 5}
    return job(model=fresh_class(folder, **config), data=tokens(folder), optimizer=ADAMW)


@pinned
def class_of_qwen3_moe_with_muon_and_the_balancing_loss(folder):
    experts = {"num_local_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 21}
    config = LLAMA | experts | {"model_type": "qwen3_moe", "output_router_logits": True}
    return job(
        model=fresh_class(folder, **config),
        data=tokens(folder),
        optimizer=ADAMW | {"muon": {"lr": 0.02}},
        mesh={"expert": 2},
    )


@pinned
def llama_in_slices_of_its_context(folder):
    return job(
        model={"llama": LLAMA | {"attention_dropout": 0.1}},
        data=tensors(folder, masked_rows()),
        optimizer=ADAMW,
        cut={"data": 2, "context": 3},
        mesh={"context": 2},
    )


@pinned
def class_of_vit_on_resized_and_augmented_images(folder):
    config = {
        name: LLAMA[name] for name in LLAMA if name not in ("vocab_size", "num_key_value_heads")
    }
    model = fresh_class(folder, model_type="vit", image_size=24, patch_size=8, **config)
    data = photos(folder, [{"size": 24, "scale": [0.4, 1]}]) | {"mean": [0.5] * 3, "std": [0.3] * 3}
    resized = {"size": 24, "resize": {"size": 26, "filter": "BICUBIC"}}
    return job(
        model=model,
        data=data,
        validation={"data": {"images": "photos", "crops": [resized]}, "every": 2},
        optimizer=ADAMW,
    )


@pinned_by_processor
def llama_with_vendor_arithmetic(folder):
    return llama_in_tensor_slices(folder) | {"arithmetic": "vendor", "threads": 2}


@pinned_by_processor
def regnet_with_batch_norm_for_each_micro_batch_in_bf16(folder):
    return job(
        model={"regnet": REGNET, "head": {"classifier": {"classes": 5}}},
        data={"synthetic": {"samples": 20, "shape": [3, 24, 24]}},
        loss="cross_entropy",
        optimizer=SGD,
        precision="bf16",
        broadcast_buffers=True,
    )


@pinned_by_processor
def swav_on_images_with_synchronised_batch_norm_and_larc(folder):
    head = {"widths": [16, 8], "batch_norm": True, "dropout": 0.1, "prototypes": [10]}
    crops = [{"size": 24, "count": 2, "scale": [0.4, 1]}, {"size": 16, "scale": [0.1, 0.4]}]
    groups = [{"match": ["head.prototypes.*"], "frozen_steps": 1}]
    return job(
        model={"regnet": REGNET, "head": {"swav": head}},
        data=photos(folder, crops),
        loss={"swav": {"queue_length": 12, "queue_start": 1}},
        optimizer=SGD | {"larc": {"trust_coefficient": 0.01}, "groups": groups},
        batch_norm={"sync": True},
        batch_size=6,
        recompute=True,
    )


def contrastive(loss, **fields):
    return job(
        model={"regnet": REGNET, "head": {"mlp": {"widths": [16, 8], "batch_norm": True}}},
        data={"synthetic": {"samples": 20}, "crops": [{"size": 16, "count": 2}]},
        loss=loss,
        **fields,
    )


@pinned_by_processor
def simclr_with_batch_norm_in_groups_and_clipped_larc(folder):
    optimizer = SGD | {"larc": {"clip": True}, "clip_norm": 1}
    return contrastive("simclr", optimizer=optimizer, batch_norm={"sync": True, "group_size": 2})


@pinned_by_processor
def barlow_twins(folder):
    return contrastive("barlow_twins", optimizer=ADAMW)


@pinned_by_processor
def layers_in_slabs_and_slices(folder):
    layers = [
        convolution(2, 2, 6, padding_mode="circular"),
        "relu",
        {"dropout": {"p": 0.2}},
        convolution(2, 6, 4, stride=2),
        {"batch_norm": {"num_features": 4}},
        "silu",
        {"max_pool": {"kernel_size": 2}},
        "global_avg_pool",
        {"linear": {"in_features": 4, "out_features": 3}},
    ]
    return job(
        model={"layers": layers, "tensor_plan": {"column": ["0"], "row": ["3"]}},
        data={"synthetic": {"samples": 20, "shape": [2, 12, 8]}},
        loss="cross_entropy",
        optimizer={"sgd": {"lr": 0.1, "momentum": 0.9, "dampening": 0.1}},
        batch_norm={"sync": True},
        cut={"data": 2, "tensor": 2, "spatial": 3},
        mesh={"spatial": 2},
    )


@pinned_by_processor
def layers_with_a_gradient_penalty(folder):
    layers = [
        convolution(3, 1, 4),
        {"group_norm": {"num_groups": 2, "num_channels": 4}},
        "tanh",
        {"avg_pool": {"kernel_size": 2}},
        "gelu",
        convolution(3, 4, 1),
    ]
    return job(
        model={"layers": layers},
        data={"synthetic": {"samples": 9, "shape": [1, 8, 4, 4]}},
        loss={"mse": {}, "gradient_penalty": 0.1},
        optimizer=ADAMW,
        cut={"data": 2, "spatial": 2},
    )
