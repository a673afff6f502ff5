"""Judges a script's gradients, each step on its own."""

import math
from dataclasses import dataclass, field, replace

from lockstep._check.causes import cause_of, forward_differs, meaning_of_ratio, missing_tensors
from lockstep._check.distances import StepDistances
from lockstep._check.finding import Finding, counted
from lockstep._check.readings import Piece, Reading, pieces_of, readings_of
from lockstep._check.term_weights import find_added_means, judge_term_weights, total_weight
from lockstep._errors import listed
from lockstep._watch.records import MicroBatch, Step
from lockstep._watch.widening import SIXTEEN_BITS

# A kink changes a step's gradient by less than this, and a verdict must see faults of this size.
LARGEST_EXCUSED = 0.05

_COUNTED_LINE = (
    "Say what the loss is a mean over, with `total = lockstep.counted(total, count)` on each "
    "micro-batch's summed loss."
)


@dataclass
class GradientVerdict:
    reading: Reading
    steps: list[StepDistances]
    # The norm to which the script seems to clip with code of its own.
    own_clip: float | None
    findings: list[Finding] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    smallest_visible_fault: float = math.inf


def _measure(steps: list[list[Step]], weights: list[dict[Piece, float]]) -> list[StepDistances]:
    return [
        StepDistances(
            number + 1, ranks[0], weights[number], steps[number - 1][0] if number else None
        )
        for number, ranks in enumerate(steps)
    ]


def _norm(at: StepDistances) -> float:
    return float(at.step.gradients.norms[2.0][at.rows, 0].norm())


def _with_own_clip(
    steps: list[list[Step]], plain: list[StepDistances], reading: Reading
) -> GradientVerdict | None:
    """Gradients that are too short, and all of one norm that no others exceed, were clipped."""
    limit = max(map(_norm, plain))
    clipped = [at for at in plain if math.isclose(_norm(at), limit, rel_tol=1e-4)]
    is_round = math.isclose(limit, float(f"{limit:.2g}"), rel_tol=1e-5)
    if not (is_round or len(clipped) > 1) or not all(0 < at.ratio() < 1 for at in clipped):
        return None
    weights = [
        {
            piece: weight * (at.ratio() if at in clipped else 1)
            for piece, weight in at.weights.items()
        }
        for at in plain
    ]
    return GradientVerdict(reading, _measure(steps, weights), float(f"{limit:.4g}"))


def _best_reading(steps: list[list[Step]]) -> GradientVerdict:
    """Returns the plainest reading among those under which the most steps are right. One under
    which the first error is that of a known slip comes before the others."""

    def merit(verdict: GradientVerdict) -> tuple[int, bool]:
        wrong = [at for at in verdict.steps if not at.is_right]
        is_known = any(meaning_of_ratio(at.ratio(), steps[at.number - 1]) for at in wrong[:1])
        return -len(wrong), is_known

    verdicts = []
    for reading, weights in readings_of([pieces_of(ranks) for ranks in steps], len(steps[0])):
        verdicts.append(GradientVerdict(reading, _measure(steps, weights), None))
        if all(at.is_right for at in verdicts[-1].steps):
            return verdicts[-1]
    if not any(update.clips for ranks in steps for update in ranks[0].updates):
        verdicts += filter(None, [_with_own_clip(steps, v.steps, v.reading) for v in verdicts])
    return max(verdicts, key=merit)


def _finding(at: StepDistances, steps: list[list[Step]], reading: Reading) -> Finding:
    missing = missing_tensors(at)
    row = at.names.index(missing[-1]) if missing else int(at.wrong.nonzero()[-1])
    pattern, explanation = cause_of(at, steps, reading)
    norm = float(at.exact[row].norm())
    return Finding(
        reason="Its gradients are not those of one loss over all of a step's samples.",
        is_certain=True,
        step=at.number,
        phase="GRADIENT",
        tensor=at.names[row],
        explanation=explanation,
        pattern=pattern,
        ratio=float(at.script[row].norm()) / norm if norm else None,
        distance=float(at.from_exact[row]),
    )


def _doubt(finding: Finding, reason: str) -> Finding:
    finding.is_certain, finding.reason = False, reason
    return finding


def _rounds_alike(steps: list[list[Step]]) -> bool:
    traits = steps[0][0].traits
    batches = [batch for ranks in steps for step in ranks for batch in step.micro_batches]
    is_eager = not traits.is_compiled and not traits.is_tensor_parallel
    return is_eager and all(batch.loss == batch.rounded_loss for batch in batches)


