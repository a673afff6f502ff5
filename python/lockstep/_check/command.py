"""Carries out `lockstep check`, and gives its result as the messages of a comparison, in JSON."""

import dataclasses
import math
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from lockstep._check.as_it_is import PRECISIONS, add_own_run, traits_of, what_to_lift
from lockstep._check.finding import Finding, counted
from lockstep._check.judge import Judgement, doubt, judge
from lockstep._check.launch import Command, Run, install_watcher, launch
from lockstep._check.recipe import Recipe
from lockstep._check.updates import UPDATE_TOLERANCE
from lockstep._errors import PreparationError
from lockstep._watch.settings import Settings


class _ScriptFailed(Exception):
    pass


def _judged(run: Run, recipe: Recipe | None) -> Judgement:
    judgement = judge(run.steps, recipe) if run.steps else Judgement([])
    if run.obstacle:
        judgement.findings.append(doubt(run.obstacle))
    return judgement


def _run_lifted(
    command: Command, settings: Settings, own: Judgement, recipe: Recipe | None
) -> tuple[Judgement, str]:
    lifts = " and ".join(what_to_lift(own)) or "torch.compile, 16 bits and dropout"
    if any(traits.is_compiled for traits in traits_of(own)):
        lifts = lifts.replace(" and ", ", ") + " and torch.compile"
    print(f"lockstep: running the script again, with {lifts} lifted", file=sys.stderr)
    run = launch(command, dataclasses.replace(settings, lifts=True))
    lifted = _judged(run, recipe)
    if lifted.verdict != "DIVERGED" and (run.failure or not (run.steps or run.obstacle)):
        cause = f"With {lifts} lifted, the script {run.failure or 'took no step'}."
        if own.verdict == "EQUIVALENT" and what_to_lift(own) != ["dropout"]:
            own.findings.append(doubt(f"{cause} Check it with settings for fp32."))
            cause = ""
        return own, cause
    # Noise that is not dropout, such as a VAE's, is still drawn.
    if any(traits.draws_random_numbers for traits in traits_of(lifted)):
        lifts = lifts.replace("dropout", "any dropout")
    note = f"It was judged with {lifts} lifted."
    if own.steps:
        note += " " + add_own_run(lifted, own)
    return lifted, note


def _check(
    command: Command, settings: Settings, recipe: Recipe | None
) -> tuple[Judgement, Judgement, str]:
    """Returns the judgements of the script as it is and of the deciding run, and a note."""
    install_watcher(settings)
    run = launch(command, settings)
    own = _judged(run, recipe)
    if run.failure and (own.verdict != "DIVERGED" or what_to_lift(own)):
        raise _ScriptFailed(f"the command {run.failure}, after {counted(len(run.steps), 'step')}")
    if not run.steps and not run.obstacle:
        raise PreparationError(
            "the command ended, and no step of a torch.optim.Optimizer after a backward was seen "
            "on all of its ranks; if it does train, let its Python keep PYTHONPATH, which -I, -E "
            "and -S ignore, and for several hosts give a --dir that they share"
        )
    if what_to_lift(own) or (run.obstacle and run.lifting_may_help):
        return own, *_run_lifted(command, settings, own, recipe)
    return own, own, ""


def _finite(fields: dict[str, Any]) -> dict[str, Any]:
    """JSON has no infinity."""
    return {
        name: value
        for name, value in fields.items()
        if value is not None and (not isinstance(value, float) or math.isfinite(value))
    }


def _difference(finding: Finding) -> dict[str, Any]:
    fields = dataclasses.asdict(finding)
    return _finite({k: value for k, value in fields.items() if k not in ("reason", "is_certain")})


def _reason(judgement: Judgement, note: str, has_recipe: bool) -> str:
    if judgement.first is not None:
        is_of_gradients = judgement.first.phase == "GRADIENT" and judgement.first.rank is None
        sentences = [judgement.first.reason, note, *judgement.assumptions * is_of_gradients]
    else:
        assert judgement.gradients is not None
        sentences = [
            f"In {counted(len(judgement.steps), 'step')}, each update equals one from cleared "
            "gradients and one loss over all of the step's samples"
            f"{', by the recipe of the job' * has_recipe}. A fault would have shown from "
            f"{judgement.gradients.smallest_visible_fault:.0e} of a gradient, or "
            f"{UPDATE_TOLERANCE:.0e} of an update beyond the rounding of its weight.",
            note,
            *judgement.assumptions,
        ]
    return " ".join(filter(None, (sentence.strip() for sentence in sentences)))


