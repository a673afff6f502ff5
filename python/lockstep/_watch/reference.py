"""Computes what a micro-batch should add to the gradient, with a plain model.

It runs on the rank that ran the micro-batch, and makes no collective call.
"""

import contextlib
import hashlib
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lockstep._watch.nested import leaves, with_leaves
from lockstep._watch.plain import PlainModules
from lockstep._watch.records import MicroBatch, Obstacle, Term, Traits
from lockstep._watch.surroundings import RandomState, autocast
from lockstep._watch.tape import Call, Constant, Operand, Parameter, Result, Unseen, calls_behind
from lockstep._watch.terms import FoundTerm, TermFinder, find_terms
from lockstep._watch.weight_store import WeightReader, WeightStore, bytes_of
from lockstep._watch.weights import Weights
from lockstep._watch.widening import SIXTEEN_BITS, Widened
from lockstep._watch.wrappers import policy_type, unwrapped

_PRODUCTS = ("mm", "convolution", "attention", "rnn")
_KINKS = ("relu", "threshold", "hardtanh", "max_pool", "topk", "clamp", "abs", "amax", "maximum")


@dataclass
class Backward:
    """A call of backward by the script."""

    loss: Operand
    value: float
    calls: list[Call]

    @staticmethod
    def of(loss: Operand, value: float) -> "Backward":
        return Backward(loss, value, calls_behind([loss]))

    def operands(self) -> list[Operand]:
        return [self.loss, *(operand for call in self.calls for operand in call.operands())]

    def models(self) -> list[torch.nn.Module]:
        return [call.function for call in self.calls if call.snapshot is not None]


def narrowest(*dtypes: torch.dtype) -> torch.dtype:
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)


class _Surveyor(TorchDispatchMode):
    """Notes the traits of the operators that run, and stops any that would reach other ranks."""

    supports_higher_order_operators = True

    def __init__(self, traits: Traits) -> None:
        super().__init__()
        self._traits = traits

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = function.name()
        if "c10d" in name:
            raise Obstacle(
                f"The model or the loss exchanges tensors between ranks by itself ({name}), as "
                "SyncBatchNorm and hand-written tensor parallelism do, so there is no plain model "
                "to compare it with. Check it on one process, or record it for a job."
            )
        result = function(*args, **(kwargs or {}))
        traits = self._traits
        is_trained = bool(args) and getattr(args[0], "requires_grad", False)
        traits.has_kinks |= is_trained and any(kink in name for kink in _KINKS)
        traits.has_batch_norm |= "batch_norm" in name
        first = result[0] if isinstance(result, tuple) and result else result
        is_float = isinstance(first, torch.Tensor) and first.is_floating_point()
        if is_float and any(product in name for product in _PRODUCTS):
            traits.precision = narrowest(traits.precision, first.dtype)
        return result


