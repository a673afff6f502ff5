"""A training loop with Accelerate: with_accelerate.py NETWORK WORD..."""

import sys

import accelerate
import networks
import torch

name, *words = sys.argv[1:]
has = words.__contains__
accelerator = accelerate.Accelerator(
    cpu=True, gradient_accumulation_steps=2, mixed_precision="bf16" if has("bf16") else "no"
)
accelerate.utils.set_seed(0)
model = networks.make_model(name, 0.1 * has("dropout"))
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 100)
loader = torch.utils.data.DataLoader(networks.make_dataset(name), 3, shuffle=True)
model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)

batches = iter(loader)
for pair in zip(batches, batches, strict=False):
    targets = accelerator.gather(sum(map(networks.count_targets, pair))).sum()
    for batch in pair:
        with accelerator.accumulate(model):
            loss = networks.mean_loss(name, model, batch)
            if has("divides_again"):
                loss = loss / 2
            elif has("weighs"):
                # Accelerate divides by the accumulation, and DDP by the processes.
                loss = (
                    loss * networks.count_targets(batch) / targets * 2 * accelerator.num_processes
                )
            accelerator.backward(loss)
            if accelerator.sync_gradients or has("clips_each"):
                accelerator.clip_grad_norm_(model.parameters(), 0.05)
            optimizer.step()
            schedule.step()
            (model if has("clears_model") else optimizer).zero_grad()
