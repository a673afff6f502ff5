"""One rank of a benchmark's job in stock PyTorch, under torchrun: peer.py JOB.json eager|compiled.

Rank 0 prints JSON: its step times, the losses, the largest rank's peak memory, and the system's
monotonic clock at the end of the last step.
"""

import itertools
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from peer_meshes import WAYS
from peer_models import batches, load_network
from torch.distributed.device_mesh import init_device_mesh


class StepClock:
    """Times from one step's end to the next. On a GPU it uses events, so the host never waits."""

    def __init__(self, device: torch.device) -> None:
        self.on_gpu = device.type == "cuda"
        self.marks: list[Any] = []
        self.mark()

    def mark(self) -> None:
        if self.on_gpu:
            self.marks.append(torch.cuda.Event(enable_timing=True))
            self.marks[-1].record()
        else:
            self.marks.append(time.monotonic())

    def seconds(self) -> list[float]:
        steps = itertools.pairwise(self.marks)
        if self.on_gpu:
            torch.cuda.synchronize()
            return [start.elapsed_time(end) / 1000 for start, end in steps]
        return [end - start for start, end in steps]


def peak_bytes(device: torch.device) -> int:
    """The same measure as Lockstep's."""
    if device.type == "cuda":
        return int(torch.cuda.max_memory_reserved())
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def join(kind: str) -> torch.device:
    if kind == "cpu":
        dist.init_process_group("gloo")
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    return device


def fused_adamw(model: torch.nn.Module, settings: dict[str, Any]) -> torch.optim.Optimizer:
    # One call of the fused kernel cannot take both DTensors and plain tensors.
    kinds: dict[type, list[torch.Tensor]] = {}
    for parameter in model.parameters():
        kinds.setdefault(type(parameter), []).append(parameter)
    return torch.optim.AdamW([{"params": kind} for kind in kinds.values()], fused=True, **settings)


def main(job_file: Path, mode: str) -> None:
    job = json.loads(job_file.read_text())
    torch.set_num_threads(job.get("threads", len(os.sched_getaffinity(0))))
    device = join(job["device"])
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(job["seed"] + rank)
    network = load_network(job["model"], job_file.parent)
    network.model.to(device)
    if mode == "compiled":
        network.compile()
    (axis,) = job.get("mesh", {"replicate": 1})
    spread = WAYS[axis](network, init_device_mesh(device.type, (ranks,)), job)
    # This frees the layers of other pipeline stages.
    network.blocks = network.units = []
    optimizer = fused_adamw(network.model, job["optimizer"]["adamw"])
    share = (rank, ranks) if spread.splits_batch else (0, 1)

    clock, losses = StepClock(device), []
    for batch in batches(job, job_file.parent, *share):
        if device.type == "cuda":
            batch = tuple(rows.pin_memory().to(device, non_blocking=True) for rows in batch)
        losses.append(spread.gradients(*batch))
        optimizer.step()
        optimizer.zero_grad()
        clock.mark()
    seconds, end = clock.seconds(), time.monotonic()

    mean_losses = torch.stack(losses) / ranks
    peak = torch.tensor(peak_bytes(device), device=device)
    dist.all_reduce(mean_losses)
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    if rank == 0:
        report = {"seconds": seconds, "losses": mean_losses.tolist(), "peak_bytes": peak.item()}
        print(json.dumps(report | {"end": end}), flush=True)
    dist.barrier()
    # PyTorch 2.10 can deadlock between Gloo's threads and the interpreter's lock as it tears down.
    os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
