"""Says, of a step whose gradients are wrong, what to look for in the script."""

import math
import re
from collections import defaultdict

import torch

from lockstep._check.distances import Fit, StepDistances
from lockstep._check.finding import MARGIN, counted
from lockstep._check.readings import Piece, Reading, count_micro_batches
from lockstep._errors import listed
from lockstep._watch.records import Step
from lockstep._watch.widening import SIXTEEN_BITS

# A pattern of `v1.Difference`, and the explanation.
Cause = tuple[str | None, str]

_MEAN_OF_MEANS = (
    "The loss is a mean of means: each {} gets the same weight, although they have {} targets. Sum "
    "each micro-batch's loss, and divide by the number of targets in the whole step on all ranks."
)


def _are_close(values: list[float]) -> bool:
    return all(math.isclose(value, values[0], rel_tol=3e-5) for value in values)


def forward_differs(ranks: list[Step]) -> bool:
    """Whether a loss of the script is further from the reference's than rounding explains."""
    epsilon = max(torch.finfo(ranks[0].traits.precision).eps / 8, 1e-6)
    return any(
        abs(m.loss - m.exact_loss)
        > MARGIN * max(abs(m.rounded_loss - m.exact_loss), epsilon * abs(m.exact_loss))
        for step in ranks
        for m in step.micro_batches
    )


def meaning_of_ratio(ratio: float, ranks: list[Step]) -> str:
    """Says which slip gives that factor, or nothing if none is known to."""
    world, batches, scale = len(ranks), len(ranks[0].micro_batches), ranks[0].loss_scale
    slips = [
        (world, "the ranks' gradients are summed, or multiplied by their number, and not averaged"),
        (1 / world, "the loss is divided by the number of ranks, and DDP or FSDP divides again"),
        (batches, "the loss is not divided by the number of accumulated micro-batches"),
        (1 / batches, "the loss is divided twice by the number of accumulated micro-batches"),
        (world * batches, "the loss is divided by neither the ranks nor the micro-batches"),
        (1 / (world * batches), "the loss is divided twice by both ranks and micro-batches"),
        (scale, "the GradScaler's factor is still on them; call `unscale_` before clipping"),
        (1 / scale, "the GradScaler's factor is taken off a loss that never had it"),
    ]
    fitting = [text for factor, text in slips if factor != 1 and _are_close([factor, ratio])]
    return ", or ".join(fitting)


def _constant_ratio(ratio: float, at: StepDistances, ranks: list[Step], main: list[Piece]) -> Cause:
    wrong = [name for name, is_wrong in zip(at.names, at.wrong, strict=True) if is_wrong]
    right = (~at.wrong) & (at.exact.norm(dim=1) * abs(ratio - 1) > 2 * at.loose * at.scale)
    if right.any():
        return "CONSTANT_RATIO", (
            f"The gradients of {listed(wrong)} are {ratio:.6g} times the reference's, and the "
            "others are right. Look at how these tensors are reduced across ranks."
        )
    start = f"Every gradient is {ratio:.6g} times the reference's"
    if meaning := meaning_of_ratio(ratio, ranks):
        # Trainer leaves the division to any model whose `forward` takes `**kwargs`.
        is_of_transformers = re.search(
            r" at (modeling_\w+|loss_utils)\.py:", main[0].term.description
        )
        remedy = (
            " Under Transformers' Trainer, set `trainer.model_accepts_loss_kwargs = False`."
            if is_of_transformers and main[0].term.kind == "mean" and ratio > 1
            else ""
        )
        return "CONSTANT_RATIO", f"{start}, as if {meaning}.{remedy}"
    count = sum(piece.count() for piece in main)
    unit = next(iter(main[0].term.counts))
    batches = count_micro_batches(main)
    return "CONSTANT_RATIO", (
        f"{start}, as if the loss were divided by {count / ratio:.6g}, although the step has "
        f"{count:.6g} {unit} in {counted(batches, 'micro-batch', 'micro-batches')}. Look at what "
        "the divisor counts."
    )


def _range_of(counts: list[float]) -> str:
    return f"{min(counts):.6g} to {max(counts):.6g}"


def _mean_of_means(
    fit: Fit, right: dict[Piece, float], main: list[Piece], ranks: list[Step]
) -> Cause | None:
    counts = [piece.count() for piece in main]
    shares = [fit.weights[piece] * piece.count() for piece in main]
    if _are_close(shares):
        size = sum(shares) / sum(right[piece] * piece.count() for piece in main)
        meaning = meaning_of_ratio(size, ranks)
        besides = (
            f" Besides, it is off by a factor of {size:.4g}, as if {meaning}." if meaning else ""
        )
        if any(count != round(count) for count in counts):
            besides += " A target that has a weight counts as that weight."
        return "MEAN_OF_MEANS", _MEAN_OF_MEANS.format("micro-batch", _range_of(counts)) + besides
    for noun, place in (("rank", "rank"), ("round of accumulation", "index")):
        groups: dict[int, list[Piece]] = defaultdict(list)
        for piece in main:
            groups[getattr(piece, place)].append(piece)
        totals = [sum(piece.count() for piece in group) for group in groups.values()]
        shares = [
            fit.weights[piece] * total
            for group, total in zip(groups.values(), totals, strict=True)
            for piece in group
        ]
        if _are_close(shares):
            return "MEAN_OF_MEANS", _MEAN_OF_MEANS.format(noun, _range_of(totals))
    return None


def _place(piece: Piece, ranks: list[Step]) -> str:
    return f"micro-batch {piece.index + 1}" + (f" of rank {piece.rank}" if len(ranks) > 1 else "")


