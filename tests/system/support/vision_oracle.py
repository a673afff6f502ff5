"""RegNets, their heads, the losses that compare crops, and LARC, in stock PyTorch."""

import itertools
import json

import torch
from harness import SMALL_REGNET
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional
from torchvision.models import regnet


def network(head, widths=SMALL_REGNET):
    """torchvision's RegNet, with `head(width)` in place of its classifier."""
    model = regnet.RegNet(regnet.BlockParams.from_init_params(**widths, se_ratio=0.25))
    model.head = head(model.fc.in_features)
    model.fc = nn.Identity()
    return model


def mlp(width, widths, batch_norm=False, prototypes=()):
    layers = [nn.Linear(width, widths[0])]
    for inner, outer in itertools.pairwise(widths):
        layers += [nn.BatchNorm1d(inner)] * batch_norm + [nn.ReLU(), nn.Linear(inner, outer)]
    scorers = nn.ModuleList(nn.Linear(widths[-1], count, bias=False) for count in prototypes)
    return nn.ModuleDict({"layers": nn.Sequential(*layers), "prototypes": scorers})


def embed(model, **crops):
    """Returns the embeddings, as crops × samples × width."""
    features = torch.cat([model(group.transpose(0, 1).flatten(0, 1)) for group in crops.values()])
    return model.head.layers(features).unflatten(0, (-1, len(crops["crops0"])))


def simclr(model, **crops):
    z = functional.normalize(embed(model, **crops).flatten(0, 1))
    logits = (z @ z.T / 0.1).masked_fill(torch.eye(len(z), dtype=torch.bool), -torch.inf)
    return functional.cross_entropy(logits, torch.arange(len(z)).roll(len(z) // 2))


def barlow_twins(model, **crops):
    first, second = functional.batch_norm(
        embed(model, **crops).flatten(0, 1), None, None, training=True
    ).chunk(2)
    eye = torch.eye(first.shape[1], dtype=first.dtype)
    errors = (first.T @ second / len(first) - eye).square()
    return 0.024 * (errors * (eye + 0.0051 * (1 - eye))).sum()


def sinkhorn(scores, epsilon):
    q = (scores / epsilon - (scores / epsilon).max()).exp().T
    q /= q.sum()
    for _ in range(3):
        q /= q.sum(1, keepdim=True) * q.shape[0]
        q /= q.sum(0) * q.shape[1]
    return (q / q.sum(0)).T


class Swav:
    """SwAV's loss, with codes from crops 0 and 1. Each micro-batch has a queue of the shape
    length × 2 × width."""

    def __init__(self, settings, queues):
        self.settings, self.queues, self.step = settings, queues, 0

    def __call__(self, model, **crops):
        self.step += 1
        z = functional.normalize(embed(model, **crops), dim=2)
        fresh = z[:2].detach().transpose(0, 1)
        uses_queue = self.step > self.settings["queue_start"]
        rows = torch.cat([fresh, *self.queues]) if uses_queue else fresh
        terms = []
        for prototypes in model.head.prototypes:
            for crop in (0, 1):
                codes = sinkhorn(prototypes(rows[:, crop]).detach(), 0.05)[: len(fresh)]
                if self.step <= self.settings["hard_steps"]:
                    codes = codes.argmax(1)
                others = [other for other in range(len(z)) if other != crop]
                terms += [
                    functional.cross_entropy(prototypes(z[other]) / 0.1, codes) for other in others
                ]
        if uses_queue:
            pairs = zip(fresh.tensor_split(len(self.queues)), self.queues, strict=True)
            self.queues = [torch.cat([new, old])[: len(old)] for new, old in pairs]
        return torch.stack(terms).mean()


class Larc(torch.optim.SGD):
    def __init__(self, parameters, job):
        settings = dict(job["optimizer"]["sgd"])
        self.decay = settings.pop("weight_decay")
        self.larc = job["optimizer"]["larc"]
        super().__init__(parameters, **settings)

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            if p.grad is None or p.norm() == 0 or p.grad.norm() == 0:
                continue
            rate = (
                self.larc["trust_coefficient"]
                * p.norm()
                / (p.grad.norm() + self.decay * p.norm() + 1e-8)
            )
            if self.larc.get("clip"):
                rate = min(rate / self.param_groups[0]["lr"], 1)
            p.grad = rate * (p.grad + self.decay * p)
        super().step()


def save_start(cli, model, data):
    """Writes the files for `weights: {from: start.safetensors}` and ROWS."""
    save_file(model.state_dict(), cli.folder / "start.safetensors")
    save_file(data, cli.folder / "rows.safetensors")


ROWS = {"tensors": "rows.safetensors", "shuffle": False}
START = {"weights": {"from": "start.safetensors"}}


def whole_state(cli, job, run=0):
    """Returns every tensor of a run's checkpoint, with the buffers of every micro-batch."""
    name = job["runs"][run]["name"]
    folder = cli.folder / "sharded" / job["id"] / name
    cli("export", job["id"], folder, "--format", "sharded", "--run", name)
    manifest = json.loads((folder / "checkpoint.json").read_text())
    pieces = {}
    for index, shard in enumerate(manifest["shards"]):
        stored = load_file(folder / f"shard-{index:05}.safetensors")
        for piece in shard.get("pieces", []):
            pieces.setdefault(piece["tensor"], {})[int(piece.get("offset", 0))] = stored[
                piece["tensor"]
            ]
    return {
        tensor["name"]: torch.cat(
            [part for _, part in sorted(pieces[tensor["name"]].items())]
        ).view([int(size) for size in tensor.get("shape", [])])
        for tensor in manifest["tensors"]
    }
