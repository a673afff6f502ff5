"""Judges the optimizer apart from the gradients, on a sample of each tensor's elements.

A stock optimizer in fp64 gets the script's weights and gradients of each step, and keeps a state of
its own.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from lockstep._check.finding import Finding
from lockstep._errors import listed
from lockstep._watch.records import Change, Step, Update

# The share of an update that rounding may explain, besides that of the weight itself.
UPDATE_TOLERANCE = 2e-4

# The optimizers of torch.optim that work element by element.
_ELEMENTWISE = (
    "ASGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "NAdam",
    "RAdam",
    "RMSprop",
    "SGD",
)
_IMPLEMENTATION = ("capturable", "differentiable", "foreach", "fused")

# Gives the class and the settings that should apply to a tensor in a step, or nothing if unknown.
Rule = Callable[[int, str, Update], tuple[str, dict[str, Any]] | None]


def changes_of(steps: list[list[Step]]) -> Iterator[tuple[int, Update, str, Change]]:
    for number, ranks in enumerate(steps, 1):
        for update in ranks[0].updates:
            yield from ((number, update, name, change) for name, change in update.changes.items())


def has_known_rule(update: Update) -> bool:
    return update.is_stock and update.optimizer in _ELEMENTWISE


@dataclass
class _Follower:
    """The reference's optimizer for the samples of one tensor."""

    weights: torch.Tensor
    optimizer: torch.optim.Optimizer
    largest_update: float = 0.0

    @staticmethod
    def of(kind: str, change: Change) -> "_Follower":
        weights = change.before.clone()
        follower = _Follower(weights, getattr(torch.optim, kind)([weights]))
        for name, value in change.first_state.items():
            follower.optimizer.state[weights][name] = value.clone()
        return follower

    def expect(self, change: Change, settings: dict[str, Any]) -> torch.Tensor:
        self.weights.copy_(change.before)
        self.weights.grad = None if change.gradient is None else change.gradient.clone()
        group = self.optimizer.param_groups[0]
        group |= {k: v for k, v in settings.items() if k in group and k not in _IMPLEMENTATION}
        self.optimizer.step()
        self.largest_update = max(self.largest_update, float((self.weights - change.before).norm()))
        return self.weights


def first_wrong_update(
    steps: list[list[Step]], rule: Rule, reason: str, advice: str
) -> Finding | None:
    followers: dict[tuple[str, str], _Follower] = {}
    for number, update, name, change in changes_of(steps):
        chosen = rule(number, name, update)
        if chosen is None:
            continue
        kind, settings = chosen
        if (name, kind) not in followers:
            followers[name, kind] = _Follower.of(kind, change)
        follower = followers[name, kind]
        expected = follower.expect(change, settings)
        epsilon = max(torch.finfo(steps[0][0].traits.weights_type).eps, 1e-9)
        allowed = 2 * epsilon * float(expected.norm()) + UPDATE_TOLERANCE * follower.largest_update
        apart, size = (float((x - expected).norm()) for x in (change.after, change.before))
        if math.isfinite(allowed) and not apart <= allowed:
            made = float((change.after - change.before).norm())
            ratio, distance = (made / size, apart / size) if size else (None, None)
            return Finding(
                reason, True, number, "PARAMETER", name, advice, "WRONG_UPDATE", ratio, distance
            )
    return None


@dataclass
class UpdateVerdict:
    findings: list[Finding] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)


def _own_rule(number: int, name: str, update: Update) -> tuple[str, dict[str, Any]] | None:
    return (update.optimizer, update.changes[name].settings) if has_known_rule(update) else None


def _left_out(steps: list[list[Step]]) -> Finding | None:
    """Finds tensors that get a gradient, and that no optimizer ever has."""
    changed = {name for _, _, name, _ in changes_of(steps)}
    for number, (step, *_) in enumerate(steps, 1):
        present = zip(step.names, step.gradients.is_present, strict=True)
        names = [name for name, is_present in present if is_present and name not in changed]
        if not names:
            continue
        start = f"No optimizer has {listed(names)}."
        if any(update.strangers for update in step.updates):
            explanation = (
                f"{start} It holds tensors that the model no longer uses, so make it after the "
                "model is sharded, resized or tied."
            )
            reason, is_certain = "It never updates some of the weights.", True
        else:
            explanation = f"{start} Add them to one, or set `requires_grad = False` on them."
            reason, is_certain = "It computes gradients for weights that it never updates.", False
        return Finding(
            reason, is_certain, number, "PARAMETER", names[0], explanation, "WRONG_UPDATE"
        )
    return None


def _changed_elsewhere(steps: list[list[Step]]) -> Finding | None:
    known: dict[str, torch.Tensor] = {}
    for number, (step, *_) in enumerate(steps, 1):
        moments = [step.weights]
        for update in step.updates:
            moments.append({name: change.before for name, change in update.changes.items()})
            for moment in moments:
                for name, values in moment.items():
                    if not known.setdefault(name, values).allclose(values, 0, 0, equal_nan=True):
                        return Finding(
                            "Something other than the optimizer changes the weights.",
                            False,
                            number,
                            "PARAMETER",
                            name,
                            "It happens before this step's update. If that is meant, as a clamp "
                            "or a decay by hand is, leave it out for the check.",
                            "WRONG_UPDATE",
                        )
            known |= {name: change.after for name, change in update.changes.items()}
            moments = []
    return None


def judge_updates(steps: list[list[Step]]) -> UpdateVerdict:
    wrong = first_wrong_update(
        steps,
        _own_rule,
        "Its gradients are right, but the weights do not change as its optimizer should.",
        "Look at whether the optimizer keeps its state from step to step, and at the type of that "
        "state.",
    )
    verdict = UpdateVerdict(
        list(filter(None, [wrong, _left_out(steps), _changed_elsewhere(steps)]))
    )
    for number, (step, *_) in enumerate(steps, 1):
        names = [name for update in step.updates for name in update.changes]
        if len(set(names)) < len(names):
            twice = next(name for name in names if names.count(name) > 1)
            verdict.findings.append(
                Finding(
                    "It updates weights twice with one gradient.",
                    True,
                    number,
                    "PARAMETER",
                    twice,
                    "Look for a second `step`, and for a tensor that is in two optimizers.",
                    "WRONG_UPDATE",
                )
            )
    unknown = {u.optimizer for ranks in steps for u in ranks[0].updates if not has_known_rule(u)}
    verdict.assumptions += [
        f"The arithmetic of the optimizer {name} is taken to be right; --job can hold it to AdamW "
        "or SGD."
        for name in sorted(unknown)
    ]
    return verdict
