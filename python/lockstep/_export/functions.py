"""Makes custom `autograd.Function`s and reentrant checkpoints traceable.

A trace holds only the forward of a Function, and autograd would then differentiate that. But a
backward B that is linear in the output's gradient is itself the derivative of a plain function: its
transpose T, which autograd can work out from B. So a call on x becomes

    forward(x).detach() + (T(x) - T(x).detach())

which has the value of the forward and the gradient of B, and consists of stock operators.
"""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.autograd.function import _SingleLevelFunction
from torch.utils.checkpoint import CheckpointFunction

from lockstep._export.compare import are_close
from lockstep._export.refusal import (
    ExportError,
    describe_function,
    describe_place,
    frames_from,
    is_users_file,
)


def _needs_gradient(value: object) -> bool:
    return isinstance(value, torch.Tensor) and bool(value.requires_grad)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


class _Context:
    """Stands in for the `ctx` that autograd gives to a Function."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple[Any, ...] = ()
        self.non_differentiable: tuple[Any, ...] = ()

    def save_for_backward(self, *tensors: Any) -> None:
        self.saved_tensors = tensors

    def mark_non_differentiable(self, *tensors: Any) -> None:
        self.non_differentiable = tensors

    def mark_dirty(self, *_: Any) -> None:
        """Does nothing, as the caller goes on with the tensors that the Function returns."""

    save_for_forward = set_materialize_grads = mark_dirty


def _backward_of(function: Any) -> Any:
    """Returns the backward without PyTorch's decorators, which would hide it from autograd."""
    is_vjp = function.backward is _SingleLevelFunction.backward
    return inspect.unwrap(
        function.vjp if is_vjp else function.backward,
        stop=lambda wrapper: is_users_file(wrapper.__code__.co_filename),
    )


class _Call:
    """One call of a Function. Making it runs the forward."""

    def __init__(self, function: Any, arguments: tuple[Any, ...]) -> None:
        self._function = function
        self._arguments = arguments
        self._context = _Context(tuple(map(_needs_gradient, arguments)))
        plain = tuple(a.detach() if _needs_gradient(a) else a for a in arguments)
        if function.setup_context is _SingleLevelFunction.setup_context:
            self.result = function.forward(self._context, *plain)
        else:
            self.result = function.forward(*plain)
            function.setup_context(self._context, plain, self.result)
        self._outputs = _as_tuple(self.result)
        self.differentiable = [
            index
            for index, output in enumerate(self._outputs)
            if isinstance(output, torch.Tensor)
            and (output.is_floating_point() or output.is_complex())
            and all(output is not other for other in self._context.non_differentiable)
        ]

    def gradients(self, make: Callable[[torch.Tensor], torch.Tensor]) -> list[torch.Tensor]:
        return [make(self._outputs[index].detach()) for index in self.differentiable]

    def backward(self, gradients: list[torch.Tensor]) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Returns each argument that gets a gradient, together with that."""
        given = [
            torch.zeros_like(o) if isinstance(o, torch.Tensor) else None for o in self._outputs
        ]
        for index, gradient in zip(self.differentiable, gradients, strict=True):
            given[index] = gradient.clone()
        results = _as_tuple(_backward_of(self._function)(self._context, *given))
        pairs = zip(self._arguments, results, strict=False)
        return [(x, result) for x, result in pairs if _needs_gradient(x) and result is not None]

    def traceable(self) -> Any:
        """Returns the forward's result, with the gradient of the backward."""
        gradients = self.gradients(lambda output: torch.zeros_like(output).requires_grad_())
        pairs = [(x, result) for x, result in self.backward(gradients) if result.requires_grad]
        outputs = [o.detach() if isinstance(o, torch.Tensor) else o for o in self._outputs]
        if pairs:
            # Autograd accepts a gradient of another dtype, or one that is not yet summed to size.
            points = [x.to(result.dtype).expand_as(result) for x, result in pairs]
            transposed = torch.autograd.grad(
                [result for _, result in pairs],
                gradients,
                points,
                create_graph=True,
                allow_unused=True,
            )
            for index, value in zip(self.differentiable, transposed, strict=True):
                if value is not None:
                    outputs[index] = outputs[index] + (value - value.detach())
        return tuple(outputs) if isinstance(self.result, tuple) else outputs[0]


