"""Judges the weights of a loss's terms, once its gradients are those of one loss.

A term that is not divided by the number of micro-batches still gives the gradient of one loss, but
of a loss that changes with that number.
"""

import math
from collections import defaultdict
from collections.abc import Hashable

from lockstep._check.finding import Finding
from lockstep._check.readings import Piece, Reading


def total_weight(part: list[Piece], weights: dict[Piece, float]) -> float:
    """Returns the factor on the mean of a part's reductions in the loss of the whole step."""
    return sum(weights[piece] * piece.size for piece in part)


def _accumulated(part: list[Piece]) -> int:
    return len({piece.index for piece in part if piece.rank == part[0].rank})


def _are_equal(one: float, other: float) -> bool:
    return math.isclose(abs(one), abs(other), rel_tol=1e-5)


def _is_divided_by(divisor: float, factor: str, part: list[Piece]) -> bool:
    """Whether that divisor and that factor are all that the script applies to the part."""
    return all(_are_equal(p.written_weight * divisor, p.factor(factor)) for p in part)


def _finding(reason: str, is_certain: bool, fact: str = "") -> Finding:
    advice = f"{fact} Add up the terms first, and divide their sum.".strip()
    return Finding(reason, is_certain, 1, "LOSS", "", advice, "UNEVEN_WEIGHTS")


def _grows(part: list[Piece], weights: dict[Piece, float], batches: int) -> bool:
    """Whether each micro-batch adds the part's whole written weight to the step's loss."""
    # A sum's multiplier may be the inverse of the step's count, unless it is written out.
    factor = "multipliers" if part[0].term.kind == "mean" else "spelled"
    least = 0.99 * batches * abs(part[0].factor(factor))
    return _is_divided_by(1, factor, part) and abs(total_weight(part, weights)) > least


def judge_term_weights(
    reading: Reading, weights: dict[Piece, float]
) -> tuple[list[Finding], list[str]]:
    """Returns findings and warnings. `weights` are those of the first step."""
    main, *others = reading.parts(list(weights))
    batches = _accumulated(main)
    if batches == 1 or not others:
        return [], []
    if _is_divided_by(1, "multipliers", main):
        reason = (
            f"It cannot be seen whether the factor {1 / batches:.4g} on {main[0].term.description} "
            f"is that term's weight, or stands for the division by {batches} micro-batches."
        )
        is_unclear = all(_are_equal(piece.factor("multipliers") * batches, 1) for piece in main)
        return [_finding(reason, False)] * is_unclear, []

    findings, warnings = [], []
    for part in (part for part in others if _grows(part, weights, batches)):
        growth = (
            f"{part[0].term.description} has the weight {total_weight(part, weights):.4g} in the "
            f"step's loss, and only {part[0].written_weight:.4g} in a micro-batch's"
        )
        # A factor that is not written out may hold the division already.
        if _is_divided_by(1, "spelled", part):
            reason = "A term of its loss is not divided by the number of accumulated micro-batches."
            findings.append(_finding(reason, True, f"The term {growth}."))
        elif _is_divided_by(batches, "multipliers", main):
            reason = "Only one term of its loss is seen to be divided by the micro-batches."
            findings.append(_finding(reason, False, f"The term {growth}."))
        else:
            warnings.append(f"{growth}; should it be divided by the {batches} micro-batches?")
    return findings, warnings


def find_added_means(step: int, pieces: list[Piece]) -> Finding | None:
    """Finds a loop that adds up the mean losses of its micro-batches for a single backward."""
    loops: dict[Hashable, list[Piece]] = defaultdict(list)
    for piece in pieces:
        term = piece.term
        if term.kind == "mean":
            loops[id(piece.micro_batch), term.key, term.description, term.site].append(piece)
    for loop in loops.values():
        counts = [piece.count() for piece in loop]
        weights = [piece.written_weight for piece in loop]
        if min(counts) < max(counts) and all(_are_equal(w, weights[0]) for w in weights):
            explanation = (
                f"The means of {loop[0].term.description} get the same weight, although they have "
                f"{min(counts):.6g} to {max(counts):.6g} targets. If they are micro-batches, weigh "
                "each by its targets. If they are separate tasks, give each a line of its own."
            )
            reason = "One backward takes the losses of several calls of the model."
            return Finding(reason, False, step, "LOSS", "", explanation, "MEAN_OF_MEANS")
    return None
