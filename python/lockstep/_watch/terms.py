"""Splits a micro-batch's loss into its terms: the reductions over samples of which it is made.

What a script does to a term afterwards, such as dividing it by the number of micro-batches, is
what the check judges. So the reference takes the gradient of each term on its own.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.autograd.graph import GradientEdge
from torch.overrides import TorchFunctionMode

from lockstep._watch.nested import leaves, with_leaves
from lockstep._watch.surroundings import Origin

_MULTIPLICATIONS = ("mul", "mul_", "__mul__", "__rmul__", "__imul__", "multiply")
_DIVISIONS = ("div", "div_", "__truediv__", "__itruediv__", "__idiv__", "true_divide", "divide")
_PRODUCTS = ("matmul", "__matmul__", "mm", "cdist")


@dataclass(eq=False)
class Scalar:
    """A number on the way to the loss. If it has no inputs, it is a term."""

    edge: GradientEdge
    value: torch.Tensor
    name: str
    origin: Origin
    # The number of calls of a model that came before it, and the script's line that led to it.
    model_calls: int
    site: str
    inputs: list["Scalar"] = field(default_factory=list)
    kind: str = "opaque"
    knows_count: bool = False
    counts: dict[str, float] = field(default_factory=dict)
    # A Python number that multiplies or divides its input.
    number: float | None = None
    # A constant of any type, such as a tensor without a gradient, that multiplies its input.
    multiplier: float = 1.0
    feeds_samples: bool = False


def _count_targets(args: Any, kwargs: dict[str, Any]) -> dict[str, float]:
    scores, target = args[:2]
    if target.is_floating_point():
        return {"targets": scores.numel() / scores.shape[min(1, scores.dim() - 1)]}
    kept = target[target != kwargs.get("ignore_index", -100)]
    weight = kwargs.get("weight")
    return {
        "targets": float(len(kept) if weight is None else weight[kept].double().sum()),
        "unweighted targets": len(kept),
        "positions": target.numel(),
    }


def _count_elements(elements: torch.Tensor) -> dict[str, float]:
    vectors = elements.ne(0).any(-1) if elements.dim() > 1 else elements.ne(0)
    return {
        "unmasked elements": int(elements.count_nonzero()),
        "elements": elements.numel(),
        "unmasked vectors": int(vectors.sum()),
        "vectors": vectors.numel(),
    }


class TermFinder(TorchFunctionMode):
    """Watches the functions that the reference calls, inside the model and outside it."""

    def __init__(self, substitute: Callable[[torch.nn.Parameter], torch.Tensor]) -> None:
        """`substitute` replaces a parameter of the script's that code kept a reference to."""
        super().__init__()
        self.model_calls = 0
        # The recorded call that is being repeated, and whether that is a model's.
        self.origin, self.is_in_model = Origin("", 0), False
        # Where the script's loss compares the model's outputs for different samples, if it does.
        self.relates_samples: Origin | None = None
        self._substitute = substitute
        self._scalars: dict[tuple[Any, int], Scalar] = {}
        self._averaged_rows: dict[Any, int] = {}

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        args, kwargs = with_leaves((args, kwargs or {}), torch.nn.Parameter, self._substitute)
        name = getattr(function, "__name__", "")
        inputs = [t for _, t in leaves((args, kwargs), torch.Tensor) if t.grad_fn is not None]
        if not inputs or name == "__get__" or not torch.is_grad_enabled():
            return function(*args, **kwargs)
        scalars = [self.scalar_of(t) for t in inputs if t.dim() == 0 or self._is_known(t)]
        result = function(*args, **kwargs)
        if not isinstance(result, torch.Tensor) or result.grad_fn is None or self._is_known(result):
            return result
        is_small = result.numel() == 1 or name in ("stack", "cat")
        if len(scalars) == len(inputs) and is_small and name != "counted":
            made = self._add(result, name)
            made.inputs = scalars
            numbers = [arg for arg in args[:2] if type(arg) in (int, float)]
            made.number = numbers[0] if numbers and name in _MULTIPLICATIONS + _DIVISIONS else None
            if name in _MULTIPLICATIONS and len(inputs) == 1:
                constants = [arg for arg in args[:2] if arg is not inputs[0]]
                made.multiplier = float(constants[0]) if constants and result.numel() == 1 else 1.0
            return result
        for scalar in scalars:
            scalar.feeds_samples |= name != "counted"
        if result.dim() == 0:
            self._describe(self._add(result, name), function, args, kwargs)
        elif name == "mean" and kwargs.get("dim", args[-1]) in (0, (0,), [0]):
            self._averaged_rows[result.grad_fn] = len(inputs[0])
        elif name in _PRODUCTS and not self.is_in_model and self._is_square(inputs, result):
            self.relates_samples = self.origin
        return result

    @staticmethod
    def _is_square(inputs: list[torch.Tensor], result: torch.Tensor) -> bool:
        return len(inputs) == 2 and result.dim() == 2 and result.shape[0] == result.shape[1]

    def _is_known(self, tensor: torch.Tensor) -> bool:
        return (tensor.grad_fn, tensor.output_nr) in self._scalars

    def forget(self) -> None:
        self._scalars.clear()
        self._averaged_rows.clear()

    def scalar_of(self, tensor: torch.Tensor) -> Scalar:
        if self._is_known(tensor):
            return self._scalars[tensor.grad_fn, tensor.output_nr]
        return self._add(tensor, tensor.grad_fn.name().removesuffix("Backward"))

    def _add(self, tensor: torch.Tensor, name: str) -> Scalar:
        edge = GradientEdge(tensor.grad_fn, tensor.output_nr)
        origin = Origin.of_caller() if self.is_in_model else self.origin
        value = tensor.detach().clone()
        scalar = Scalar(edge, value, name, origin, self.model_calls, self.origin.text)
        self._scalars[tensor.grad_fn, tensor.output_nr] = scalar
        return scalar

    def _describe(self, term: Scalar, function: Any, args: Any, kwargs: dict[str, Any]) -> None:
        reduction = kwargs.get("reduction")
        first = args[0] if args else next(iter(kwargs.values()))
        if term.name == "counted":
            term.kind, term.knows_count, term.counts = "sum", True, {"declared": float(args[1])}
        elif term.name in ("cross_entropy", "nll_loss") and reduction in ("mean", "sum"):
            term.kind, term.knows_count = reduction, True
            term.counts = _count_targets(args, kwargs)
        elif reduction == "batchmean":
            term.kind, term.counts = "mean", {"samples": len(first)}
        elif reduction in ("mean", "sum"):
            with torch.no_grad():
                elements = function(*args, **kwargs | {"reduction": "none"})
            term.kind, term.counts = reduction, _count_elements(elements)
        elif term.name in ("mean", "sum") and first.grad_fn in self._averaged_rows:
            term.kind, term.counts = "mean", {"samples": self._averaged_rows[first.grad_fn]}
        elif term.name in ("mean", "sum"):
            term.kind, term.counts = term.name, _count_elements(first.detach())
        if term.kind == "mean":
            name = "elements" if "elements" in term.counts else next(iter(term.counts))
            term.knows_count, term.counts = True, {name: term.counts[name]}