def _is_linear(function: Any, arguments: tuple[Any, ...]) -> bool:
    """Compares the backward with that of the traceable form, on small and on large gradients."""

    def fresh() -> tuple[Any, ...]:
        return tuple(
            a.detach().clone().requires_grad_(a.requires_grad) if isinstance(a, torch.Tensor) else a
            for a in arguments
        )

    def draw(size: float, output: torch.Tensor) -> torch.Tensor:
        limits = torch.finfo(output.dtype)
        scale: float = min(max(size, limits.tiny), limits.max) ** 0.25
        return torch.randn_like(output) * scale

    for size in (0, 1, 1e36):
        leaves = fresh()
        call = _Call(function, leaves)
        gradients = call.gradients(functools.partial(draw, size))
        outputs = _as_tuple(call.traceable())
        for index, gradient in zip(call.differentiable, gradients, strict=True):
            if outputs[index].requires_grad:
                outputs[index].backward(gradient, retain_graph=True)
        for leaf, wanted in call.backward(gradients):
            found = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
            if not are_close(found, wanted.detach().sum_to_size(leaf.shape).to(leaf.dtype)):
                return False
    return True


def _checkpointed(run: Any, _preserves_rng: bool, *arguments: Any) -> Any:
    # If no argument needs a gradient, a reentrant checkpoint gives none to its parameters either.
    if any(map(_needs_gradient, arguments)):
        return run(*arguments)
    with torch.no_grad():
        return run(*arguments)


def _has_own_backward(function: Any, arguments: tuple[Any, ...]) -> bool:
    return (
        not function.__module__.startswith("torch.")
        and torch.is_grad_enabled()
        and any(map(_needs_gradient, arguments))
    )


@contextlib.contextmanager
def _intercepting(
    handle: Callable[[Any, tuple[Any, ...], Callable[[], Any]], Any],
) -> Iterator[None]:
    """Calls `handle(function, arguments, usual)` in place of each custom Function's `apply`.

    A reentrant checkpoint becomes a plain call.
    """

    def apply(function: Any, *arguments: Any, **named: Any) -> Any:
        def usual() -> Any:
            return super(_SingleLevelFunction, function).apply(*arguments, **named)

        if function is CheckpointFunction:
            return _checkpointed(*arguments)
        if _has_own_backward(function, arguments):
            return handle(function, arguments, usual)
        return usual()

    # Function.apply ends in this class, so a bound method that a model has kept is covered too.
    with mock.patch.object(_SingleLevelFunction, "apply", classmethod(apply), create=True):
        yield


def _refusal(model: torch.nn.Module, function: Any, problem: str) -> ExportError:
    return ExportError(
        f"{describe_place(model, frames_from(sys._getframe()))}, calls the autograd.Function "
        f"{function.__name__}, whose backward ({describe_function(_backward_of(function))}) "
        f"{problem}. An archive can hold a backward that is linear in the gradient and made of "
        "PyTorch's operators. To clip gradients use optimizer.clip_norm, and to recompute use "
        "torch.utils.checkpoint or the job's `recompute`"
    )


def checking(model: torch.nn.Module) -> contextlib.AbstractContextManager[None]:
    """In an eager run, refuses each Function whose traceable form has another gradient."""

    def handle(function: Any, arguments: tuple[Any, ...], usual: Callable[[], Any]) -> Any:
        try:
            is_linear = _is_linear(function, arguments)
        except ExportError:
            raise
        except Exception as error:
            raise _refusal(model, function, f"cannot be differentiated ({error})") from error
        if not is_linear:
            raise _refusal(model, function, "is not linear in the gradient")
        return usual()

    return _intercepting(handle)


def tracing() -> contextlib.AbstractContextManager[None]:
    """Gives each Function its traceable form, and runs a reentrant checkpoint as a plain call."""
    return _intercepting(lambda function, arguments, _: _Call(function, arguments).traceable())
