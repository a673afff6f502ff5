"""Jobs of small mixtures of experts, and their check against Transformers in fp64."""

import oracle
import pytest
import torch
from class_jobs import MODEL, class_job, write_rows
from harness import read_metrics
from safetensors.torch import load_file, save_file
from small_models import save_small

# Five experts divide unevenly, and a matrix of 21 × 32 elements does not fill whole blocks.
QWEN = {
    "num_local_experts": 5,
    "moe_intermediate_size": 21,
    "output_router_logits": True,
    "router_aux_loss_coef": 0.3,
    "norm_topk_prob": True,
}


def write_packed_rows(folder, rows=14, length=11):
    """Writes padded rows of two documents each."""
    data = write_rows(folder, rows, length)
    starts = 2 + torch.arange(rows)[:, None] % 5
    places = torch.arange(length).expand(rows, length)
    data["position_ids"] = torch.where(places < starts, places, places - starts)
    data["labels"][data["position_ids"] == 0] = -100
    save_file(data, folder / "rows.safetensors")
    return data


def qwen_job(folder, config=None, **changes):
    """Saves a Qwen3-MoE and packed rows, and returns a job with the balancing loss and clipping."""
    save_small("qwen3_moe", folder / "model", **QWEN | (config or {}))
    write_packed_rows(folder)
    usual = {"model": MODEL, "optimizer": {"adamw": {"lr": 1e-2}, "clip_norm": 0.1}}
    return class_job(**usual | changes)


class Widened(torch.overrides.TorchFunctionMode):
    """Keeps Transformers in fp64 where its code asks for fp32."""

    def __torch_function__(self, func, _, args=(), kwargs=None):
        def widen(value):
            return torch.float64 if value is torch.float32 else value

        func = torch.Tensor.double if func is torch.Tensor.float else func
        return func(*map(widen, args), **{key: widen(one) for key, one in (kwargs or {}).items()})


def own_loss(model, attention_mask=None, position_ids=None, **batch):
    """The class's whole loss. With `position_ids`, a mask keeps the documents apart."""
    if position_ids is None:
        with Widened():
            return model(**batch, attention_mask=attention_mask, use_cache=False).loss
    documents = (position_ids == 0).cumsum(1)
    distances = position_ids[:, :, None] - position_ids[:, None]
    sees = (documents[:, :, None] == documents[:, None]) & (distances >= 0)
    mask = torch.where(sees, 0, -1e30)[:, None].double()
    for layer in model.model.layers:
        layer.self_attn.register_forward_pre_hook(
            lambda _, args, named: (args, named | {"attention_mask": mask}), with_kwargs=True
        )
    with Widened():
        named = {"attention_mask": attention_mask, "position_ids": position_ids}
        loss = model(**batch, **named, use_cache=False).loss
    for layer in model.model.layers:
        layer.self_attn._forward_pre_hooks.clear()
    return loss


def assert_matches_in_fp64(out, model, data, job, loss=own_loss):
    """Trains `model` in fp64, and compares the metrics and the weights with those in `out`."""
    model.double()
    curves = oracle.train(model, data, job, oracle.optimizer_of(job, model.parameters()), loss)
    metrics = read_metrics(out)
    for name in ("loss", "grad_norm"):
        assert metrics[name] == pytest.approx(curves[name], rel=1e-9), name
    model.save_pretrained(out / "wanted")
    wanted = load_file(out / "wanted/model.safetensors")
    torch.testing.assert_close(load_file(out / "model.safetensors"), wanted, rtol=1e-9, atol=1e-11)
