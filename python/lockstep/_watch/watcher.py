"""Follows a script through its steps, and writes a record of each.

A step is some calls of backward and then the steps of one or more optimizers.
"""

import contextlib
import json
import os
import signal
import sys
import threading
import time
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from lockstep._watch.observe import UpdateObserver, norm_of_own_gradients, observe_gradients
from lockstep._watch.records import Clip, Gradients, Obstacle, Step, Traits
from lockstep._watch.reference import Backward, compute_reference, narrowest
from lockstep._watch.settings import Settings
from lockstep._watch.surroundings import autocast_types
from lockstep._watch.tape import Parameter, Tape
from lockstep._watch.weight_store import WeightStore
from lockstep._watch.weights import Weights, outermost_modules
from lockstep._watch.widening import SIXTEEN_BITS
from lockstep._watch.wrappers import is_tensor_parallel

_MOST_MICRO_BATCHES = 4096
# The verdict on a 16-bit script comes from its lifted run, so its own run can be short.
_MOST_NARROW_STEPS = 4
# A network file system may show a change a minute late.
_MOST_SILENT_SECONDS = 120


def _rank_and_ranks() -> tuple[int, int]:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def _has_compiled() -> bool:
    utilities = sys.modules.get("torch._dynamo.utils")
    return utilities is not None and utilities.counters["stats"]["unique_graphs"] > 0


