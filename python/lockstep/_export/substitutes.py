"""Replaces code that torch.export would lose or fail on by code that trains the same."""

import builtins
import contextlib
import math
import operator
import sys
from collections.abc import Hashable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.nn import _reduction
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only

from lockstep._export.refusal import is_users_file

_BUILTIN_LEN = len
_IS_AUTOCAST_ENABLED = torch.is_autocast_enabled
_COMPARISONS = {"lt": operator.lt, "le": operator.le, "gt": operator.gt, "ge": operator.ge}
_MAKERS_OF_MASKS = {*_COMPARISONS, "eq", "ne", "bool", "invert", "and", "or"}
_MAKERS_OF_MASKS |= {"view", "reshape", "flatten", "squeeze", "contiguous"}


def _name_of(func: Any) -> str:
    return str(getattr(func, "__name__", "")).removeprefix("__").removesuffix("__")


def _symbolic_len(value: Any, /) -> Any:
    """Python's `len` must return an int, which would fix the batch size."""
    if isinstance(value, torch.Tensor) and is_users_file(sys._getframe(1).f_code.co_filename):
        return value.shape[0]
    return _BUILTIN_LEN(value)


def _is_autocast_enabled(*device: Any) -> bool:
    """Transformers turns autocast off only where it is on, and a job may turn it on later."""
    return sys._getframe(1).f_code.co_name == "maybe_autocast" or _IS_AUTOCAST_ENABLED(*device)


def _enter_no_grad(inference: Any) -> None:
    inference.no_grad = torch.no_grad() if inference.mode else contextlib.nullcontext()
    inference.no_grad.__enter__()


@contextlib.contextmanager
def patching() -> Iterator[None]:
    """Replaces the functions that a TorchFunctionMode does not see."""
    with (
        mock.patch.object(builtins, "len", _symbolic_len),
        mock.patch.object(torch, "is_autocast_enabled", _is_autocast_enabled),
        # A trace records no_grad, but not inference_mode.
        mock.patch.multiple(
            torch.inference_mode,
            __enter__=_enter_no_grad,
            __exit__=lambda inference, *error: inference.no_grad.__exit__(*error),
        ),
        # A distribution checks its arguments with Python branches on their values.
        mock.patch.object(torch.distributions.Distribution, "_validate_args", False),
    ):
        yield


def _reduced(losses: torch.Tensor, reduction: str) -> torch.Tensor:
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.mean()


def _cross_entropy_of_probabilities(
    logits: torch.Tensor, target: torch.Tensor, **options: Any
) -> torch.Tensor:
    """Replaces F.cross_entropy, which for soft targets reads the batch size as a constant."""
    classes = 0 if logits.dim() == 1 else 1
    if smoothing := options["label_smoothing"]:
        target = target * (1 - smoothing) + smoothing / logits.shape[classes]
    # Autocast runs the original in fp32, and this gives the same.
    wide = torch.promote_types(logits.dtype, target.dtype)
    products = logits.log_softmax(classes, dtype=wide) * target
    if options["weight"] is not None:
        products = products * options["weight"].view(-1, *[1] * (logits.dim() - 1 - classes))
    reduction = options["reduction"]
    if options["size_average"] is not None or options["reduce"] is not None:
        reduction = _reduction.legacy_get_string(options["size_average"], options["reduce"])
    return _reduced(-products.sum(classes), reduction)


def _gaussian_nll(
    mean: torch.Tensor, target: torch.Tensor, variance: Any, **options: Any
) -> torch.Tensor:
    """Replaces F.gaussian_nll_loss, which checks the variance's sign with a Python branch."""
    if not isinstance(variance, torch.Tensor):
        variance = torch.full_like(mean, variance)
    if variance.dim() < mean.dim():
        variance = variance[..., None]
    # The lower bound changes the value, and lets the gradient through.
    variance = variance.detach().clamp(min=options["eps"]) + (variance - variance.detach())
    constant = math.log(2 * math.pi) if options["full"] else 0
    losses = (variance.log() + (mean - target).square() / variance + constant) / 2
    return _reduced(losses, options["reduction"])


class _EqualMasks:
    """Notices that two masks are equal, as in `logits[y != -100], y[y != -100]`.

    A trace knows that two selections have the same size only if one tensor made both.
    """

    def __init__(self) -> None:
        # By id: a tensor, its version when it was made, and the expression that made it.
        self._made: dict[int, tuple[torch.Tensor, int, Hashable]] = {}
        self._first: dict[Hashable, torch.Tensor] = {}

    def _expression(self, value: Any) -> Hashable:
        if not isinstance(value, torch.Tensor):
            return repr(value)
        _, version, expression = self._made.setdefault(id(value), (value, -1, None))
        return expression if version == value._version else (id(value), value._version)

    def note(self, func: Any, args: Any, result: Any) -> None:
        if _name_of(func) in _MAKERS_OF_MASKS and isinstance(result, torch.Tensor):
            expression = (func, *map(self._expression, args))
            self._made.setdefault(id(result), (result, result._version, expression))

    def first_like(self, mask: torch.Tensor) -> torch.Tensor:
        if mask.dtype != torch.bool:
            return mask
        expression = self._expression(mask)
        first = self._first.setdefault(expression, mask)
        return first if self._expression(first) == expression else mask


class Substitutes:
    """Runs each PyTorch function that the model calls in one trace, or a substitute for it."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._trained = {id(p) for p in model.parameters() if p.requires_grad}
        self._masks = _EqualMasks()
        # By id, the results of torch.rand with one element, and the comparisons of those that have
        # only one possible outcome. The tensors are kept, so that their ids stay theirs.
        self._draws: dict[int, torch.Tensor] = {}
        self._certain: dict[int, tuple[torch.Tensor, bool]] = {}

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is torch.Tensor.__bool__ and id(args[0]) in self._certain:
            return self._certain[id(args[0])][1]
        # A trace loses track of the tensor that `.data` returns.
        if func == torch.Tensor.data.__get__:
            func = torch.Tensor.detach
        elif func is F.cross_entropy and args[1].is_floating_point():
            func = _cross_entropy_of_probabilities
        elif func is F.gaussian_nll_loss:
            func = _gaussian_nll
        elif func is torch.Tensor.__getitem__ and isinstance(args[1], torch.Tensor):
            args = args[0], self._masks.first_like(args[1])
        if not self._is_about_requires_grad(func):
            args, kwargs = tree_map_only(torch.Tensor, self._detached_if_frozen, (args, kwargs))
        result = func(*args, **kwargs)
        if not kwargs:
            self._masks.note(func, args, result)
        self._follow_draws(func, args, result)
        return result

    @staticmethod
    def _is_about_requires_grad(func: Any) -> bool:
        return func in (torch.Tensor.requires_grad_, torch.Tensor.requires_grad.__set__)

    def _detached_if_frozen(self, tensor: torch.Tensor) -> torch.Tensor:
        """A trace does not record that a parameter is frozen for a part of the forward."""
        is_frozen = id(tensor) in self._trained and not tensor.requires_grad
        return tensor.detach() if is_frozen else tensor

    def _follow_draws(self, func: Any, args: Any, result: Any) -> None:
        """Decides a test such as `torch.rand([]) < 0`, with which layer drop is switched off."""
        if func is torch.rand and all(isinstance(size, int) and size == 1 for size in result.shape):
            self._draws[id(result)] = result
        compare = _COMPARISONS.get(_name_of(func))
        if compare and id(args[0]) in self._draws:
            bound = args[-1]
            if isinstance(bound, int | float) and not 0 < bound < 1:
                self._certain[id(result)] = result, compare(0.5, bound)
