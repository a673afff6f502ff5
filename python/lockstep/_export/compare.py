"""Runs a model or its traced program for a step, and compares the outcomes."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind

Batch = Mapping[str, torch.Tensor]
Forward = Callable[[Batch], torch.Tensor]

# Any number serves, except one with which a model seeds its own draws.
_SEED = 0x10C857E9
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4}
_TOLERANCE_OF_16_BITS = 3e-2
_MODE_FLAGS = ("train", "training", "use_input_stats")


def are_close(found: torch.Tensor, wanted: torch.Tensor, floor: float = 0) -> bool:
    """Compares two tensors by their norms. Elements of `wanted` count as at least `floor`."""
    if found.shape != wanted.shape:
        return False
    if not wanted.is_floating_point() or not wanted.isfinite().all():
        return bool(torch.isclose(found.to(wanted.dtype), wanted, equal_nan=True).all())
    scale = wanted.double().norm() + floor * wanted.numel() ** 0.5
    tolerance = _TOLERANCES.get(wanted.dtype, _TOLERANCE_OF_16_BITS)
    return bool((found.double() - wanted.double()).norm() <= tolerance * scale)


@dataclass
class Outcome:
    """What one forward and backward leave behind. A parameter with no gradient is left out."""

    loss: torch.Tensor
    gradients: dict[str, torch.Tensor]
    buffers: dict[str, torch.Tensor]


def call(forward: Forward, example: Batch) -> torch.Tensor:
    """Calls `forward` on a copy of the example, and always with the same random numbers."""
    torch.default_generator.manual_seed(_SEED)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(_SEED)
    with torch.enable_grad():
        return forward({name: tensor.detach().clone() for name, tensor in example.items()})


def run_step(model: torch.nn.Module, forward: Forward, example: Batch) -> Outcome:
    for parameter in model.parameters():
        parameter.grad = None
    loss = call(forward, example)
    if loss.requires_grad:
        loss.backward()
    return Outcome(
        loss.detach(),
        {name: p.grad.to_dense() for name, p in model.named_parameters() if p.grad is not None},
        {name: buffer.detach().clone() for name, buffer in model.named_buffers()},
    )


def disturb_parameters(model: torch.nn.Module) -> None:
    """Moves the trained parameters as some updates might, and always alike. Signs stay."""
    generator = torch.Generator().manual_seed(_SEED)
    for parameter in model.parameters():
        if parameter.requires_grad:
            noise = torch.rand(parameter.shape, generator=generator).to(parameter)
            values = parameter.data
            values.copy_(torch.where(values == 0, noise / 100, values * (0.9 + noise / 5)))


def another_batch(example: Batch) -> Batch:
    """Makes up a batch that differs from the example in its statistics, but not in its ranges."""
    batch = {}
    for name, tensor in example.items():
        rows = torch.cat([tensor[-1:], tensor[1:]]).detach()
        if rows.is_floating_point():
            factors = torch.linspace(0.7, 0.9, len(rows)).to(rows)
            rows = rows * factors.view(-1, *[1] * (rows.dim() - 1))
        batch[name] = rows
    return batch


def tensors_of(program: torch.export.ExportedProgram) -> dict[str, torch.Tensor]:
    """Returns the tensors that the program's archive stores. They are the model's own."""
    stored = {**program.state_dict, **program.constants}
    return {name: value for name, value in stored.items() if isinstance(value, torch.Tensor)}


def forward_of(program: torch.export.ExportedProgram) -> Forward:
    """Returns a function that runs the program's graph on the tensors that its archive stores."""
    signature = program.graph_signature
    tensors = tensors_of(program)
    kinds = [spec.kind for spec in signature.output_specs]

    def forward(batch: Batch) -> torch.Tensor:
        given = iter(batch.values())
        arguments = [
            next(given) if spec.kind == InputKind.USER_INPUT else tensors[spec.target]
            for spec in signature.input_specs
        ]
        loss: torch.Tensor = program.graph_module(*arguments)[kinds.index(OutputKind.USER_OUTPUT)]
        return loss

    return forward


class EngineEvalMode(torch.overrides.TorchFunctionMode):
    """Changes a running graph as the engine's validation does: dropout and batch statistics go."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not isinstance(func, torch._ops.OpOverload):
            return func(*args, **kwargs or {})
        names = [argument.name for argument in func._schema.arguments]
        named = dict(zip(names, args, strict=False)) | (kwargs or {})
        changes: dict[str, float] = {"dropout_p": 0.0}
        if named.get("running_mean", True) is not None:
            changes |= dict.fromkeys(_MODE_FLAGS, False)
        named = {name: changes.get(name, value) for name, value in named.items()}
        positional = [named.pop(name) for name in names[: len(args)]]
        return func(*positional, **named)


def differences(archive: Outcome, eager: Outcome) -> Iterator[str]:
    """Says what differs by more than rounding. Gradients come in the order of the backward."""
    if not are_close(archive.loss, eager.loss):
        yield f"the loss is {archive.loss.item():.7g}, not {eager.loss.item():.7g}"
    for name, wanted in eager.buffers.items():
        if name not in archive.buffers or not are_close(archive.buffers[name], wanted):
            yield f"the buffer {name} has other values"
    # A gradient that is 0 in theory consists of rounding errors, so it is judged beside the others.
    sizes = [
        g.double().square().mean().sqrt().item() for g in eager.gradients.values() if g.numel()
    ]
    floor = max(sizes, default=0) / 100
    for name in reversed(archive.gradients | eager.gradients):
        found, expected = archive.gradients.get(name), eager.gradients.get(name)
        if found is None or expected is None:
            yield f"{name} gets {'no' if found is None else 'a'} gradient"
        elif not are_close(found, expected, floor):
            error = (found - expected).double().norm() / expected.double().norm()
            yield f"the gradient of {name} is off by {error.item():.2g} of its norm"
