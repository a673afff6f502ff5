"""Small Hugging Face folders, and jobs that train them."""

import json

import numpy as np
import oracle
import torch
import transformers
from harness import TINY_LLAMA, tiny_job

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 50.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
GPT2 = {"vocab_size": 101, "n_positions": 16, "n_embd": 24, "n_layer": 2, "n_head": 3}
GPT2 |= {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
SLIDING = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}
# A large eps keeps AdamW from blowing up the rounding of gradients that are truly zero.
ADAMW = {"adamw": {"lr": 1e-2, "eps": 1e-3, "weight_decay": 0.1}, "clip_norm": 0.5}
DATA = {"tokens": "tokens.npy", "sequence_length": 9, "shuffle": False}


def save_model(cli, family="llama", settings=TINY_LLAMA, dtype=torch.float32, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(cli.folder / "model", **options)
    return load(cli.folder / "model")


def load(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    return model


def folder_job(**changes):
    usual = {"model": {"hugging_face": "model"}, "data": DATA, "steps": 5, "optimizer": ADAMW}
    return tiny_job(**usual | changes)


def tokens(cli):
    return oracle.samples_of(np.load(cli.folder / "tokens.npy"), 9)


def assert_trains_alike(cli, model, job, data=None):
    cli.run(job)
    curves = oracle.train(
        model, data or tokens(cli), job, oracle.optimizer_of(job, model.parameters())
    )
    oracle.assert_agrees(cli.folder / "out", curves, model)


def edit_config(cli, **changes):
    path = cli.folder / "model/config.json"
    config = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in config.items() if value != "absent"}))
