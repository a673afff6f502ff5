"""A user's training script for torchrun, in many variants: script.py FOLDER VARIANT...

A variant is WRAPPER-DTYPE-FAULT, and its trace goes to the folder of that name.
"""

import contextlib
import os
import sys
from pathlib import Path

import lockstep
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

STEPS, ROWS, MICRO_BATCHES = 4, 2, 2


def micro_batches(step):
    """Every rank's, with different lengths and numbers of targets."""
    generator = torch.Generator().manual_seed(step)
    for index in range(MICRO_BATCHES * dist.get_world_size()):
        ids = torch.randint(101, (ROWS, 6 + index), generator=generator)
        yield {"input_ids": ids, "labels": ids.where(torch.arange(6 + index) > index % 2, -100)}


def train(folder, variant):
    wrapper, dtype, fault = variant.split("-")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(rank if fault == "own_seeds" else 0)
    config = transformers.AutoConfig.from_pretrained(
        folder / "model", attention_dropout=0.1 * (fault == "dropout")
    )
    model = transformers.AutoModelForCausalLM.from_config(config).to(
        torch.float64 if dtype == "fp64" else torch.float32
    )
    if fault == "recompute":
        model.gradient_checkpointing_enable()
    if fault == "compiled":
        model = torch.compile(model, backend="eager", fullgraph=True)
    if wrapper == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model, init_sync=fault != "own_seeds")
    else:
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=init_device_mesh("cpu", (ranks,)))
    trained = [
        p for name, p in model.named_parameters() if fault != "left_out" or "down_proj" not in name
    ]
    optimizer = torch.optim.AdamW(trained, lr=1e-3 * (ranks if fault == "scaled_rate" else 1))
    if fault == "evaluates":
        with torch.no_grad():
            model(**next(micro_batches(0)))
    recorder = lockstep.Recorder(folder / variant, model, optimizer, steps=STEPS)

    for step in range(STEPS + 1):
        batches = list(micro_batches(step))
        targets = sum((batch["labels"][:, 1:] != -100).sum() for batch in batches)
        for batch in batches[rank * MICRO_BATCHES : (rank + 1) * MICRO_BATCHES]:
            recorder.batch(**batch)
            if fault == "last_micro_batch_only":
                optimizer.zero_grad()
            with (
                model.no_sync() if fault == "never_syncs" else contextlib.nullcontext(),
                torch.autocast("cpu", enabled=dtype == "bf16"),
            ):
                if fault == "mean_of_means":
                    loss = model(**batch, use_cache=False).loss / MICRO_BATCHES
                elif fault == "evaluates":
                    own = (batch["labels"][:, 1:] != -100).sum()
                    loss = model(**batch, use_cache=False).loss * (own * ranks / targets)
                else:
                    # DDP and FSDP2 divide the gradients by the number of ranks.
                    loss = model(**batch, use_cache=False, num_items_in_batch=targets).loss
                    loss = loss * (1 if fault == "divided_twice" else ranks)
                loss.backward()
        if fault == "sum_in_bf16":
            for parameter in model.parameters():
                parameter.grad.copy_(parameter.grad.bfloat16())
        if fault == "local_norm":
            shards = [parameter.grad.to_local() for parameter in model.parameters()]
            factor = min(1, 0.5 / (torch.nn.utils.get_total_norm(shards).item() + 1e-6))
            torch._foreach_mul_(shards, factor)
        else:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5 if fault == "clipped" else 1e3)
        optimizer.step()
        if fault != "never_clears":
            model.zero_grad()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for name in sys.argv[2:]:
        train(Path(sys.argv[1]), name)
    dist.barrier()
    # PyTorch 2.10 can deadlock between Gloo's threads and the interpreter's lock as it tears down.
    os._exit(0)
