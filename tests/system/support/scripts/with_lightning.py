"""Trains with Lightning: with_lightning.py NETWORK WORD..."""

import sys

import lightning
import networks
import torch

name, *words = sys.argv[1:]
has = words.__contains__
is_manual = has("manual") or has("never_clears")


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = networks.make_model(name, 0.1 * has("dropout"))
        self.automatic_optimization = not is_manual

    def training_step(self, batch, index):
        loss = networks.mean_loss(name, self.network, batch)
        self.log("loss", loss)
        if is_manual:
            self.manual_backward(loss)
            self.optimizers().step()
            if not has("never_clears"):
                self.optimizers().zero_grad()
        return loss / 2 if has("divides_again") else loss

    def validation_step(self, batch, index):
        self.log("held_out", networks.mean_loss(name, self.network, batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-2, weight_decay=1e-3)


lightning.seed_everything(0)
automatic = {"gradient_clip_val": 0.05, "accumulate_grad_batches": 1 if has("once") else 2}
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=2 if has("ddp") else 1,
    strategy="ddp_spawn" if has("spawn") else "ddp" if has("ddp") else "auto",
    precision="bf16-mixed" if has("bf16") else "32-true",
    max_epochs=3,
    enable_progress_bar=False,
    **({} if is_manual else automatic),
)
training, held_out = (
    torch.utils.data.DataLoader(networks.make_dataset(name, samples), 3) for samples in (60, 6)
)
if __name__ == "__main__":
    trainer.fit(Task(), training, held_out)