class _Pass:
    """One forward and backward of a micro-batch, in fp64 or in the script's own precision."""

    def __init__(self, store: WeightStore, weights: Weights, traits: Traits, is_exact: bool):
        self.reader = WeightReader(store, weights, is_exact)
        self.finder = TermFinder(self._substitute)
        self._plain = PlainModules(self.reader, is_exact)
        self._weights, self._traits, self._is_exact = weights, traits, is_exact
        self._values: dict[Any, Any] = {}

    def surroundings(self) -> contextlib.ExitStack:
        with contextlib.ExitStack() as stack:
            stack.callback(RandomState().restore)
            stack.enter_context(torch.enable_grad())
            stack.enter_context(autocast({}))
            stack.enter_context(self._plain)
            stack.enter_context(_Surveyor(Traits() if self._is_exact else self._traits))
            if self._is_exact:
                stack.callback(torch.set_default_dtype, torch.get_default_dtype())
                torch.set_default_dtype(torch.float64)
                stack.enter_context(Widened(SIXTEEN_BITS | {torch.float32}, torch.float64))
            return stack.pop_all()

    def forward(self, backward: Backward) -> tuple[float, list[FoundTerm]]:
        """Returns the loss and its terms."""
        with self.reader.forgetting():
            for call in backward.calls:
                self._repeat(call)
        loss = self._value(backward.loss)
        self._values.clear()
        if loss.grad_fn is None:
            return float(loss), []
        return float(loss.detach()), find_terms(self.finder.scalar_of(loss))

    def free(self) -> None:
        """Drops the graph, with its activations, without waiting for the garbage collector."""
        self.finder.forget()

    def _substitute(self, tensor: torch.nn.Parameter) -> torch.Tensor:
        weight = self._weights.by_tensor.get(id(tensor))
        return tensor if weight is None else self.reader(weight)

    def _value(self, operand: Operand) -> torch.Tensor:
        if isinstance(operand, Result):
            return self._values[operand.call][operand.path]
        if isinstance(operand, Parameter):
            if operand.owner is None:
                return self.reader(self._weights.by_tensor[id(operand.tensor)])
            return self.reader(self._weights.of_module[id(operand.owner[0])][operand.owner[1]])
        assert isinstance(operand, Constant)
        if operand not in self._values:
            tensor = operand.tensor
            dtype = torch.float64 if self._is_exact and tensor.is_floating_point() else tensor.dtype
            self._values[operand] = tensor.to(dtype, copy=True).requires_grad_(
                operand.requires_grad
            )
        return self._values[operand]

    def _model_inputs(self, model: torch.nn.Module, inputs: Any) -> Any:
        """DDP and FSDP move a model's inputs to its device, and FSDP casts them."""
        is_wrapped = unwrapped(model) is not model or self._traits.is_sharded
        dtypes = (policy_type(module) for module in model.modules())
        dtype = None if self._is_exact else next(filter(None, dtypes), None)
        device = self._weights.all[0].device if is_wrapped else None

        def moved(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(device, dtype if tensor.is_floating_point() else None)

        return with_leaves(inputs, torch.Tensor, moved)

    def _repeat(self, call: Call) -> None:
        function = call.function
        args, kwargs = with_leaves((call.args, call.kwargs), Operand, self._value)
        self.finder.origin, self.finder.is_in_model = call.origin, call.snapshot is not None
        if call.snapshot is not None:
            args, kwargs = self._model_inputs(function, (args, kwargs))
            function = unwrapped(function)
            self._plain.apply(call.snapshot)
            self.finder.model_calls += 1
        call.random_state.restore()
        with autocast({} if self._is_exact else call.autocast), self.finder:
            if call.is_in_place:
                args = (args[0].clone(), *args[1:])
            result = function(*args, **kwargs)
        self._traits.draws_random_numbers |= call.random_state.has_moved()
        outputs = [(None, args[0])] if call.is_in_place else leaves(result, torch.Tensor)
        self._values[call] = dict(outputs)


def _grouped(terms: list[FoundTerm]) -> list[list[int]]:
    """Sums that one line adds up with one factor, such as those of chunks, are one term."""
    groups: dict[Any, list[int]] = {}
    for index, term in enumerate(terms):
        scalar, factor = term.scalar, f"{float(term.cotangent):.9g}"
        key = (scalar.model_calls, scalar.origin, factor) if scalar.kind == "sum" else index
        groups.setdefault(key, []).append(index)
    return list(groups.values())


def _gradients(run: _Pass, terms: list[FoundTerm], groups: list[list[int]]) -> list[torch.Tensor]:
    """Each backward starts from the script's factor on the term, so that it rounds alike."""
    return [
        run.reader.gradient_sketches(
            [terms[index].scalar.edge for index in group],
            [terms[index].cotangent for index in group],
        )
        for group in groups
    ]


def _identify_batch(backward: Backward) -> tuple[str, int]:
    """Returns a digest of the micro-batch's constants, and its number of samples."""
    digest = hashlib.sha256()
    rows = []
    for call in backward.calls:
        tensors = [o.tensor for o in call.operands() if isinstance(o, Constant) and o.tensor.dim()]
        rows += [len(tensor) for tensor in tensors[:1] if call.snapshot is not None]
        for tensor in tensors:
            dense = tensor.to_dense().cpu().contiguous()
            digest.update(bytes_of(dense))
    return digest.hexdigest(), rows[0] if rows else 1


def _check_is_seen(backward: Backward) -> None:
    for operand in backward.operands():
        if isinstance(operand, Unseen):
            raise Obstacle(
                f"The loss depends on a tensor of which there is no record ({operand.maker}). "
                "Compute the loss in the thread that made the optimizer, from tensors that the "
                "model returns, and write to no view of them."
            )


def _terms(found: list[FoundTerm], groups: list[list[int]], rows: int, scale: float) -> list[Term]:
    """The terms' tables are left empty."""
    terms = []
    places: Counter[tuple[int, str]] = Counter()
    for group in groups:
        first, members = found[group[0]], [found[index].scalar for index in group]
        scalar = first.scalar
        counts = {name: sum(m.counts.get(name, 0) for m in members) for name in scalar.counts}
        if scalar.kind != "mean" and scalar.name != "counted":
            counts["samples"] = rows
        size = 1 if scalar.kind == "sum" else next(iter(counts.values()))
        places[scalar.model_calls, scalar.name] += 1
        terms.append(
            Term(
                key=f"{scalar.name} {places[scalar.model_calls, scalar.name]}",
                description=f"{scalar.name} at {scalar.origin}",
                site=scalar.site,
                kind=scalar.kind,
                knows_count=scalar.knows_count,
                counts=counts,
                factors=first.factors,
                total=sum(float(member.value) for member in members) * size,
                coefficient=float(first.cotangent) / size / scale if size else 0.0,
                exact=torch.empty(0),
                rounded=torch.empty(0),
            )
        )
    return terms


def compute_reference(
    backward: Backward, store: WeightStore, weights: Weights, traits: Traits, scale: float
) -> MicroBatch:
    """`scale` is a GradScaler's factor on the loss. What is found out is added to `traits`."""
    _check_is_seen(backward)
    digest, rows = _identify_batch(backward)
    run = _Pass(store, weights, traits, is_exact=True)
    with run.surroundings():
        exact_loss, found = run.forward(backward)
        groups = _grouped(found)
        exact_tables = _gradients(run, found, groups)
    terms = _terms(found, groups, rows, scale)
    relates_samples = str(run.finder.relates_samples or "")
    run.free()
    found.clear()

    run = _Pass(store, weights, traits, is_exact=False)
    with run.surroundings():
        rounded_loss, found = run.forward(backward)
        if len(found) != sum(map(len, groups)):
            raise Obstacle("The loss has other terms in fp64 than in the script's precision.")
        rounded_tables = _gradients(run, found, groups)
    run.free()

    for term, exact, rounded in zip(terms, exact_tables, rounded_tables, strict=True):
        factor = term.coefficient * scale or 1.0
        term.exact, term.rounded = exact / factor, rounded / factor
    return MicroBatch(
        digest=digest,
        rows=rows,
        loss=backward.value / scale,
        exact_loss=exact_loss / scale,
        rounded_loss=rounded_loss / scale,
        terms=[term for term in terms if term.coefficient != 0],
        relates_samples=relates_samples,
        reaches_input=any(isinstance(o, Constant) and o.requires_grad for o in backward.operands()),
    )
