"""Measures how far a step's gradients are from the reference's, and how far rounding takes them."""

from dataclasses import dataclass
from functools import cached_property

import torch

from lockstep._check.finding import MARGIN
from lockstep._check.readings import Piece
from lockstep._watch.records import Step

_FP32_EPSILON = torch.finfo(torch.float32).eps
# A step in which the reference's own rounding crosses a kink gets a smaller margin, so that a deep
# network, which crosses one in most steps, can still be judged.
_LARGEST_AT_KINK = 0.03


@dataclass
class Fit:
    """The script's gradient as a weighted sum of the pieces' and of its own last gradient."""

    weights: dict[Piece, float]
    leftover: float


class StepDistances:
    """All vectors have an entry for each tensor that an optimizer changed in the step."""

    def __init__(self, number: int, step: Step, weights: dict[Piece, float], previous: Step | None):
        self.number, self.step, self.weights = number, step, weights
        self._is_precise = torch.finfo(step.traits.precision).eps <= _FP32_EPSILON
        changed = {name for update in step.updates for name in update.changes}
        self.rows = [row for row, name in enumerate(step.names) if name in changed]
        self.names = [step.names[row] for row in self.rows]
        self._sizes = torch.tensor(step.sizes, dtype=torch.float64)[self.rows]
        self.script = step.gradients.sketches[self.rows]
        # The script's gradients of the step before.
        self.previous = None
        if previous is not None and previous.names == step.names:
            self.previous = previous.gradients.sketches[self.rows]
        self.exact = self._sum("exact")
        self.rounded = self._sum("rounded")
        norms = self.exact.norm(dim=1)
        # A gradient that should be 0 holds only rounding, which is small beside the others.
        self.scale = (norms + 1e-3 * norms.norm()).clamp(min=1e-30)

        self.from_exact = self._distance(self.script, self.exact)
        self.from_rounded = self._distance(self.script, self.rounded)
        self.rounding = self._distance(self.rounded, self.exact).nan_to_num(0, posinf=0)
        addends = sum(
            (abs(w) * p.term.exact[self.rows].norm(dim=1) for p, w in weights.items()), 0 * norms
        )
        if self.rows and any(len(batch.terms) > 1 for batch in step.micro_batches):
            # A term can cancel exactly in the reference, which takes it alone, and still leave its
            # rounding in the script. Its size is judged by the elements of the other tensors.
            roots = self._sizes.clamp(min=1).sqrt()
            addends = addends.clamp(min=(norms / roots).max() * roots.clamp(max=10))
        epsilon = max(_FP32_EPSILON, torch.finfo(step.traits.weights_type).eps)
        # A script that rounds as the reference does differs from it only by the order of its sums.
        self.tight = MARGIN * epsilon * (addends / self.scale).clamp(min=1)
        typical = self.rounding.median() if self.rows else 0.0
        noise = self.rounding.clamp(min=typical)
        loose = MARGIN * noise
        if step.traits.has_kinks and self._is_precise:
            loose = torch.minimum(loose, (3 * noise).clamp(min=_LARGEST_AT_KINK))
        self.loose = torch.maximum(self.tight, loose)

    def _sum(self, kind: str) -> torch.Tensor:
        tables = (w * getattr(piece.term, kind)[self.rows] for piece, w in self.weights.items())
        return sum(tables, torch.zeros_like(self.script))

    def _distance(self, one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
        return ((one - other).norm(dim=1) / self.scale).nan_to_num(torch.inf, posinf=torch.inf)

    @property
    def is_finite(self) -> bool:
        """Whether the reference is, without which the step says nothing."""
        return bool(self.exact.isfinite().all())

    @cached_property
    def wrong(self) -> torch.Tensor:
        """Which tensors are further off than rounding explains."""
        beyond_tight = self.from_rounded > self.tight
        beyond_loose = beyond_tight & (self.from_exact > self.loose)
        if beyond_loose.any() or not beyond_tight.any():
            return beyond_loose
        # Where the reference's own rounding is large, as at a ReLU's kink, it can hide a fault that
        # other weights of the micro-batches explain far better.
        fit = self._fit(beyond_tight, "rounded")
        is_other = fit is not None and any(
            abs(fit.weights[piece] - weight) > 1e-4 * abs(weight)
            for piece, weight in self.weights.items()
        )
        has_enough = self._sizes[beyond_tight].sum() >= 8 * len(self.weights)
        return beyond_tight if is_other and has_enough and self._is_precise else beyond_loose

    @property
    def is_right(self) -> bool:
        return not self.wrong.any()

    def bound(self) -> float:
        """Returns the largest relative error that a tensor of a right step may have."""
        bounds = torch.where(self.from_rounded <= self.tight, self.tight, self.loose)
        return float(bounds.max()) if self.rows else 0.0

    def overall(self, table: torch.Tensor) -> float:
        """Returns the distance of all of a table's gradients together from the exact ones."""
        return float((table - self.exact).norm() / self.exact.norm().clamp(min=1e-30))

    def ratio(self) -> float:
        """Returns the factor that takes the reference's gradients closest to the script's."""
        return float((self.script * self.exact).sum() / self.exact.square().sum().clamp(min=1e-60))

    @cached_property
    def fit(self) -> Fit | None:
        """The weights that explain the wrong tensors, if any do."""
        tensors = self.from_rounded > self.tight if self.wrong.sum() > len(self.rows) / 2 else None
        for chosen in (tensors, self.wrong):
            for kind in ("rounded", "exact"):
                if chosen is not None and (fit := self._fit(chosen, kind)):
                    return fit
        return None

    def _fit(self, chosen: torch.Tensor, kind: str) -> Fit | None:
        def column(table: torch.Tensor) -> torch.Tensor:
            return (table[chosen] / self.loose[chosen, None] / self.scale[chosen, None]).flatten()

        columns = [column(w * getattr(p.term, kind)[self.rows]) for p, w in self.weights.items()]
        if self.previous is not None:
            columns.append(column(self.previous))
        error = column(self.script - getattr(self, kind))
        # With no more equations than unknowns, some weights always fit.
        is_determined = 0 < len(columns) < self._sizes[chosen].sum()
        if not is_determined or not torch.cat([error, *columns]).isfinite().all():
            return None
        matrix = torch.stack(columns, dim=1)
        # Among solutions that fit alike, this one is the closest to the right weights.
        changes = torch.linalg.lstsq(matrix, error[:, None], rcond=1e-7, driver="gelsd").solution[
            :, 0
        ]
        rest = (error - matrix @ changes).view(int(chosen.sum()), -1)
        # The columns are in units of what rounding explains, which grows with the gradient.
        size = self.script[chosen].norm() / self.exact[chosen].norm()
        if rest.norm() * MARGIN > error.norm() or rest.norm(dim=1).max() > size:
            return None
        pairs = zip(self.weights.items(), changes.tolist(), strict=False)
        weights = {piece: weight * (1 + change) for (piece, weight), change in pairs}
        return Fit(weights, float(changes[-1]) if len(changes) > len(weights) else 0.0)