def _has_clear_cause(at: StepDistances) -> bool:
    is_narrow = at.step.gradients.fitting_type in SIXTEEN_BITS - {at.step.traits.precision}
    is_finite = bool(at.script.isfinite().all())
    return at.fit is not None or bool(missing_tensors(at)) or is_narrow or not is_finite


def _kinks(judged: list[StepDistances], steps: list[list[Step]]) -> list[StepDistances]:
    """Returns the wrong steps that rounding at a kink explains.

    A script that rounds otherwise than the reference can fall on the other side of a kink in any
    step. But it does not do so in most steps, unless the reference's own rounding does too.
    """
    if _rounds_alike(steps) or not any(ranks[0].traits.has_kinks for ranks in steps):
        return []
    small = [
        at
        for at in judged
        if not at.is_right
        and not _has_clear_cause(at)
        and at.overall(at.script) <= LARGEST_EXCUSED
        and at.from_exact.max() <= 5 * LARGEST_EXCUSED
    ]
    are_common = any(at.overall(at.rounded) > 3e-5 for at in judged)
    return small if are_common or len(small) < max(4, 0.75 * len(judged)) else []


def _qualified(finding: Finding, at: StepDistances, ranks: list[Step], reading: Reading) -> Finding:
    """Turns a finding into a doubt if the fault may lie in what was assumed of the script."""
    traits = at.step.traits
    if forward_differs(ranks) and traits.draws_random_numbers:
        return _doubt(
            finding,
            "The reference could not repeat the random numbers that the model draws. Turn that "
            "randomness off, or draw it outside the model.",
        )
    is_plain = not (traits.is_sharded or traits.is_compiled)
    if forward_differs(ranks) and is_plain and not traits.steps_under_autocast:
        return _doubt(
            finding,
            "The model gives another loss when it is called again just before the optimizer's "
            "step. Keep its weights as they are until then, and its state in buffers. To log the "
            "loss over all ranks, reduce a copy of it.",
        )
    if finding.pattern == "CONSTANT_RATIO" and not reading.is_as_written:
        main = reading.parts(list(at.weights))[0][0].term
        if not main.knows_count and not meaning_of_ratio(at.ratio(), ranks):
            return _doubt(
                finding, f"It cannot be seen what {main.description} is a sum over. {_COUNTED_LINE}"
            )
    return finding


def _unseen_loss(verdict: GradientVerdict) -> Finding | None:
    """Returns a doubt if the whole batch's loss cannot be put together from the micro-batches'."""
    for at in verdict.steps if not verdict.reading.is_as_written else []:
        if not at.weights:
            continue
        main = verdict.reading.parts(list(at.weights))[0][0]
        if main.term.kind == "opaque":
            reason = f"It cannot be seen whether {main.term.description} is a mean. {_COUNTED_LINE}"
        elif line := main.micro_batch.relates_samples:
            reason = (
                f"The loss relates samples to one another at {line}, so that of the whole batch "
                "does not follow from the micro-batches'. Check it with one micro-batch in all."
            )
        else:
            continue
        return Finding(reason, False, at.number, "LOSS", "", "")
    return None


def _assumptions(verdict: GradientVerdict, steps: list[list[Step]]) -> list[str]:
    reading, at = verdict.reading, verdict.steps[0]
    notes = []
    if reading.is_as_written:
        notes.append("A step has one backward, so its loss is taken as the script wrote it.")
    elif at.weights:
        main, *others = reading.parts(list(at.weights))
        term = main[0].term
        unit = reading.count if reading.count in term.counts else next(iter(term.counts))
        if term.counts.get(unit.removeprefix("unmasked ")) == term.counts[unit]:
            unit = unit.removeprefix("unmasked ")
        how = "summed" if reading.count == "nothing" else f"averaged over a step's {unit}"
        factor = main[0].factor(reading.factor)
        times = f", times {factor:.6g}" if factor != 1 else ""
        notes.append(f"The loss is taken to be {term.description}, {how}{times}.")
        if others:
            terms = (
                f"{total_weight(part, at.weights):.4g} times {part[0].term.description}"
                for part in others
            )
            notes.append(
                "Its further terms keep their total weight, and stay apart for each micro-batch: "
                f"{listed(dict.fromkeys(terms))}."
            )
    if verdict.own_clip is not None:
        notes.append(f"The script seems to clip to a norm of {verdict.own_clip:g} by itself.")
    if any(ranks[0].traits.has_batch_norm for ranks in steps) and not reading.is_as_written:
        notes.append("Batch norm keeps the script's micro-batches.")
    return notes


