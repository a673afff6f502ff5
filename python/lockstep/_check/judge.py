"""Judges one run of a script."""

from dataclasses import dataclass, field

from lockstep._check.clipping import find_wrong_clipping
from lockstep._check.finding import Finding
from lockstep._check.gradients import LARGEST_EXCUSED, GradientVerdict, judge_gradients
from lockstep._check.recipe import Recipe, find_other_recipe
from lockstep._check.replicas import find_unequal_replicas
from lockstep._check.updates import judge_updates
from lockstep._watch.records import Step


@dataclass
class Judgement:
    steps: list[list[Step]]
    gradients: GradientVerdict | None = None
    findings: list[Finding] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def first(self) -> Finding | None:
        """The first fault, or else the first doubt."""
        return min(self.findings, key=Finding.order, default=None)

    @property
    def verdict(self) -> str:
        first = self.first
        return "EQUIVALENT" if first is None else "DIVERGED" if first.is_certain else "INCONCLUSIVE"


def doubt(reason: str) -> Finding:
    """Returns a reason for INCONCLUSIVE that concerns no step or tensor."""
    return Finding(reason, False, 0, "INITIAL_STATE", "", "")


def _repeated_samples(steps: list[list[Step]]) -> list[str]:
    batches = [[tuple(m.digest for m in step.micro_batches) for step in ranks] for ranks in steps]
    is_repeated = all(len(ranks) > 1 and len(set(ranks)) == 1 for ranks in batches)
    if is_repeated and not steps[0][0].traits.is_tensor_parallel:
        return ["all ranks train on the same samples; is a DistributedSampler missing?"]
    return []


def _idle_divisor(gradients: GradientVerdict) -> list[str]:
    """A script that steps after every micro-batch may have meant to accumulate them."""
    pieces = list(gradients.steps[0].weights)
    if not gradients.reading.is_as_written or len(pieces) != 1 or pieces[0].term.kind != "mean":
        return []
    divisor = abs(pieces[0].factor("fractions") / pieces[0].written_weight)
    if divisor < 1.5:
        return []
    return [f"the loss is divided by {divisor:.3g}, but a step has one micro-batch; is that meant?"]


def judge(steps: list[list[Step]], recipe: Recipe | None) -> Judgement:
    if any(step.names != ranks[0].names for ranks in steps for step in ranks):
        reason = (
            "Its ranks train different parameters, as with a pipeline or with experts on ranks of "
            "their own. Check it without that axis."
        )
        return Judgement(steps, findings=[doubt(reason)])
    gradients, updates = judge_gradients(steps), judge_updates(steps)
    # Of two findings in one step and phase, the one that comes first here says more.
    findings = [find_unequal_replicas(steps), *gradients.findings, find_wrong_clipping(steps)]
    if recipe is not None:
        findings += find_other_recipe(steps, recipe, gradients.own_clip)
    judgement = Judgement(
        steps,
        gradients,
        [*filter(None, findings), *updates.findings],
        gradients.assumptions + (updates.assumptions if recipe is None else []),
        gradients.warnings + _repeated_samples(steps) + _idle_divisor(gradients),
    )
    if not judgement.findings and gradients.smallest_visible_fault > LARGEST_EXCUSED:
        reason = (
            "Rounding is so large here that it could hide a fault of "
            f"{LARGEST_EXCUSED:.0%}. Try more --steps, trained weights, or the model in fp64."
        )
        judgement.findings.append(doubt(reason))
    return judgement
