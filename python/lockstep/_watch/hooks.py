"""Connects the watcher to the functions of PyTorch that every training script calls."""

import contextlib
import functools
import inspect
import math
import traceback
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from lockstep._errors import summary
from lockstep._watch.observe import UpdateObserver
from lockstep._watch.patching import is_a, when_imported, wrap
from lockstep._watch.plain import note_first_numbers
from lockstep._watch.records import Obstacle
from lockstep._watch.reference import Backward
from lockstep._watch.settings import Settings
from lockstep._watch.tape import Tape
from lockstep._watch.watcher import Watcher
from lockstep._watch.wrappers import is_redirected

# A script may try a few backward calls, such as to find a batch size, before it has an optimizer.
_MOST_EARLY_BACKWARDS = 100

_uncompiled: Callable[[Any], Any] = torch._disable_dynamo


class _Hooks:
    def __init__(self, settings: Settings) -> None:
        self._tape = Tape()
        self._watcher = Watcher(settings, self._tape)
        self._is_in_backward = False
        self._early_backwards = 0
        # The optimizers whose steps are under way. One optimizer may wrap another.
        self._optimizers: list[Any] = []
        self._observer: UpdateObserver | None = None

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        """The context of our own work. An error in it ends the run, and is not the script's."""
        try:
            with self._tape.paused(), torch.no_grad():
                yield
        except Obstacle as obstacle:
            self._watcher.end(str(obstacle))
        except Exception as error:
            traceback.print_exc()
            self._watcher.end(
                "The reference, which is the script's model without wrappers and in fp64, "
                f"failed: {type(error).__name__}: {summary(error)}",
                is_crash=True,
            )

    def make_optimizer(self, original: Any, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        if not self._tape.is_paused:
            self._tape.start()

    def call_module(self, original: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or self._tape.is_paused:
            return original(module, *args, **kwargs)
        return self._call_outermost_module(original, module, args, kwargs)

    @_uncompiled
    def _call_outermost_module(self, original: Any, module: Any, args: Any, kwargs: Any) -> Any:
        if next(module.parameters(), None) is None or is_redirected(module):
            return original(module, *args, **kwargs)
        if not torch.is_grad_enabled():
            with self._tape.paused():
                return original(module, *args, **kwargs)
        return self._tape.record(module, functools.partial(original, module), args, kwargs)

    def apply_function(self, original: Any, kind: type, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or self._tape.is_paused or not torch.is_grad_enabled():
            return original(kind, *args, **kwargs)
        return self._tape.record_function(kind, functools.partial(original, kind), args, kwargs)

    @_uncompiled
    def backward(
        self, original: Any, tensors: Any, grad_tensors: Any = None, *a: Any, **k: Any
    ) -> Any:
        if not self._tape.is_started:
            self._early_backwards += 1
            if self._early_backwards > _MOST_EARLY_BACKWARDS:
                self._watcher.end(
                    "The script has no torch.optim.Optimizer. Update the weights with one."
                )
        if self._tape.is_paused or not self._tape.is_started:
            return original(tensors, grad_tensors, *a, **k)
        with self._watching():
            self._watcher.before_backward()
            losses = [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)
            if len(losses) != 1 or losses[0].numel() != 1 or grad_tensors is not None:
                raise Obstacle(
                    "The script calls backward on something else than one loss, as a pipeline's "
                    "stage does. Check it without the pipeline, or call `loss.backward()`."
                )
            value = losses[0].full_tensor() if is_a(losses[0], "DTensor") else losses[0]
            backward = Backward.of(self._tape.operand(losses[0]), float(value.detach()))
        self._is_in_backward = True
        try:
            with self._tape.paused():
                original(tensors, grad_tensors, *a, **k)
        finally:
            self._is_in_backward = False
        with self._watching():
            self._watcher.after_backward(backward)
        return None

    @_uncompiled
    def clip(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if self._tape.is_paused:
            return original(*args, **kwargs)
        bound = inspect.signature(original).bind(*args, **kwargs)
        bound.apply_defaults()
        given = bound.arguments
        is_iterator = isinstance(given.get("parameters"), Iterator)
        if "self" in given:
            tensors = list(given["self"].parameters())
        else:
            tensors = given["parameters"]
            tensors = [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)
            given["parameters"] = tensors
        limit = float(given["max_norm" if "max_norm" in given else "clip_value"])
        order = float(given.get("norm_type", 2)) if "max_norm" in given else None
        if limit != math.inf:
            with self._watching():
                self._watcher.before_clip(tensors, limit, order, is_iterator)
        with self._tape.paused():
            return original(*bound.args, **bound.kwargs)

    def scale_loss(self, original: Any, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        self._watcher.loss_scale = scaler.get_scale()
        return original(scaler, *args, **kwargs)

    def update_scale(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self._watcher.skip_step()
        return original(*args, **kwargs)

    @_uncompiled
    def before_step(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        self._optimizers.append(optimizer)
        if len(self._optimizers) > 1:
            return None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            self._before_update(optimizer)
            return None

        def closure_then_update() -> Any:
            if self._observer is not None:
                self._watcher.end(
                    f"{type(optimizer).__name__} takes several gradients in one step. Check the "
                    "script with an optimizer that takes one."
                )
            loss = closure()
            self._before_update(optimizer)
            return loss

        return args[:1], kwargs | {"closure": closure_then_update}

    def _before_update(self, optimizer: Any) -> None:
        with self._watching():
            if self._is_in_backward:
                raise Obstacle(
                    "The optimizer steps within the backward, so no whole gradient ever exists. "
                    "Check the script with a step after the backward."
                )
            self._observer = self._watcher.before_update(optimizer)

    @_uncompiled
    def after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        self._optimizers.pop()
        if not self._optimizers and self._observer is not None:
            observer, self._observer = self._observer, None
            with self._watching():
                self._watcher.after_update(observer)


def install_hooks(settings: Settings) -> None:
    hooks = _Hooks(settings)
    wrap(torch.optim.Optimizer, "__init__", hooks.make_optimizer)
    wrap(torch.nn.Module, "__call__", hooks.call_module)
    wrap(torch.autograd, "backward", hooks.backward)
    torch.nn.modules.module.register_module_module_registration_hook(note_first_numbers)
    register_optimizer_step_pre_hook(hooks.before_step)
    register_optimizer_step_post_hook(hooks.after_step)

    apply = vars(torch.autograd.Function)["apply"].__func__
    torch.autograd.Function.apply = classmethod(
        functools.wraps(apply)(lambda *args, **kwargs: hooks.apply_function(apply, *args, **kwargs))
    )

    for name in ("clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_"):
        wrap(torch.nn.utils, name, hooks.clip)
        if hasattr(torch.nn.utils.clip_grad, name):
            setattr(torch.nn.utils.clip_grad, name, getattr(torch.nn.utils, name))

    def watch_scaler(scaler: type) -> None:
        wrap(scaler, "scale", hooks.scale_loss)
        wrap(scaler, "update", hooks.update_scale)

    def watch_fsdp(fsdp: ModuleType) -> None:
        wrap(fsdp.FullyShardedDataParallel, "clip_grad_norm_", hooks.clip)

    watch_scaler(torch.amp.GradScaler)
    when_imported("torch.distributed.fsdp", watch_fsdp)
    when_imported(
        "torch.distributed.fsdp.sharded_grad_scaler",
        lambda module: watch_scaler(module.ShardedGradScaler),
    )
