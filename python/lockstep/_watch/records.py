"""What a rank of the script writes of each step, for `lockstep check` to judge.

Tensors here are doubles on the CPU. A table has one row for each of `Step.names`. The reference is
computed twice: *exact* in fp64, and *rounded* in the script's own precision.
"""

from dataclasses import dataclass, field
from typing import Any

import torch

SAMPLES = 256


def sample(tensor: torch.Tensor) -> torch.Tensor:
    """Returns SAMPLES elements, one from a fixed pseudo-random place in each equal stretch."""
    elements = tensor.numel()
    if elements == 0:
        return torch.zeros(SAMPLES, dtype=torch.float64, device="cpu")
    stretches = torch.arange(SAMPLES, device=tensor.device)
    places = (stretches * elements + stretches**2 * 2654435761 % elements) // SAMPLES
    return tensor.detach().reshape(-1)[places].double().cpu()


@dataclass
class Term:
    """A reduction over a micro-batch's samples that is part of its loss."""

    # Equal for the terms that are the same part of the loss in other micro-batches.
    key: str
    # The function, and its place in the source.
    description: str
    # The text of the script's line that led to it.
    site: str
    # "mean" or "sum", or "opaque" for a reduction whose kind cannot be seen.
    kind: str
    # Whether `counts` is certain to hold the number over which it should be a mean.
    knows_count: bool
    # A mean's number of elements. For a sum, the numbers by which a script may rightly divide it.
    counts: dict[str, float]
    # The factors on the term that may be the user's recipe. "own" has the literal multipliers on
    # its line, "spelled" those on any line, and "fractions" also the numbers that can be no count.
    # "line" is "spelled" with any number that enlarges a mean on its own line.
    # In a sum of several terms, "weight" is its factor, and "multipliers" is that without any
    # divisor, but with the literal multipliers of the whole sum.
    factors: dict[str, float]
    # The term as a sum, which for a mean is the mean times its count, and its factor in the loss.
    total: float
    coefficient: float
    # Tables of the sketches of the gradient of `total`.
    exact: torch.Tensor
    rounded: torch.Tensor


@dataclass
class MicroBatch:
    """One call of backward."""

    digest: str
    rows: int
    # The three are without a GradScaler's factor.
    loss: float
    exact_loss: float
    rounded_loss: float
    terms: list[Term]
    # The line at which the loss relates samples to one another, if it does.
    relates_samples: str
    # Whether the backward also gives an input its gradient, as an adversarial attack's does.
    reaches_input: bool


@dataclass
class Gradients:
    """The script's gradients of a step, before they are clipped."""

    is_present: list[bool]
    sketches: torch.Tensor
    samples: torch.Tensor
    # By order, each tensor's norm in fp64 and in its own type.
    norms: dict[float, torch.Tensor]
    # The narrowest float type that holds all sampled elements.
    fitting_type: torch.dtype
    # The factor by which the norm of this rank's own part has changed since the last backward.
    rescaling: float


@dataclass
class Clip:
    names: list[str]
    limit: float
    # The norm's order, or None if each element is clipped.
    order: float | None
    # Whether it was given an iterator that had nothing left.
    is_exhausted: bool


@dataclass
class Change:
    """What one step of an optimizer did to the samples of one tensor."""

    settings: dict[str, Any]
    gradient: torch.Tensor | None
    before: torch.Tensor
    after: torch.Tensor
    # The state that the optimizer had before the script's first step, as after a resume.
    first_state: dict[str, torch.Tensor]


@dataclass
class Update:
    """One step of one optimizer."""

    optimizer: str
    # Whether `optimizer` names a class of torch.optim.
    is_stock: bool
    clips: list[Clip]
    changes: dict[str, Change]
    # The number of its tensors that belong to no module, and get no gradient.
    strangers: int


@dataclass
class Traits:
    """What the script does that bears on how it can be judged."""

    # The narrowest type of its products, and that of its trained weights.
    precision: torch.dtype = torch.float64
    weights_type: torch.dtype = torch.float64
    draws_random_numbers: bool = False
    # Whether the model has a function such as ReLU, whose gradient jumps.
    has_kinks: bool = False
    has_batch_norm: bool = False
    is_compiled: bool = False
    is_sharded: bool = False
    is_tensor_parallel: bool = False
    steps_under_autocast: bool = False


@dataclass
class Step:
    ranks: int
    # The tensors that require a gradient, in the model's order, and their numbers of elements.
    names: list[str]
    sizes: list[int]
    # The other names of tied tensors.
    aliases: dict[str, list[str]]
    # Samples of the parameters at the step's start, frozen ones too.
    weights: dict[str, torch.Tensor]
    micro_batches: list[MicroBatch]
    # The source line of each forward that is like the micro-batches', but led to no backward.
    dropped_forwards: list[str]
    gradients: Gradients
    traits: Traits
    loss_scale: float
    # The clips since the last step that were followed by a backward, and not by an update.
    stray_clips: list[Clip]
    updates: list[Update] = field(default_factory=list)


class Obstacle(Exception):
    """The script does something that keeps it from being judged. The text says what to change."""
