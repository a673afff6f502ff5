"""The models and data. A workload writes its files and gives the job that reads them."""

import importlib
import json
import sys
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
import transformers
from launch import HERE
from peer_models import regnet_of
from safetensors.torch import save_file

Job = dict[str, Any]
Workload = Callable[[Path], Job]

MODEL = {
    "vocab_size": 4096,
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
}
BATCH, LENGTH, RANKS = 8, 128, 2
# A longer run goes through the data again, on both sides.
BATCHES = 24
CLASSES = 10


def prepare(workload: Workload, root: Path) -> tuple[Path, Job]:
    """The workload's folder under `root` and its job. Files from an earlier call are used again."""
    folder = root / workload.__name__
    base = folder / "base.json"
    if not base.exists():
        folder.mkdir(parents=True, exist_ok=True)
        torch.manual_seed(0)
        transformers.logging.disable_progress_bar()
        usual = {"seed": 0, "optimizer": {"adamw": {"lr": 3e-4}}, "threads": 1, "device": "cpu"}
        base.write_text(json.dumps(usual | workload(folder)))
    return folder, json.loads(base.read_text())


def write_job(workload: Workload, root: Path, name: str, **changes: Any) -> Path:
    """Writes a job file that is complete, so that `lockstep run` repeats what was timed.

    A change to None removes the field.
    """
    folder, job = prepare(workload, root)
    path = folder / f"{name}.json"
    fields = {name: value for name, value in (job | changes).items() if value is not None}
    path.write_text(json.dumps(fields, indent=2))
    return path


def random_tokens(path: Path, count: int) -> None:
    # A small part of the vocabulary, so that the loss falls quickly and a wrong update shows.
    np.save(path, np.random.default_rng(0).integers(512, size=count, dtype=np.int32))


def language_job(batch: int, length: int) -> Job:
    return {
        "model": {"hugging_face": "model"},
        "data": {"tokens": "tokens.npy", "sequence_length": length, "shuffle": False},
        "batch_size": batch,
    }


def random_language_model(folder: Path, config: Any, batch: int, length: int) -> Job:
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / "model")
    random_tokens(folder / "tokens.npy", BATCHES * batch * length)
    return language_job(batch, length)


def llama(folder: Path) -> Job:
    return random_language_model(folder, transformers.LlamaConfig(**MODEL), BATCH, LENGTH)


def qwen3_moe(folder: Path) -> Job:
    """The main model's attention, with 16 experts of which each token takes 4."""
    experts = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 192}
    config = transformers.Qwen3MoeConfig(
        **MODEL, num_key_value_heads=2, norm_topk_prob=True, **experts
    )
    return random_language_model(folder, config, BATCH, LENGTH)


def growing(folder: Path) -> Job:
    """The main model with one sample a rank, and a second data file of ten times the size."""
    random_tokens(folder / "tokens.npy", 5_000_000)
    random_tokens(folder / "more-tokens.npy", 50_000_000)
    return {
        "model": {"llama": MODEL},
        "data": {"tokens": "tokens.npy", "sequence_length": LENGTH},
        "batch_size": RANKS,
    }


def distilgpt2(folder: Path) -> Job:
    name, batch, length = "distilbert/distilgpt2", 4, 64
    transformers.AutoModelForCausalLM.from_pretrained(name).save_pretrained(folder / "model")
    english = "\n".join(topics.values())
    tokens = transformers.AutoTokenizer.from_pretrained(name)(english, verbose=False).input_ids
    np.save(folder / "tokens.npy", np.array(tokens[: BATCHES * batch * length], np.int32))
    return language_job(batch, length) | {"optimizer": {"adamw": {"lr": 5e-5}}}


def image_job(folder: Path, names: tuple[str, str], batch: int, size: int) -> Job:
    """Noise over a colour for each class."""
    labels = torch.randint(CLASSES, (BATCHES // 3 * batch,))
    images = torch.randn(len(labels), 3, size, size) + torch.randn(CLASSES, 3, 1, 1)[labels]
    save_file(dict(zip(names, (images, labels), strict=True)), folder / "rows.safetensors")
    return {"data": {"tensors": "rows.safetensors", "shuffle": False}, "batch_size": batch}


def regnet(folder: Path) -> Job:
    """RegNetY-400MF."""
    model = {
        "regnet": {"depth": 16, "w_0": 48, "w_a": 27.89, "w_m": 2.09, "group_width": 8},
        "head": {"classifier": {"classes": CLASSES}},
        "weights": {"from": "start.safetensors"},
    }
    save_file(regnet_of(model).state_dict(), folder / "start.safetensors")
    return image_job(folder, ("input", "target"), 16, 128) | {
        "model": model,
        "loss": "cross_entropy",
        "optimizer": {"adamw": {"lr": 1e-5}},
    }


def vit(folder: Path) -> Job:
    """ViT-Ti/16. PyTorch's side loads the model from the folder beside the archive."""
    config = transformers.ViTConfig(
        hidden_size=192, intermediate_size=768, num_attention_heads=3, num_labels=CLASSES
    )
    model = transformers.ViTForImageClassification(config)
    model.save_pretrained(folder / "model")
    size = config.image_size
    example = {"pixel_values": torch.randn(2, 3, size, size), "labels": torch.arange(2)}
    sys.path.append(str(HERE.parent / "python"))
    importlib.import_module("lockstep").export(model, example, folder / "model.pt2")
    return image_job(folder, ("pixel_values", "labels"), 8, size) | {
        "model": {"exported": "model.pt2"}
    }


def gpt2_124m(folder: Path) -> Job:
    """The batch is that of one GPU."""
    config = transformers.GPT2Config(attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)
    return random_language_model(folder, config, 8, 1024)


def llama_1b(folder: Path) -> Job:
    """The shape of Llama 3.2 1B. The batch is that of one GPU."""
    config = transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    )
    return random_language_model(folder, config, 2, 2048) | {"optimizer": {"adamw": {"lr": 2e-5}}}
