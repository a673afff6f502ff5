"""Prepared folders of answers, jobs that tune on them, and the same training in stock PyTorch."""

import json

import numpy as np
import pytest
import torch
from harness import read_metrics, tiny_job
from safetensors.torch import load_file
from torch.nn import functional as F

LENGTHS = [5, 17, 2, 9, 9, 30, 3, 12, 7, 21, 4, 8, 16, 6]
SGD = {"sgd": {"lr": 0.05}}


def write_answers(folder, lengths=LENGTHS, kind="answers", seed=0, vocabulary=100):
    """Writes a prepared folder of version 2, and returns each sample's ids and labels."""
    generator = np.random.default_rng(seed)
    tokens = generator.integers(3, vocabulary, sum(lengths), dtype=np.int32)
    ends = np.cumsum(lengths)
    targets = generator.random(len(tokens)) < 0.5
    targets[ends - 1] = True
    folder.mkdir(exist_ok=True)
    arrays = {"tokens": tokens, "ends": ends, "targets": targets.astype(np.uint8)}
    for name, array in (arrays | {"labels": np.zeros(0, np.int32)}).items():
        np.save(folder / f"{name}.npy", array)
    facts = {"format_version": 2, "kind": kind, "samples": len(lengths), "tokens": len(tokens)}
    facts |= {"targets": int(targets.sum()), "longest": int(max(lengths)), "classes": 0}
    facts |= {"label_names": [], "tokenizer_sha256": "", "pad_token": 0, "truncation_side": "right"}
    facts |= {
        "special_before": 0,
        "special_after": 0,
        "example": [["Hi. ", False], ["Hello", True]],
    }
    (folder / "prepared.json").write_text(json.dumps(facts))
    ids = torch.from_numpy(tokens).long()
    labels = ids.masked_fill(~torch.from_numpy(targets), -100)
    return list(zip(ids.split(list(lengths)), labels.split(list(lengths)), strict=True))


def answers_job(data=None, **changes):
    """Its batch has all of LENGTHS, so the order and the packing do not change a step's result."""
    usual = {
        "model": {"hugging_face": "model"},
        "data": {"prepared": "answers", "sequence_length": 32} | (data or {}),
        "batch_size": len(LENGTHS),
        "optimizer": SGD,
    }
    return tiny_job(**usual | changes)


def packed_job(**changes):
    """LENGTHS fill five rows."""
    return answers_job({"packing": True}, **{"batch_size": 5} | changes)


def pairs_job(**changes):
    usual = {"loss": {"dpo": {"beta": 0.3}}, "batch_size": len(LENGTHS) // 2}
    return answers_job({"prepared": "pairs"}, **usual | changes)


def logits_of(model, ids):
    return model(input_ids=ids[None], use_cache=False).logits[0, :-1]


def log_probabilities(model, samples):
    """Runs each sample on its own, and returns the sum over its targets."""
    sums = [
        F.cross_entropy(logits_of(model, ids), labels[1:], reduction="sum")
        for ids, labels in samples
    ]
    return -torch.stack(sums)


def mean_loss(model, samples):
    targets = sum((labels[1:] != -100).sum() for _, labels in samples)
    return -log_probabilities(model, samples).sum() / targets


def margins(model, reference, samples):
    """`reference` holds the initial model's log-probabilities."""
    chosen, rejected = (log_probabilities(model, samples) - reference).view(-1, 2).T
    return chosen - rejected


def train(model, job, loss):
    """Takes the job's steps with SGD on `loss()`, and returns the metrics."""
    trained = [one for one in model.parameters() if one.requires_grad]
    optimizer = torch.optim.SGD(trained, **job["optimizer"]["sgd"])
    curves = {"loss": [], "grad_norm": []}
    for _ in range(job["steps"]):
        optimizer.zero_grad()
        (value := loss()).backward()
        curves["loss"].append(value.item())
        curves["grad_norm"].append(torch.nn.utils.clip_grad_norm_(trained, float("inf")).item())
        optimizer.step()
    return curves


def assert_curves(out, curves, tolerance=1e-4):
    metrics = read_metrics(out)
    for name, wanted in curves.items():
        assert metrics[name] == pytest.approx(wanted, rel=tolerance), name


def assert_same_adapter(out, model, tolerance=1e-5):
    import peft

    wanted = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    found = load_file(out / "adapter_model.safetensors")
    torch.testing.assert_close(found, wanted, rtol=tolerance, atol=tolerance, check_dtype=False)


def save_adapter(base, folder, **settings):
    """Saves an adapter of PEFT that changes the model from the start, and returns it to train."""
    import peft

    torch.manual_seed(1)
    usual = {"r": 3, "lora_alpha": 5, "target_modules": "all-linear", "init_lora_weights": False}
    model = peft.get_peft_model(base, peft.LoraConfig(**usual | settings))
    model.save_pretrained(folder, save_embedding_layers=False)
    return model
