"""Runs the eager model, and refuses what it does that a trace cannot hold."""

import contextlib
import numbers
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.modules import module as modules

from lockstep._export import functions, state
from lockstep._export.compare import (
    Batch,
    Forward,
    Outcome,
    another_batch,
    call,
    disturb_parameters,
    run_step,
)
from lockstep._export.refusal import (
    ExportError,
    describe_function,
    describe_module,
    describe_place,
    find_change,
)

HOOK_ADVICE = (
    "An archive cannot hold hooks on gradients, so remove it for the export. To scale or mask a "
    "gradient use an autograd.Function; to clip or to freeze use optimizer.clip_norm or "
    "optimizer.groups"
)


def refuse_hooks(model: torch.nn.Module) -> None:
    """Refuses the hooks that run in the backward. Forward hooks are traced like any other code."""
    tables: list[tuple[str, Any]] = [
        ("every module", modules._global_backward_hooks),
        ("every module", modules._global_backward_pre_hooks),
    ]
    for path, module in model.named_modules():
        owner = describe_module(path, module)
        tables += [(owner, module._backward_hooks), (owner, module._backward_pre_hooks)]
    for name, parameter in model.named_parameters():
        tables += [(name, parameter._backward_hooks), (name, parameter._post_accumulate_grad_hooks)]
    found = [
        f"{owner} has the hook {describe_function(hook)}"
        for owner, hooks in tables
        for hook in (hooks or {}).values()
    ]
    if found:
        more = f", and there are {len(found) - 10} more" if len(found) > 10 else ""
        raise ExportError(f"{'; '.join(found[:10])}{more}. {HOOK_ADVICE}")


def _leaves_of(loss: torch.Tensor) -> list[torch.Tensor]:
    """Lists the tensors in which a backward from `loss` would store a gradient."""
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return [node.variable for node in seen if hasattr(node, "variable")]


@dataclass
class EagerModel:
    """A model with its loss and an example. `start` is its state before any of these runs."""

    model: torch.nn.Module
    loss: object
    forward: Forward
    example: Batch
    start: state.Snapshot
    # The names of the containers that each step adds to.
    growing: list[str] = field(default_factory=list)

    def step(self) -> Outcome:
        return run_step(self.model, self.forward, self.example)

    def run_steps(self) -> list[Outcome]:
        """Returns the outcomes of two steps on the example with no update, and of a later step."""
        first = self._first_step()
        refuse_hooks(self.model)
        self._refuse_written_parameters()
        if not first.gradients:
            raise ExportError(
                "the loss gives a gradient to none of the model's parameters, so nothing would "
                "train; look for detach, no_grad and requires_grad=False on its path"
            )
        if not first.loss.isfinite():
            warnings.warn(
                f"the example's loss is {first.loss.item()}, so it is no check of the archive",
                stacklevel=4,
            )
        # The first step may fill caches and import modules, so only the second must change nothing.
        watched = self._python_state()
        before = {name: read() for name, read in watched.items()}
        lengths = state.lengths(self.model, self.loss)
        outcomes = [first, self.step()]
        for name, read in watched.items():
            if read() != before[name]:
                self._refuse_python_state(name, read)
        self.growing = state.grow_further(lengths)
        # The made-up batch may break a rule of the model's data, and then it proves nothing.
        with contextlib.suppress(Exception):
            if (later := self.later_step(self.forward)).loss.isfinite():
                outcomes.append(later)
        self.start.restore()
        with functions.checking(self.model):
            self._refuse_stray_parameters(call(self.forward, self.example))
        self.start.restore()
        return outcomes

    def later_step(self, forward: Forward) -> Outcome:
        """Runs a step with other weights and data, so that state from earlier ones shows."""
        disturb_parameters(self.model)
        return run_step(self.model, forward, another_batch(self.example))

    def describe_kept_state(self) -> str:
        """Names the first line that keeps a value outside the buffers, or returns ""."""

        def read() -> dict[str, object]:
            buffers = dict(self.model.named_buffers())
            return {
                name: repr(value) if isinstance(value, numbers.Number) else id(value)
                for name, value in state.walk(self.model, self.loss)
                if isinstance(value, numbers.Number | torch.Tensor) and name not in buffers
            }

        self.start.restore()
        before = read()
        place = find_change(self.model, self.step, read)
        kept = [name for name, value in read().items() if before.get(name) != value]
        return f"{place}, keeps {kept[0]} for later steps" if kept else ""

    def _first_step(self) -> Outcome:
        try:
            return self.step()
        except ExportError:
            raise
        except Exception as error:
            # Data files often have narrow integers, and PyTorch's losses take only int64.
            narrow = (torch.int16, torch.int32)
            wide = {name: x.long() for name, x in self.example.items() if x.dtype in narrow}
            if wide:
                self.start.restore()
                self.example = {**self.example, **wide}
                return self._first_step()
            stack = reversed(list(traceback.walk_tb(error.__traceback__)))
            raise ExportError(
                f"{describe_place(self.model, stack)}, fails on the example in PyTorch itself: "
                f"{error}"
            ) from error

    def _refuse_written_parameters(self) -> None:
        for saved in self.start.tensors:
            if isinstance(saved.tensor, torch.nn.Parameter) and saved.has_changed():
                self.start.restore()
                raise ExportError(
                    f"{find_change(self.model, self.step, saved.has_changed)}, writes to the "
                    f"parameter {saved.name}, which only the optimizer may do. Compute with a "
                    "changed copy, or make it a buffer"
                )

    def _refuse_stray_parameters(self, loss: torch.Tensor) -> None:
        """Refuses tensors that get a gradient in PyTorch, and would be constants in the archive."""
        own = {id(parameter) for parameter in self.model.parameters()}
        names = {id(saved.tensor): saved.name for saved in self.start.tensors}
        # A leaf that the forward has only just made has neither a name nor a gradient.
        strays = sorted(
            names.get(id(leaf), f"one of the shape {tuple(leaf.shape)}")
            for leaf in _leaves_of(loss)
            if id(leaf) not in own and (id(leaf) in names or leaf.grad is not None)
        )
        if strays:
            raise ExportError(
                "these tensors get a gradient but are not among the model's parameters, so they "
                f"would never train: {', '.join(strays[:10])}. Make each an nn.Parameter of the "
                "model (keep modules in an nn.ModuleList), or set its requires_grad to False"
            )

    def _python_state(self) -> dict[str, Callable[[], object]]:
        """Returns a reader of each generator's state, and one of all numbers under the name ""."""

        def all_numbers() -> dict[str, str]:
            found = state.walk(self.model, self.loss)
            return {name: text for name, value in found if (text := state.as_numbers(value))}

        readers: dict[str, Callable[[], object]] = {
            name: lambda generator=generator: state.frozen(generator)  # type: ignore[misc]
            for name, generator in state.generators(self.model, self.loss).items()
        }
        known = all_numbers().keys()
        # A list of logged values grows, but no number in it changes.
        readers[""] = lambda: {name: text for name, text in all_numbers().items() if name in known}
        return readers

    def _refuse_python_state(self, name: str, read: Callable[[], Any]) -> None:
        before = read()
        place = find_change(self.model, self.step, read)
        if name:
            raise ExportError(
                f"{place}, draws from {name}, and a trace would keep one draw for all steps. Draw "
                "with torch.rand, randn or randint, and choose with torch.where"
            )
        changed = next((key for key, text in read().items() if before.get(key) != text), "it holds")
        raise ExportError(
            f"{place}, changes the Python number {changed} in each step, and a trace "
            "would keep its first value. Make it a buffer and update that in place, or remove it"
        )
