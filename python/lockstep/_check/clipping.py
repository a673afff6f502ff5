"""Judges what becomes of the gradients between the first clip and the optimizer."""

import math
from dataclasses import replace

import torch

from lockstep._check.finding import MARGIN, Finding
from lockstep._watch.records import Clip, Step

_REASON = "Its gradients are right, but the optimizer does not get them clipped as one whole."


def _clipped(step: Step, clips: list[Clip]) -> tuple[torch.Tensor, float] | None:
    """Returns the gradients' samples after the clips, and the relative error of rounding in them.

    Returns nothing if a clip needs a norm that is not known.
    """
    samples = step.gradients.samples.clone()
    norms = {order: table.clone() for order, table in step.gradients.norms.items()}
    error = max(torch.finfo(step.traits.weights_type).eps, torch.finfo(torch.float32).eps)
    row_of = {name: row for row, name in enumerate(step.names)}
    for clip in clips:
        rows = [row_of[name] for name in clip.names if name in row_of]
        if clip.order is None:
            samples[rows] = samples[rows].clamp(-clip.limit, clip.limit)
            norms.clear()
        elif clip.order not in norms:
            return None
        elif rows:
            exact, rounded = norms[clip.order][rows].unbind(1)
            norm = float(torch.linalg.vector_norm(exact, clip.order))
            factor = min(1.0, clip.limit / (norm + 1e-6))
            if factor < 1:
                error += float((exact * (exact - rounded).abs()).sum() / exact.square().sum())
            for table in (samples, *norms.values()):
                table[rows] *= factor
    return samples, error


def _judge_step(number: int, step: Step, stray: list[Clip]) -> Finding | None:
    clips: list[Clip] = []
    for update in step.updates:
        clips += update.clips
        is_misplaced = not clips and bool(stray)
        is_exhausted = bool(clips) and all(clip.is_exhausted for clip in clips)
        meant = [replace(clip, names=step.names) for clip in clips[:1]] if is_exhausted else clips
        expected = _clipped(step, stray[:1] if is_misplaced else meant)
        if expected is None:
            reason = "It clips in several ways in a row, which cannot be followed. Keep one."
            return Finding(reason, False, number, "NORM", "", "")
        samples, error = expected
        for row, name in reversed(list(enumerate(step.names))):
            change = update.changes.get(name)
            if change is None:
                continue
            given = torch.zeros(1) if change.gradient is None else change.gradient
            size = float(samples[row].norm())
            apart = float((given - samples[row]).norm())
            # A tiny gradient in fp32 may be subnormal once it is clipped.
            if not math.isfinite(size) or apart <= MARGIN * error * size + 1e-30:
                continue
            explanation = (
                "The script calls a clip, but not between the step's last backward and the "
                "optimizer's step, where it would act. Move it there."
                if is_misplaced
                else "The clip gets a generator of parameters that is used up. Call "
                "`parameters()` again in each step, or keep a list."
                if is_exhausted
                else "They are not scaled by the limit over the norm of all of them. Look for code "
                "that changes the gradients after the clip, and for a norm of one rank's shards, "
                "as `torch.nn.utils.clip_grad_norm_` gives under FSDP1."
            )
            ratio, distance = (float(given.norm()) / size, apart / size) if size else (None, None)
            return Finding(
                _REASON, True, number, "NORM", name, explanation, "WRONG_CLIPPING", ratio, distance
            )
    return None


def find_wrong_clipping(steps: list[list[Step]]) -> Finding | None:
    firsts = [ranks[0] for ranks in steps]
    is_ever_placed = any(update.clips for step in firsts for update in step.updates)
    # A clip after the optimizer's step is first seen in the next step's record.
    stray = [] if is_ever_placed else [c for step in firsts for c in step.stray_clips if c.names]
    findings = (_judge_step(number, step, stray) for number, step in enumerate(firsts, 1))
    return next(filter(None, findings), None)
