"""Finds tensors that should be equal on all ranks, and are not."""

from collections.abc import Iterator

import torch

from lockstep._check.finding import Finding, counted
from lockstep._watch.records import Step

Tensors = dict[str, torch.Tensor]

_ADVICE = {
    "INITIAL_STATE": "Seed all ranks alike, or broadcast the weights, before the first step.",
    "GRADIENT": (
        "The gradients are not reduced, or not before they are clipped. Look for a last backward "
        "under `no_sync`, a forward that bypasses the DDP wrapper, and parameters outside it."
    ),
    "NORM": "The gradients were equal before, so look at whether all ranks clip them alike.",
    "PARAMETER": (
        "The gradients were equal, so look at whether all ranks step the optimizer and the "
        "scheduler alike, and at what else changes the weights."
    ),
}
_ADVICE_FOR_SLICES = (
    "Look at whether the ranks of the tensor parallelism get the same batch, and at its plan: a "
    "partial result must be summed, and a weight outside the plan needs a reduced gradient."
)


def _phases(step: Step, number: int) -> Iterator[tuple[int, str, Tensors]]:
    changes = {name: change for update in step.updates for name, change in update.changes.items()}
    yield number - 1, "PARAMETER" if number > 1 else "INITIAL_STATE", step.weights
    sketches = zip(reversed(step.names), step.gradients.sketches.flip(0), strict=True)
    yield number, "GRADIENT", {name: sketch for name, sketch in sketches if name in changes}
    yield number, "NORM", {n: c.gradient for n, c in changes.items() if c.gradient is not None}
    yield number, "PARAMETER", {name: change.after for name, change in changes.items()}


def _differing(ours: Tensors, theirs: Tensors) -> dict[str, float]:
    distances = {}
    for name in ours | theirs:
        one, other = (side.get(name, torch.zeros(1)) for side in (ours, theirs))
        apart, size = float((one - other).norm()), float(one.norm())
        if apart > 1e-6 * size:
            distances[name] = apart / (size or apart)
    return distances


def find_unequal_replicas(steps: list[list[Step]]) -> Finding | None:
    for number, ranks in enumerate(steps, 1):
        for phases in zip(*(_phases(step, number) for step in ranks), strict=True):
            (when, phase, ours), *others = phases
            for rank, (_, _, theirs) in enumerate(others, 1):
                if differing := _differing(ours, theirs):
                    name = next(iter(differing))
                    is_of_slices = phase == "GRADIENT" and ranks[0].traits.is_tensor_parallel
                    advice = _ADVICE_FOR_SLICES if is_of_slices else _ADVICE[phase]
                    return Finding(
                        reason="Its ranks do not hold the same model.",
                        is_certain=True,
                        step=when,
                        phase=phase,
                        tensor=name,
                        explanation=(
                            f"Rank {rank} differs from rank 0 in {len(differing)} of "
                            f"{counted(len(ours), 'tensor')}. {advice}"
                        ),
                        pattern="ONE_SHARD",
                        distance=differing[name],
                        rank=rank,
                    )
    return None