def _not_cleared(at: StepDistances) -> Cause:
    return "NOT_CLEARED", (
        f"The gradients still hold those of step {at.number - 1}. Call `zero_grad` on every "
        "optimizer before the first backward of each of its steps."
    )


def _cause_by_fit(fit: Fit, at: StepDistances, ranks: list[Step], reading: Reading) -> Cause:
    if abs(fit.leftover) > 1e-4:
        return _not_cleared(at)
    main, *others = reading.parts(list(at.weights))
    ratios = {piece: fit.weights[piece] / weight for piece, weight in at.weights.items() if weight}
    of_main = [ratios[piece] for piece in main if piece in ratios and piece.count() > 0]
    if _are_close([1.0, *of_main]) and others:
        part = max(others, key=lambda part: max(abs(ratios.get(p, 1) - 1) for p in part))
        return "UNEVEN_WEIGHTS", (
            f"The main term of the loss is right, but the micro-batches' weights in "
            f"{part[0].term.description} do not follow their counts. Divide it by a count over the "
            "whole step too."
        )
    if at.step.stray_clips:
        return "WRONG_CLIPPING", (
            "The script clips before the step's last backward, which changes the weights of the "
            "micro-batches. Clip once, just before the optimizer's step."
        )
    if _are_close(of_main) and abs(of_main[0]) > 1e-9:
        return _constant_ratio(of_main[0], at, ranks, main)
    largest = max(map(abs, of_main))
    lost = [p for p in main if p.count() > 0 and abs(ratios.get(p, 0)) <= 1e-4 * largest + 1e-9]
    if lost:
        return "UNEVEN_WEIGHTS", (
            f"Nothing of {listed(_place(piece, ranks) for piece in lost)} is in the gradient. "
            "Look for a `zero_grad` within the accumulation, and at how the ranks are reduced."
        )
    factors = (f"{ratios[p]:.4g} for {_place(p, ranks)}" for p in main if p in ratios)
    return _mean_of_means(fit, at.weights, [p for p in main if p.count() > 0], ranks) or (
        "UNEVEN_WEIGHTS",
        f"The micro-batches' weights are off by these factors: {listed(factors)}. Look at how each "
        "loss is scaled, and at what is done to the gradients between two backward calls.",
    )


def _cause_without_fit(at: StepDistances, steps: list[list[Step]]) -> Cause:
    ranks, traits = steps[at.number - 1], at.step.traits
    if not at.script.isfinite().all():
        return (
            None,
            "The script's gradient is not finite, and the reference's is. Look for an overflow.",
        )
    if forward_differs(ranks):
        suspect = (
            "the plan of the tensor parallelism, and whether its ranks get the same batch"
            if traits.is_tensor_parallel
            else "what torch.compile makes of the model"
            if traits.is_compiled
            else "whether the forward uses the weights that the optimizer changes"
        )
        return (
            None,
            f"The forward already gives another loss than the plain model. Look at {suspect}.",
        )
    rescalings = [[step.gradients.rescaling for step in step_ranks] for step_ranks in steps]
    if any(not _are_close(factors) and max(factors) <= 1 + 1e-5 for factors in rescalings):
        return "WRONG_CLIPPING", (
            "After the backward, each rank scales its shard by another factor, as clipping by the "
            "norm of that shard does. Clip by the norm over all ranks."
        )
    is_narrow = at.step.gradients.fitting_type in SIXTEEN_BITS
    if is_narrow or (at.wrong.float().mean() > 0.5 and 5e-5 < at.from_exact.median() < 5e-3):
        return "NARROW_SUM", (
            "The error has the size of rounding to 16 bits. Look at the type in which gradients "
            "are reduced and accumulated, such as a compression hook or FSDP's `reduce_dtype`."
        )
    # A kink in this step spoils every fit, but is small beside a gross fault.
    error = at.script - at.exact
    if at.previous is not None and (error - at.previous).norm() < 0.05 * error.norm():
        return _not_cleared(at)
    if (at.script - at.ratio() * at.exact).norm() < 0.05 * error.norm():
        return "CONSTANT_RATIO", (
            f"Every gradient is about {at.ratio():.2g} times the reference's. Look at what the "
            "loss is divided by."
        )
    wrong = counted(int(at.wrong.sum()), "gradient")
    suspect = (
        "whether activation checkpointing repeats the forward's random numbers"
        if traits.draws_random_numbers
        else "hooks, custom backward functions, and code that changes the gradients"
    )
    return None, (
        f"The loss is right, but no weights of the micro-batches explain {wrong} of "
        f"{len(at.names)}. Look at {suspect}."
    )


def missing_tensors(at: StepDistances) -> list[str]:
    is_present = [at.step.gradients.is_present[row] for row in at.rows]
    is_zero = ~at.script.any(dim=1) & (at.from_exact > 0.5)
    return [
        name
        for name, present, zero, wrong in zip(at.names, is_present, is_zero, at.wrong, strict=True)
        if wrong and (zero or not present)
    ]


def cause_of(at: StepDistances, steps: list[list[Step]], reading: Reading) -> Cause:
    if missing := missing_tensors(at):
        return "MISSING_GRADIENT", (
            f"The loss depends on {listed(missing)}, but the script has no gradient there. Look "
            "for a `zero_grad` before the step, and for reentrant checkpointing of inputs that "
            "need no gradient."
        )
    if at.fit is not None:
        return _cause_by_fit(at.fit, at, steps[at.number - 1], reading)
    return _cause_without_fit(at, steps)
