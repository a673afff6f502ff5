"""Measures the script's gradients, and what its optimizers do with them.

Tensors are gathered one at a time, so every rank must make the same calls.
"""

import math
from typing import Any

import torch

from lockstep._sketch import SIZE, sketch
from lockstep._watch.patching import is_a
from lockstep._watch.records import SAMPLES, Change, Clip, Gradients, Obstacle, Update, sample
from lockstep._watch.weights import Weight, Weights


def norm_of_own_gradients(weights: list[Weight]) -> float:
    parts = (weight.own_gradient() for weight in weights)
    return math.hypot(*(float(p.norm()) for p in parts if p is not None and not p.is_sparse))


def _fitting_type(samples: torch.Tensor) -> torch.dtype:
    dtypes = (torch.bfloat16, torch.float16, torch.float32)
    fitting = (dtype for dtype in dtypes if torch.equal(samples.to(dtype).double(), samples))
    return next(fitting, torch.float64)


def observe_gradients(
    weights: list[Weight], order: float, divisor: float, norm_after_backward: float | None
) -> Gradients:
    """`order` is that of a norm to take besides L2. The gradients are `divisor` too large."""
    is_present = []
    sketches = torch.zeros(len(weights), SIZE, dtype=torch.float64, device="cpu")
    samples = sketches.new_zeros(len(weights), SAMPLES)
    norms = {wanted: sketches.new_zeros(len(weights), 2) for wanted in (2.0, order)}
    for row, weight in enumerate(weights):
        whole = weight.whole(weight.held.grad)
        is_present.append(whole is not None)
        if whole is None or whole.numel() == 0:
            continue
        sums = sketch(whole)
        sketches[row], samples[row] = sums[1:], sample(whole)
        for wanted, table in norms.items():
            wide = sums[0] if wanted == 2 else torch.linalg.vector_norm(whole.double(), wanted)
            table[row, 0] = float(wide) / divisor
            table[row, 1] = float(torch.linalg.vector_norm(whole, wanted)) / divisor
    return Gradients(
        is_present,
        sketches / divisor,
        samples / divisor,
        norms,
        _fitting_type(samples),
        norm_of_own_gradients(weights) / norm_after_backward if norm_after_backward else 1.0,
    )


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return tuple(map(plain, value))
        if isinstance(value, bool) or value is None:
            return value
        return float(value) if hasattr(value, "__float__") else str(value)

    return {name: plain(value) for name, value in group.items() if not name.startswith("param")}


def _sample_of(weight: Weight, tensor: torch.Tensor | None) -> torch.Tensor | None:
    whole = weight.whole(tensor)
    return None if whole is None else sample(whole)


def _first_state(optimizer: Any, weight: Weight) -> dict[str, torch.Tensor]:
    """Returns samples of a tensor's state. With FSDP1, only some ranks may have any of it."""
    own = {
        name: float(value) if torch.as_tensor(value).dim() == 0 else None
        for name, value in optimizer.state.get(weight.held, {}).items()
        if isinstance(value, (torch.Tensor, int, float))
    }
    state = {}
    for name, number in own.items():
        value = optimizer.state[weight.held][name]
        if number is not None:
            state[name] = torch.tensor(number, dtype=torch.float64, device="cpu")
        elif value.shape == weight.held.shape:
            state[name] = _sample_of(weight, value)
    return state


class UpdateObserver:
    """Made just before an optimizer changes the weights."""

    def __init__(
        self, optimizer: Any, weights: Weights, clips: list[Clip], divisor: float, known: set[str]
    ) -> None:
        """`known` names the tensors that an optimizer has changed before."""
        self._changed: list[tuple[Weight, Change]] = []
        strangers = []
        for group in optimizer.param_groups:
            strangers += [p for p in group["params"] if id(p) not in weights.by_tensor]
            for weight in weights.held_as(group["params"]):
                gradient = _sample_of(weight, weight.held.grad)
                before = _sample_of(weight, weight.held)
                change = Change(
                    _settings(group),
                    None if gradient is None else gradient / divisor,
                    before,
                    before,
                    {} if weight.name in known else _first_state(optimizer, weight),
                )
                self._changed.append((weight, change))
        if any(p.grad is not None and bool(p.grad.any()) for p in strangers):
            raise Obstacle(
                "The optimizer changes tensors that the loss was not seen to read, such as master "
                "copies of the weights. Give it the model's own parameters."
            )
        is_zero = is_a(optimizer, "ZeroRedundancyOptimizer")
        kind = type(optimizer.optim if is_zero else optimizer)
        # ZeroRedundancyOptimizer keeps a tensor's state on one rank, out of the others' sight.
        hides_state = is_zero and not known and any(optimizer.optim.state.values())
        self._update = Update(
            optimizer=kind.__name__,
            is_stock=kind.__module__.startswith("torch.optim") and not hides_state,
            clips=clips,
            changes={weight.name: change for weight, change in self._changed},
            strangers=sum(p.requires_grad for p in strangers),
        )

    def finish(self) -> Update:
        for weight, change in self._changed:
            change.after = _sample_of(weight, weight.held)
        return self._update