def _without_warm_up(steps: list[list[Step]]) -> GradientVerdict | None:
    """A script may run a backward and clear its gradients before it trains, to test its memory."""
    usual = max((len(step.micro_batches) for ranks in steps[1:] for step in ranks), default=0)
    if not usual or len(steps[0][0].micro_batches) <= usual:
        return None
    first = [replace(step, micro_batches=step.micro_batches[-usual:]) for step in steps[0]]
    verdict = _best_reading([first, *steps[1:]])
    verdict.assumptions.append("Backward calls before the first step's are taken for a warm-up.")
    return verdict if verdict.steps[0].is_right else None


def _attacks(step: Step) -> list[MicroBatch]:
    """Returns the backward calls that seem to be made for the gradient of an input."""
    attacks = [batch for batch in step.micro_batches if batch.reaches_input]
    return attacks if len(attacks) < len(step.micro_batches) else []


def _without_attacks(steps: list[list[Step]]) -> GradientVerdict | None:
    """Adversarial training clears the gradients that its attacks leave in the weights."""
    if not _attacks(steps[0][0]):
        return None

    def without(step: Step) -> Step:
        return replace(step, micro_batches=[m for m in step.micro_batches if not m.reaches_input])

    verdict = _best_reading([list(map(without, ranks)) for ranks in steps])
    verdict.assumptions.append("Backward calls that give an input's gradient are left out.")
    return verdict if verdict.steps[0].is_right else None


def _dropped_forwards(steps: list[list[Step]]) -> Finding | None:
    lines = [[line for step in ranks for line in step.dropped_forwards] for ranks in steps]
    numbers = [number for number, dropped in enumerate(lines, 1) if dropped]
    if not numbers:
        return None
    dropped = lines[numbers[0] - 1]
    return Finding(
        "Some of its micro-batches never reach the gradient.",
        len(numbers) > 1,
        numbers[0],
        "GRADIENT",
        "",
        f"No backward follows {counted(len(dropped), 'call')} of the model at {dropped[0]}. Look "
        "for a `backward` after the loop over micro-batches, or a detached or skipped loss.",
        "UNEVEN_WEIGHTS",
    )


def judge_gradients(steps: list[list[Step]]) -> GradientVerdict:
    verdict = _without_warm_up(steps) or _without_attacks(steps) or _best_reading(steps)
    if _attacks(steps[0][0]) and any(p.micro_batch.reaches_input for p in verdict.steps[0].weights):
        verdict.warnings.append(
            "a backward that gives an input's gradient also adds to the weights' gradients; if it "
            "is an attack, call zero_grad after it"
        )
    verdict.assumptions += _assumptions(verdict, steps)
    verdict.findings += filter(None, [_dropped_forwards(steps)])
    if doubt := _unseen_loss(verdict):
        verdict.findings.append(doubt)
        return verdict
    judged = [at for at in verdict.steps if at.is_finite]
    if len(judged) < len(steps):
        number = next(at.number for at in verdict.steps if not at.is_finite)
        reason = "The gradient is not finite even in fp64. Look at the data and the learning rate."
        verdict.findings.append(Finding(reason, False, number, "GRADIENT", "", ""))

    wrong = [at for at in judged if not at.is_right]
    if verdict.steps[0].is_right and verdict.steps[0].weights:
        findings, warnings = judge_term_weights(verdict.reading, verdict.steps[0].weights)
        verdict.findings += findings
        verdict.warnings += warnings
    verdict.findings += filter(
        None, (find_added_means(at.number, list(at.weights)) for at in judged)
    )
    kinks = _kinks(judged, steps)
    faulty = [at for at in wrong if at not in kinks]
    for at in faulty:
        finding = _finding(at, steps, verdict.reading)
        if _has_clear_cause(at) or len(faulty) > 1:
            finding = _qualified(finding, at, steps[at.number - 1], verdict.reading)
        else:
            finding = _doubt(
                finding, "Only one step is off, which rounding can cause. Give more --steps."
            )
        verdict.findings.append(finding)
    if kinks:
        verdict.assumptions.append(
            f"In {counted(len(kinks), 'step')} it is off by up to "
            f"{max(at.overall(at.script) for at in kinks):.0e}, which is put down to rounding at a "
            "kink, such as ReLU's."
        )
    # A fault that lasts would have shown in the two steps that are known best.
    bounds = sorted(at.bound() for at in judged if at.is_right)
    verdict.smallest_visible_fault = max(bounds[:2], default=math.inf)
    return verdict