def _is_whole(number: float) -> bool:
    return number == 0 or any(
        math.isclose(x, round(x)) for x in (number, 1 / number) if abs(x) >= 1
    )


@dataclass
class FoundTerm:
    scalar: Scalar
    # The derivative of the loss by the term.
    cotangent: torch.Tensor
    # As `records.Term.factors`.
    factors: dict[str, float]


def _terms_below(scalar: Scalar, found: dict[Scalar, list[Scalar]]) -> list[Scalar]:
    if scalar not in found:
        terms = [term for part in scalar.inputs for term in _terms_below(part, found)]
        found[scalar] = list(dict.fromkeys(terms)) or [scalar]
    return found[scalar]


def _paths(scalar: Scalar, above: list[Scalar], found: dict[Scalar, list[Scalar]]) -> None:
    """Finds, for each scalar, the way to it from the loss."""
    if scalar not in found:
        found[scalar] = above
        for part in scalar.inputs:
            _paths(part, [*above, scalar], found)


def _constant_factors(
    term: Scalar, path: list[Scalar], below: dict[Scalar, list[Scalar]]
) -> dict[str, float]:
    """Each of the products takes more of the Python numbers on the way for the user's recipe."""
    factors = {"own": 1.0, "spelled": 1.0, "line": 1.0, "fractions": 1.0}
    for scalar in path:
        if not scalar.number:
            continue
        divides = scalar.name in _DIVISIONS
        factor = 1 / scalar.number if divides else scalar.number
        is_average = scalar.number == len(below[scalar])
        is_spelled = scalar.origin.spells(scalar.number) and (is_average or not divides)
        is_own = is_spelled and not divides and scalar.origin == term.origin
        factors["own"] *= factor if is_own else 1
        factors["spelled"] *= factor if is_spelled else 1
        is_weight = factor > 1 and term.kind == "mean" and scalar.origin == term.origin
        factors["line"] *= factor if is_spelled or is_weight else 1
        factors["fractions"] *= factor if is_spelled or not _is_whole(factor) else 1
    return factors


def _last_join(path: list[Scalar], below: dict[Scalar, list[Scalar]]) -> Scalar | None:
    """Returns the last sum on the way that adds different parts of the loss."""
    for scalar in path:
        adds = len(scalar.inputs) > 1 or any(part.value.numel() > 1 for part in scalar.inputs)
        parts = {(term.name, term.origin, term.site) for term in below[scalar]}
        if adds and scalar.value.numel() == 1 and len(parts) > 1:
            return scalar
    return None


def find_terms(loss: Scalar) -> list[FoundTerm]:
    """Returns the terms of a loss, in an order that depends only on how the loss is written."""
    below: dict[Scalar, list[Scalar]] = {}
    terms = _terms_below(loss, below)
    if len(terms) > 1 and any(scalar.feeds_samples for scalar in below):
        # One term depends on another, so their gradients cannot be taken apart.
        loss.inputs, loss.kind = [], "opaque"
        return find_terms(loss)
    paths: dict[Scalar, list[Scalar]] = {}
    _paths(loss, [], paths)
    joins = {term: _last_join(paths[term], below) for term in terms}
    wanted = [*terms, *filter(None, set(joins.values()))]
    derivatives = torch.autograd.grad(
        [loss.edge],
        [scalar.edge for scalar in wanted],
        [torch.ones_like(loss.value)],
        retain_graph=True,
        allow_unused=True,
    )
    cotangents = dict(zip(wanted, derivatives, strict=True))
    found = []
    for term, join in joins.items():
        if cotangents[term] is not None:
            factors = _constant_factors(term, paths[term], below)
            if join is not None:
                factors["weight"] = float(cotangents[term].sum() / cotangents[join].sum())
                outside, inside = (
                    (path := paths[term])[: path.index(join)],
                    path[path.index(join) :],
                )
                factors["multipliers"] = _constant_factors(term, outside, below)["spelled"]
                factors["multipliers"] *= math.prod(scalar.multiplier for scalar in inside)
            found.append(FoundTerm(term, cotangents[term], factors))
    return found
