"""Holds a script to the optimizer, the schedule and the batch size of a job."""

import math
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from lockstep._check.finding import Finding
from lockstep._check.updates import first_wrong_update, has_known_rule
from lockstep._errors import PreparationError
from lockstep._watch.records import Step, Update

_REASON = "It does not follow the job's recipe."


@dataclass
class Recipe:
    # The job's `optimizer` with its defaults, as JSON.
    optimizer: dict[str, Any]
    # The scheduled learning rate of each step.
    rates: list[float]
    batch_size: int | None
    # Whether the job adapts the model, so that its own weights are frozen.
    has_lora: bool


def _matches(glob: str, names: list[str]) -> bool:
    """PEFT and Lightning put names before the model's own, so the end of a name is enough."""
    return any(fnmatchcase(name, glob) or fnmatchcase(name, f"*.{glob}") for name in names)


class _Expectations:
    def __init__(self, recipe: Recipe, first: Step) -> None:
        self._recipe = recipe
        self._groups: dict[str, dict[str, Any]] = {}
        names = {name: [name, *aliases] for name, aliases in first.aliases.items()}
        for number, group in enumerate(recipe.optimizer.get("groups", [])):
            for glob in group["match"]:
                matched = [name for name, all_names in names.items() if _matches(glob, all_names)]
                if not matched:
                    raise PreparationError(
                        f"optimizer.groups[{number}].match: {glob} matches no parameter of the "
                        f"script; a glob covers the end of a name, such as {next(iter(names))}"
                    )
                self._groups = dict.fromkeys(matched, group) | self._groups

    def is_trained(self, number: int, name: str) -> bool | None:
        """Returns nothing if the job leaves it to the script."""
        group = self._groups.get(name, {})
        if number <= group.get("frozen_steps", 0):
            return False
        return not group["frozen"] if "frozen" in group else None if self._recipe.has_lora else True

    def rule(self, number: int, name: str, update: Update) -> tuple[str, dict[str, Any]]:
        optimizer, group = self._recipe.optimizer, self._groups.get(name, {})
        if "adamw" in optimizer:
            kind, settings = "AdamW", {"amsgrad": False} | optimizer["adamw"]
        else:
            defaults = {"momentum": 0, "dampening": 0, "weight_decay": 0, "nesterov": False}
            kind, settings = "SGD", defaults | optimizer["sgd"]
        settings["lr"] = self._recipe.rates[number - 1] * group.get("lr_scale", 1)
        settings["weight_decay"] = group.get("weight_decay", settings["weight_decay"])
        return kind, settings


def _are_equal(one: Any, other: Any) -> bool:
    if isinstance(other, list):
        return len(one) == len(other) and all(map(_are_equal, one, other))
    return math.isclose(one, other, rel_tol=1e-6, abs_tol=1e-15)


def _text(value: Any) -> str:
    if isinstance(value, (list, tuple)):
        return f"({', '.join(map(_text, value))})"
    return str(value).lower() if isinstance(value, bool) else f"{value:.6g}"


def _other_setting(number: int, name: str, update: Update, expected: _Expectations) -> str | None:
    kind, wanted = expected.rule(number, name, update)
    given = update.changes[name].settings
    is_decoupled = given.get("decoupled_weight_decay") or not given.get("weight_decay")
    rule = "AdamW" if update.optimizer == "Adam" and is_decoupled else update.optimizer
    if has_known_rule(update) and rule != kind:
        return f"The script's optimizer is {update.optimizer}, and the job's is {kind}."
    for setting, value in wanted.items():
        if setting in given and not _are_equal(given[setting], value):
            advice = (
                " Look at how often the scheduler steps." if setting == "lr" and number > 1 else ""
            )
            return (
                f"The script's `{setting}` for this tensor is {_text(given[setting])}, and the "
                f"job's is {_text(value)}.{advice}"
            )
    return None


def _other_update(number: int, step: Step, expected: _Expectations) -> Finding | None:
    updates = {name: update for update in step.updates for name in update.changes}
    for name in step.weights:
        is_trained = expected.is_trained(number, name)
        if is_trained is None:
            is_trained = name in step.names
        explanation = None
        if name in updates and is_trained:
            explanation = _other_setting(number, name, updates[name], expected)
        elif name in updates:
            explanation = "The job freezes this tensor, but the script trains it."
        elif is_trained and name in step.names:
            explanation = "The job trains this tensor, but no optimizer of the script has it."
        elif is_trained:
            explanation = "The job trains this tensor, but the script freezes it."
        if explanation:
            return Finding(_REASON, True, number, "PARAMETER", name, explanation, "WRONG_UPDATE")
    return None


def _other_clip(
    number: int, step: Step, limit: float | None, own_clip: float | None
) -> Finding | None:
    clips = [clip for update in step.updates for clip in update.clips]
    trained = {name for update in step.updates for name in update.changes}
    if len(clips) > 1 or any(clip.order != 2 or not trained <= set(clip.names) for clip in clips):
        given = "clips in another way than by the L2 norm of all gradients"
    else:
        found = clips[0].limit if clips else own_clip
        norm = float(step.gradients.norms[2.0][:, 0].norm())
        # Clipping by hand shows only in a step that needs it.
        is_unneeded = found is None and limit is not None and norm <= limit
        if is_unneeded or math.isclose(found or 0, limit or 0, rel_tol=1e-3 if own_clip else 1e-6):
            return None
        given = "does not clip" if found is None else f"clips to a norm of {found:g}"
    wanted = "does not clip" if limit is None else f"clips to {limit:g}"
    explanation = f"The script {given}, and the job {wanted}."
    return Finding(_REASON, True, number, "NORM", "", explanation, "WRONG_CLIPPING")


def _other_batch(steps: list[list[Step]], batch_size: int) -> Finding | None:
    def samples(ranks: list[Step]) -> int:
        distinct = {tuple(m.digest for m in step.micro_batches): step for step in ranks}
        return sum(m.rows for step in distinct.values() for m in step.micro_batches)

    # The last step of an epoch may have fewer.
    sizes = list(map(samples, steps))
    if max(sizes) == batch_size:
        return None
    explanation = (
        f"A step has {max(sizes)} different samples over all ranks and micro-batches, and the "
        f"job's batch_size is {batch_size}. Look at the accumulation, and at whether each rank "
        "reads samples of its own."
    )
    step = sizes.index(max(sizes)) + 1
    return Finding(_REASON, True, step, "BATCH", "", explanation, "DIFFERENT_SAMPLES")


def find_other_recipe(
    steps: list[list[Step]], recipe: Recipe, own_clip: float | None
) -> list[Finding]:
    expected = _Expectations(recipe, steps[0][0])
    findings = [_other_batch(steps, recipe.batch_size) if recipe.batch_size else None]
    for number, (step, *_) in enumerate(steps, 1):
        findings.append(_other_clip(number, step, recipe.optimizer.get("clip_norm"), own_clip))
        findings.append(_other_update(number, step, expected))
    advice = "The settings are the job's, so look at the optimizer's own arithmetic and its state."
    findings.append(first_wrong_update(steps, expected.rule, _REASON, advice))
    return list(filter(None, findings))
