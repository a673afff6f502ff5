"""Says what a script's own run shows, once the verdict has come from its lifted run."""

import statistics

import torch

from lockstep._check.causes import forward_differs
from lockstep._check.finding import Finding
from lockstep._check.judge import Judgement
from lockstep._check.updates import changes_of
from lockstep._watch.records import Traits
from lockstep._watch.widening import SIXTEEN_BITS

PRECISIONS = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.float64: "fp64",
}


def traits_of(judgement: Judgement) -> list[Traits]:
    return [step.traits for ranks in judgement.steps for step in ranks]


def what_to_lift(judgement: Judgement) -> list[str]:
    traits = traits_of(judgement)
    narrow = {PRECISIONS[t.precision] for t in traits if t.precision in SIXTEEN_BITS}
    return sorted(narrow) + ["dropout"] * any(t.draws_random_numbers for t in traits)


def _stale_autocast(own: Judgement) -> Finding | None:
    """Autocast keeps its 16-bit copies of the weights until its outermost block ends."""
    is_equal = [
        all(batch.loss == batch.rounded_loss for step in ranks for batch in step.micro_batches)
        for ranks in own.steps
    ]
    if not own.steps[0][0].traits.steps_under_autocast or not is_equal[0] or all(is_equal):
        return None
    return Finding(
        "Its forward does not use the weights that the optimizer has made.",
        True,
        is_equal.index(False) + 1,
        "LOSS",
        "",
        "The optimizer steps inside an autocast block, whose cache keeps the old weights. End the "
        "block after each forward.",
    )


def _excess(own: Judgement) -> list[str]:
    """Returns the signs that the script has more error than its precision explains."""
    assert own.gradients is not None
    steps, first = own.gradients.steps, own.steps[0][0]
    signs = []
    is_summed = len(own.steps[0]) > 1 or len(first.micro_batches) > 1
    is_narrow = all(at.step.gradients.fitting_type in SIXTEEN_BITS for at in steps)
    batches = [batch for ranks in own.steps for step in ranks for batch in step.micro_batches]
    is_alike = all(m.loss == m.rounded_loss and len(m.terms) == 1 for m in batches)
    added = statistics.median(float(at.from_rounded.median()) for at in steps)
    if is_summed and (is_narrow or (is_alike and added > 1e-4)):
        signs.append("it sums the gradients of ranks or micro-batches in 16 bits")
    if first.traits.weights_type in SIXTEEN_BITS:
        moved = [
            (change.after != change.before)[change.gradient != 0]
            for _, _, _, change in changes_of(own.steps)
            if change.gradient is not None and change.settings.get("lr")
        ]
        lost = 1 - float(torch.cat(moved).double().mean()) if moved else 0.0
        if lost > 0.01:
            signs.append(
                f"it keeps its weights in 16 bits, where {lost:.0%} of the updates are lost"
            )
    return signs


def add_own_run(lifted: Judgement, own: Judgement) -> str:
    """Adds the faults that only the script's own run has, and returns a sentence about that run."""
    if stale := _stale_autocast(own):
        lifted.findings += [stale] if lifted.verdict != "DIVERGED" else []
        return ""
    is_random = any(traits.draws_random_numbers for traits in traits_of(own))
    if own.gradients is None or (is_random and any(map(forward_differs, own.steps))):
        return "As it is, it was not measured, since its random numbers could not be repeated."
    if lifted.verdict != "EQUIVALENT":
        return ""
    if own.first is not None and own.verdict == "DIVERGED":
        lifted.findings.append(own.first)
        return "That run is right, so the fault shows only as the script is."

    steps = own.gradients.steps
    precision = PRECISIONS[steps[0].step.traits.precision]
    error = statistics.median(at.overall(at.script) for at in steps)
    ratio = error / max(statistics.median(at.overall(at.rounded) for at in steps), 1e-7)
    sizes = (
        f"its gradients are off by {error:.1e}, {ratio:.1f} times the reference's in {precision}"
    )
    signs = _excess(own) or ["see how it casts and sums"] * (ratio > 3 and precision != "fp32")
    if not signs:
        return f"As it is, {sizes}, which its precision explains."
    excess = f"has more error than its precision explains: {', and '.join(signs)}"
    lifted.warnings.append(f"the script {excess}")
    return f"As it is, {sizes}. It {excess}."
