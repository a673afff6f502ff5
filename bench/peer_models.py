"""The model and the batches of a job, from Transformers and torchvision."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.torch import load_file

IGNORED = -100


def cross_entropy(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.cross_entropy(logits.flatten(0, -2).float(), targets.flatten())


@dataclass
class Network:
    model: torch.nn.Module
    # Calls the model, or a wrapper of it, on a batch's inputs.
    logits: Callable[[torch.nn.Module, torch.Tensor], torch.Tensor]
    # What is compiled, each on its own, which leaves communication between them free to overlap.
    blocks: list[torch.nn.Module]
    # What FSDP2 gathers as one.
    units: list[torch.nn.Module]
    loss: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] = cross_entropy

    def compile(self) -> None:
        """A graph break or too many variants is an error, so nothing falls back unseen.

        The shapes within a mixture's experts depend on the routing, so those stay eager.
        """
        torch._dynamo.config.recompile_limit = 2 * len(self.blocks)
        experts = [one for name, one in self.model.named_modules() if name.endswith(".experts")]
        for module in experts:
            module.forward = torch.compiler.disable(module.forward)
        for block in self.blocks:
            block.forward = torch.compile(block.forward, fullgraph=not experts, dynamic=False)
        self.loss = torch.compile(self.loss, fullgraph=True, dynamic=False)


def regnet_of(spec: dict[str, Any]) -> torch.nn.Module:
    """torchvision's RegNetY, whose classifier is `head` and is still to be applied."""
    from torchvision.models import regnet  # type: ignore[import-untyped]

    model = regnet.RegNet(regnet.BlockParams.from_init_params(**spec["regnet"], se_ratio=0.25))
    model.head = torch.nn.Linear(model.fc.in_features, spec["head"]["classifier"]["classes"])
    model.fc = torch.nn.Identity()
    return model


def load_network(spec: dict[str, Any], folder: Path) -> Network:
    if "regnet" in spec:
        model = regnet_of(spec)
        model.load_state_dict(load_file(folder / spec["weights"]["from"]))
        model.fc = model.head
        del model.head
        stages = list(model.trunk_output)
        return Network(
            model,
            # oneDNN's convolutions are faster with the channels last.
            lambda net, images: net(images.contiguous(memory_format=torch.channels_last)),
            [model.stem, *itertools.chain(*stages)],
            stages,
        )
    if "exported" in spec:
        source = (folder / spec["exported"]).with_suffix("")
        model = transformers.ViTForImageClassification.from_pretrained(source).train()
        layers = list(model.vit.layers)
        return Network(model, lambda net, images: net(images).logits, layers, layers)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder / spec["hugging_face"], **spec.get("config", {})
    ).train()
    layers = list(model.transformer.h if model.config.model_type == "gpt2" else model.model.layers)
    return Network(model, lambda net, ids: net(ids, use_cache=False).logits, layers, layers)


def batches(
    job: dict[str, Any], folder: Path, part: int, parts: int
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each step's inputs and targets, in the order of the file: one of `parts` equal shares."""
    data = job["data"]
    if "tokens" in data:
        tokens = torch.from_numpy(np.load(folder / data["tokens"])).long()
        inputs = tokens.view(-1, data["sequence_length"])
        targets = torch.nn.functional.pad(inputs[:, 1:], (0, 1), value=IGNORED)
    else:
        tensors = load_file(folder / data["tensors"]).values()
        targets, inputs = sorted(tensors, key=torch.Tensor.dim)
    for step in range(job["steps"]):
        rows = torch.arange(job["batch_size"]) + step * job["batch_size"]
        own = rows.view(parts, -1)[part] % len(inputs)
        yield inputs[own], targets[own]