def _results(judgement: Judgement) -> dict[str, Any]:
    """Returns the curves of both runs, and the table of the distances between them."""
    script, reference, columns = [], [], []
    for at in judgement.gradients.steps if judgement.gradients else []:
        ranks = judgement.steps[at.number - 1]
        changes = [change for update in at.step.updates for change in update.changes.values()]
        rate = changes[0].settings.get("lr") if changes else None
        both = {"step": at.number, "lr": rate if isinstance(rate, float) else None}
        loss = sum(m.loss for step in ranks for m in step.micro_batches) / len(ranks)
        norm = float(at.step.gradients.norms[2.0][at.rows, 0].norm())
        script.append(_finite(both | {"loss": loss, "grad_norm": norm}))
        loss = sum(weight * piece.term.total for piece, weight in at.weights.items())
        # The sketches give the ratio of two norms far better than either of them.
        norm = norm * float(at.exact.norm() / at.script.norm()) if norm else float(at.exact.norm())
        reference.append(_finite(both | {"loss": float(loss), "grad_norm": norm}))
        columns.append(dict(zip(at.names, at.from_exact.clamp(1e-18, 1e30).tolist(), strict=True)))
    rows = [
        {"phase": "GRADIENT", "tensor": name, "distances": [c.get(name, -1) for c in columns]}
        for name in reversed(dict.fromkeys(name for column in columns for name in column))
    ]
    return {
        "metrics": {"reference": {"metrics": reference}, "script": {"metrics": script}},
        "distances": {"steps": list(range(1, len(columns) + 1)), "rows": rows},
    }


def _job(
    own: Judgement, judgement: Judgement, reason: str, results: dict[str, Any]
) -> dict[str, Any]:
    steps = len(judgement.steps)
    runs: dict[str, dict[str, Any]] = {
        name: {"name": name, "state": "SUCCEEDED", "step": steps, "spec": {"steps": steps}}
        | ({"latest": listing["metrics"][-1]} if listing["metrics"] else {})
        for name, listing in results["metrics"].items()
    }
    runs["reference"]["recording"] = {"precision": "FP64"}
    script = runs["script"]
    script |= {"verdict": judgement.verdict, "verdict_reason": reason}
    for traits in traits_of(own)[:1] or traits_of(judgement)[:1]:
        script["recording"] = {"precision": PRECISIONS[traits.precision].upper()}
    first = judgement.first
    if first is not None and (first.step or first.tensor):
        script["first_difference"] = _difference(first)
    if first is None and judgement.gradients is not None:
        script["smallest_visible_fault"] = judgement.gradients.smallest_visible_fault
    return {
        "state": "SUCCEEDED",
        "verdict": judgement.verdict,
        "runs": list(runs.values()),
        "warnings": judgement.warnings,
    }


def answer_check(request: dict[str, Any]) -> dict[str, Any]:
    """The request is written, and the answer read, by client/check_command.cc."""
    # The way in which this Python was started may have changed some variables.
    variables = dict(os.environ) | request["variables"]
    environment = {name: value for name, value in variables.items() if value is not None}
    command = Command(request["command"], environment, request["timeout_seconds"])
    recipe = Recipe(**request["recipe"]) if "recipe" in request else None
    try:
        folder = tempfile.TemporaryDirectory(
            prefix="lockstep-check-", dir=request["folder"] or None
        )
    except OSError as error:
        raise PreparationError(f"--dir: {error}; name a folder that can be written") from error
    with folder:
        settings = Settings(Path(folder.name).resolve(), request["steps"], lifts=False)
        try:
            own, judgement, note = _check(command, settings, recipe)
        except _ScriptFailed as failure:
            return {"failure": str(failure)}
    if 0 < len(judgement.steps) < settings.steps and judgement.verdict == "EQUIVALENT":
        judgement.warnings.append(f"the script ended after {counted(len(judgement.steps), 'step')}")
    results = _results(judgement)
    reason = _reason(judgement, note, recipe is not None)
    return {"job": _job(own, judgement, reason, results)} | results
