"""One rank of the benchmark's job in stock PyTorch, under torchrun: peer.py ddp|fsdp2 JOB.json.

Rank 0 prints its step times, the losses and the largest rank's peak memory as JSON.
"""

import json
import os
import resource
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def main(kind: str, job_file: Path) -> None:
    job = json.loads(job_file.read_text())
    torch.set_num_threads(job["threads"])
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    model = transformers.AutoModelForCausalLM.from_pretrained(
        job_file.parent / job["model"]["hugging_face"]
    ).train()
    if kind == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(
            model, gradient_as_bucket_view=True, broadcast_buffers=False
        )
    else:
        mesh = init_device_mesh("cpu", (ranks,))
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, **job["optimizer"]["adamw"])
    tokens = torch.from_numpy(np.load(job_file.parent / job["data"]["tokens"]))

    seconds, losses = [], []
    for batch in tokens.view(job["steps"], ranks, -1, job["data"]["sequence_length"])[:, rank]:
        start = time.perf_counter()
        loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
        losses.append(loss.detach() / ranks)

    mean_losses = torch.stack(losses)
    peak = torch.tensor(1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    dist.all_reduce(mean_losses)
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    if rank == 0:
        print(
            json.dumps(
                {"seconds": seconds, "losses": mean_losses.tolist(), "peak_bytes": peak.item()}
            )
        )
    sys.stdout.flush()
    dist.barrier()
    # PyTorch 2.10 can deadlock between Gloo's threads and the interpreter's lock as it tears down.
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
