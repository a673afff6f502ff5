"""One rank of the recovery benchmark in stock PyTorch, under torchrun: recovery_peer.py DIR WIDTH.

Rank 1 prints "saved PID" after the first checkpoint, and "restarted PID" after its first step from
that checkpoint.
"""

import itertools
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist


def main(folder: Path, width: int) -> None:
    # The agent's store outlives a restart, and with it the addresses of the dead ranks.
    store = dist.FileStore(str(folder / os.environ["TORCHELASTIC_RESTART_COUNT"]), 2)
    dist.init_process_group("gloo", store=store, rank=int(os.environ["RANK"]), world_size=2)
    layers = torch.nn.Linear(width, width), torch.nn.ReLU(), torch.nn.Linear(width, width)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    saved = folder / "checkpoint.pt"
    has_restarted = saved.exists()
    if has_restarted:
        weights, moments = torch.load(saved)
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)

    for step in itertools.count(1):
        batch, target = torch.randn(2, 32, width)
        torch.nn.functional.mse_loss(model(batch), target).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == 50 and dist.get_rank() == 0:
            torch.save((model.state_dict(), optimizer.state_dict()), saved)
        if step == (1 if has_restarted else 52) and dist.get_rank() == 1:
            print("restarted" if has_restarted else "saved", os.getpid(), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