class Watcher:
    def __init__(self, settings: Settings, tape: Tape) -> None:
        self._tape = tape
        self.loss_scale = 1.0
        self._settings = settings
        self._steps = settings.steps
        self._store = WeightStore(settings.weights_folder)
        self._roots: list[torch.nn.Module] = []
        self._number = 0
        self._updated: set[str] = set()
        # The step whose backward calls are under way.
        self._backwards: list[Backward] = []
        self._norm_after_backward: float | None = None
        self._clips: list[Clip] = []
        self._stray_clips: list[Clip] = []
        # These are set from the first clip or update after a backward.
        self._weights: Weights | None = None
        self._gradients: Gradients | None = None
        self._step: Step | None = None

    def before_backward(self) -> None:
        if self._number == self._steps:
            self.end()
        if len(self._backwards) == _MOST_MICRO_BATCHES:
            raise Obstacle(
                f"The script calls backward over {_MOST_MICRO_BATCHES} times without a step of its "
                "optimizer. Accumulate fewer micro-batches."
            )
        self._stray_clips += self._clips
        self._clips, self._step, self._gradients = [], None, None

    def after_backward(self, backward: Backward) -> None:
        self._backwards.append(backward)
        if self._weights is not None and any(w.is_sharded for w in self._weights.all):
            self._norm_after_backward = norm_of_own_gradients(self._weights.trained())

    def skip_step(self) -> None:
        """Forgets the backward calls since the last update, as a GradScaler has dropped them."""
        self._backwards = []
        if self._step is None:
            self._tape.take_dropped_forwards([])
            self._clips, self._gradients = [], None

    def before_clip(
        self, tensors: list[torch.Tensor], limit: float, order: float | None, is_iterator: bool
    ) -> None:
        if self._backwards and self._gradients is None:
            self._observe_gradients(2.0 if order is None else order, 1.0)
        names = [weight.name for weight in self._weights.held_as(tensors)] if self._weights else []
        self._clips.append(Clip(names, limit, order, is_iterator and not tensors))

    def before_update(self, optimizer: Any) -> UpdateObserver | None:
        """Returns nothing if there is nothing to judge."""
        # A GradScaler leaves it to a fused optimizer to unscale the gradients and to skip a step.
        if bool(getattr(optimizer, "found_inf", False)):
            self.skip_step()
            return None
        scale = getattr(optimizer, "grad_scale", None)
        divisor = 1.0 if scale is None else float(scale)
        if self._backwards:
            if self._gradients is None:
                self._observe_gradients(2.0, divisor)
            self._begin_step()
        if self._step is None or self._weights is None:
            # A library may step with gradients of zero, so that the optimizer makes its state.
            tensors = (tensor for group in optimizer.param_groups for tensor in group["params"])
            if any(tensor.grad is not None and tensor.grad.any() for tensor in tensors):
                raise Obstacle(
                    "The optimizer gets gradients that no `backward` has made. Call "
                    "`loss.backward()` in place of `torch.autograd.grad`."
                )
            return None
        clips, self._clips = self._clips, []
        return UpdateObserver(optimizer, self._weights, clips, divisor, self._updated)

    def after_update(self, observer: UpdateObserver) -> None:
        assert self._step is not None
        step = self._step
        step.updates.append(observer.finish())
        self._updated |= step.updates[-1].changes.keys()
        file = self._settings.step_file(self._number, _rank_and_ranks()[0])
        if len(step.updates) == 1 and file.exists():
            raise Obstacle("The command starts more than one training. Check each on its own.")
        torch.save(step, draft := file.with_suffix(".draft"))
        draft.replace(file)
        # Otherwise a second optimizer may follow, and the step ends at the next backward.
        changed = {name for update in step.updates for name in update.changes}
        if self._number == self._steps and changed == set(step.names):
            self.end()

    def end(self, obstacle: str = "", is_crash: bool = False) -> NoReturn:
        """Tells `lockstep check` that this rank is done, and waits for it to stop the command."""
        rank, ranks = _rank_and_ranks()
        sys.stdout.flush()
        # Many scripts would answer this signal by saving a checkpoint.
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        file = self._settings.end_file(rank)
        draft = file.with_suffix(".ending")
        lifting_may_help = is_crash or _has_compiled()
        draft.write_text(json.dumps([ranks, obstacle, lifting_may_help]))
        draft.replace(file)
        seen, since = None, time.monotonic()
        with contextlib.suppress(OSError):
            while time.monotonic() - since < _MOST_SILENT_SECONDS:
                if (touched := self._settings.records_folder.stat().st_mtime) != seen:
                    seen, since = touched, time.monotonic()
                time.sleep(0.1)
        os._exit(1)

    def _find_weights(self) -> Weights:
        backwards = self._backwards
        loose = [o for b in backwards for o in b.operands() if isinstance(o, Parameter)]
        called = [model for backward in backwards for model in backward.models()]
        called += [parameter.owner[0] for parameter in loose if parameter.owner]
        known = {id(module) for root in self._roots for module in root.modules()}
        if any(id(module) not in known for module in called):
            self._roots = outermost_modules([*self._roots, *called])
        return Weights(self._roots, [p.tensor for p in loose if p.owner is None])

    def _observe_gradients(self, order: float, divisor: float) -> None:
        self._weights = self._find_weights()
        trained = self._weights.trained()
        self._gradients = observe_gradients(trained, order, divisor, self._norm_after_backward)

    def _begin_step(self) -> None:
        assert self._weights is not None
        assert self._gradients is not None
        weights, trained = self._weights, self._weights.trained()
        modules = [module for root in self._roots for module in root.modules()]
        traits = Traits(
            weights_type=narrowest(torch.float64, *(weight.held.dtype for weight in trained)),
            is_compiled=_has_compiled(),
            is_sharded=any(weight.is_sharded for weight in weights.all),
            is_tensor_parallel=any(map(is_tensor_parallel, modules)),
            steps_under_autocast=bool(autocast_types()),
        )
        samples = self._store.update(weights)
        micro_batches = [
            compute_reference(backward, self._store, weights, traits, self.loss_scale)
            for backward in self._backwards
        ]
        traits.precision = narrowest(traits.precision, traits.weights_type)
        if traits.precision in SIXTEEN_BITS and not self._settings.lifts and self._number == 0:
            self._steps = min(self._steps, _MOST_NARROW_STEPS)
        calls = [call for backward in self._backwards for call in backward.calls]
        self._step = Step(
            ranks=_rank_and_ranks()[1],
            names=[weight.name for weight in trained],
            sizes=[weight.shape.numel() for weight in trained],
            aliases={weight.name: weight.aliases for weight in weights.all},
            weights=samples,
            micro_batches=micro_batches,
            dropped_forwards=list(map(str, self._tape.take_dropped_forwards(calls))),
            gradients=self._gradients,
            traits=traits,
            loss_scale=self.loss_scale,
            stray_clips=self._stray_clips,
        )
        self._number += 1
        self._backwards, self._stray_clips = [], []
