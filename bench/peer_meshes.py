"""Spreads a network over the ranks in PyTorch's own ways, one for each axis of a job's mesh.

Each way imports what only it needs, since the time to the first step is measured too.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from peer_models import Network, cross_entropy
from torch.distributed.device_mesh import DeviceMesh


@dataclass
class Spread:
    # Forward and backward on inputs and targets. The ranks' results average to the step's loss.
    gradients: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
    splits_batch: bool


def data_parallel(network: Network, model: torch.nn.Module, autocasts: bool) -> Spread:
    def gradients(inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        with torch.autocast(inputs.device.type, torch.bfloat16, enabled=autocasts):
            loss = network.loss(network.logits(model, inputs), targets)
        loss.backward()
        return loss.detach()

    return Spread(gradients, splits_batch=True)


def replicate(network: Network, mesh: DeviceMesh, job: dict[str, Any]) -> Spread:
    model = network.model
    if mesh.size() > 1:
        model = torch.nn.parallel.DistributedDataParallel(
            model, gradient_as_bucket_view=True, broadcast_buffers=False
        )
    return data_parallel(network, model, autocasts=job.get("precision") == "bf16")


def shard(network: Network, mesh: DeviceMesh, job: dict[str, Any]) -> Spread:
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    policy = MixedPrecisionPolicy()
    if job.get("precision") == "bf16":
        policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for module in (*network.units, network.model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    return data_parallel(network, network.model, autocasts=False)


def tensor(network: Network, mesh: DeviceMesh, job: dict[str, Any]) -> Spread:
    """Megatron-LM's cut of a Llama, with the embedding and the loss cut by vocabulary."""
    from torch.distributed.tensor import Replicate, Shard, parallel

    column, row, whole = parallel.ColwiseParallel, parallel.RowwiseParallel, Replicate()
    layer = {
        # Projections that share one DTensor as input share one all-reduce in backward.
        "self_attn": parallel.PrepareModuleInput(
            input_kwarg_layouts={"hidden_states": whole},
            desired_input_kwarg_layouts={"hidden_states": whole},
        ),
        "mlp": parallel.PrepareModuleInput(input_layouts=whole, desired_input_layouts=whole),
        "self_attn.[qkv]_proj": column(),
        "self_attn.o_proj": row(),
        "mlp.gate_proj": column(),
        "mlp.up_proj": column(),
        "mlp.down_proj": row(),
    }
    plan = {f"model.layers.*.{name}": style for name, style in layer.items()} | {
        "model.embed_tokens": row(input_layouts=whole),
        "lm_head": column(output_layouts=Shard(-1), use_local_output=False),
    }
    parallel.parallelize_module(network.model, mesh, plan)

    def gradients(inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        # `loss_parallel` swaps DTensor's operators as they are dispatched, so the loss stays eager.
        with parallel.loss_parallel():
            loss = cross_entropy(network.logits(network.model, inputs), targets)
            loss.backward()
        return loss.detach().to_local()

    return Spread(gradients, splits_batch=False)


class LlamaStage(torch.nn.Module):
    """One of two stages, balanced by their matrix products. It drops the other from the model."""

    def __init__(self, model: torch.nn.Module, is_first: bool) -> None:
        super().__init__()
        self.model, self.is_first = model, is_first
        trunk = model.model
        per_layer = sum(parameter.numel() for parameter in trunk.layers[0].parameters())
        border = round((len(trunk.layers) + model.lm_head.weight.numel() / per_layer) / 2)
        if is_first:
            trunk.layers = trunk.layers[:border]
            trunk.norm, model.lm_head = torch.nn.Identity(), torch.nn.Identity()
        else:
            trunk.layers, trunk.embed_tokens = trunk.layers[border:], None

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        name = "input_ids" if self.is_first else "inputs_embeds"
        states = self.model.model(**{name: inputs}, use_cache=False).last_hidden_state
        return self.model.lm_head(states)


def pipeline(network: Network, mesh: DeviceMesh, job: dict[str, Any]) -> Spread:
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    index, count, config = mesh.get_local_rank(), job["cut"]["data"], network.model.config
    shape = (job["batch_size"] // count, job["data"]["sequence_length"])
    borders = (
        torch.empty(shape, dtype=torch.long, device="meta"),
        torch.empty(*shape, config.hidden_size, device="meta"),
        torch.empty(*shape, config.vocab_size, device="meta"),
    )
    stage = PipelineStage(
        LlamaStage(network.model, is_first=index == 0),
        index,
        mesh.size(),
        network.model.device,
        input_args=borders[index],
        output_args=borders[index + 1],
    )
    schedule = Schedule1F1B(stage, count, loss_fn=network.loss)

    def gradients(inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        if stage.is_first:
            schedule.step(inputs, return_outputs=False)
            return torch.zeros(())
        losses: list[torch.Tensor] = []
        schedule.step(target=targets, losses=losses, return_outputs=False)
        return mesh.size() * torch.stack(losses).detach().mean()

    return Spread(gradients, splits_batch=False)


WAYS = {way.__name__: way for way in (replicate, shard, tensor, pipeline)}
