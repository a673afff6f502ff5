"""Traces a model with torch.export, and says in our words why that fails."""

import builtins
import contextlib
import operator
import sys
import traceback
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.fx import traceback as fx_traceback
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.nn import _reduction
from torch.nn import functional as F

from lockstep._export import functions
from lockstep._export.compare import Batch, Forward
from lockstep._export.eager import HOOK_ADVICE
from lockstep._export.refusal import (
    ExportError,
    describe_place,
    frames_from,
    is_users_file,
    users_line,
)

_COMPARISONS = {"lt": operator.lt, "le": operator.le, "gt": operator.gt, "ge": operator.ge}
_BUILTIN_LEN = len


def _symbolic_len(value: Any, /) -> Any:
    """Python's `len` must return an int, which would fix the batch size."""
    if isinstance(value, torch.Tensor) and is_users_file(sys._getframe(1).f_code.co_filename):
        return value.shape[0]
    return _BUILTIN_LEN(value)


def _cross_entropy_of_probabilities(
    logits: torch.Tensor, target: torch.Tensor, **options: Any
) -> torch.Tensor:
    """PyTorch's own reads the batch size as an int, which would fix it."""
    classes = 0 if logits.dim() == 1 else 1
    if smoothing := options["label_smoothing"]:
        target = target * (1 - smoothing) + smoothing / logits.shape[classes]
    # Autocast runs the original in fp32, and this gives the same.
    wide = torch.promote_types(logits.dtype, target.dtype)
    products = logits.log_softmax(classes, dtype=wide) * target
    if options["weight"] is not None:
        products = products * options["weight"].view(-1, *[1] * (logits.dim() - 1 - classes))
    losses = -products.sum(classes)
    reduction = options["reduction"]
    if options["size_average"] is not None or options["reduce"] is not None:
        reduction = _reduction.legacy_get_string(options["size_average"], options["reduce"])
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.mean()


class _Watcher(torch.overrides.TorchFunctionMode):
    """Sees each call of PyTorch while the model is traced."""

    def __init__(self, model: torch.nn.Module, batch: Batch) -> None:
        super().__init__()
        self._model = model
        self._sizes = [tensor.shape[0] for tensor in batch.values()]
        # By id, the results of torch.rand with one element, and the comparisons of those that have
        # only one possible outcome. The tensors are kept, so that their ids stay theirs.
        self._draws: dict[int, torch.Tensor] = {}
        self._certain: dict[int, tuple[torch.Tensor, bool]] = {}

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.register_hook:
            raise ExportError(f"{self._place()}, registers a hook on a tensor. {HOOK_ADVICE}")
        if func is torch.Tensor.__bool__ and id(args[0]) in self._certain:
            return self._certain[id(args[0])][1]
        # A trace loses track of the tensor that `.data` returns.
        if func == torch.Tensor.data.__get__:
            func = torch.Tensor.detach
        if func is F.cross_entropy and args[1].is_floating_point():
            func = _cross_entropy_of_probabilities
        # torch.export records only the lines of methods named `forward`.
        line = users_line(frames_from(sys._getframe()))
        with fx_traceback.annotate({"source": f'File "{line[0]}", line {line[1]}'} if line else {}):
            result = func(*args, **kwargs or {})
        self._follow_draws(func, args, result)
        if any(isinstance(size, int) or size.node.expr.is_number for size in self._sizes):
            raise ExportError(
                f"{self._place()}, or the line before it, works only for the example's number of "
                "rows. Take sizes from x.shape[0] or give -1, and use no Python loop over the rows"
            )
        return result

    def _place(self) -> str:
        return describe_place(self._model, frames_from(sys._getframe()))

    def _follow_draws(self, func: Any, args: Any, result: Any) -> None:
        """Decides a test such as `torch.rand([]) < 0`, with which layer drop is switched off."""
        if func is torch.rand and all(isinstance(size, int) and size == 1 for size in result.shape):
            self._draws[id(result)] = result
        compare = _COMPARISONS.get(getattr(func, "__name__", "").strip("_"))
        if compare and id(args[0]) in self._draws:
            bound = args[-1]
            if isinstance(bound, int | float) and not 0 < bound < 1:
                self._certain[id(result)] = result, compare(0.5, bound)


def _explain(model: torch.nn.Module, error: Exception) -> ExportError:
    stack = list(traceback.walk_tb(error.__traceback__))[::-1]
    names = {frame.f_code.co_name for frame, _ in stack}
    reason = str(error).strip().partition("\n")[0]
    if "ctc_loss" in names:
        problem = (
            "computes a CTC loss, whose sizes depend on the values of its lengths. An archive "
            "cannot hold that, so this model cannot be exported"
        )
    elif isinstance(
        error,
        GuardOnDataDependentSymNode | DataDependentOutputException | DynamicOutputShapeException,
    ):
        problem = (
            "lets a tensor's value decide what Python does, and a trace can follow only one path. "
            "Choose with torch.where or a mask; if this is layer drop, set its probability to 0"
        )
    else:
        problem = f"does what torch.export cannot trace: {reason}"
    place = describe_place(model, stack) if users_line(stack) else "the model"
    return ExportError(f"{place}, {problem}")


@contextlib.contextmanager
def _explaining(model: torch.nn.Module) -> Iterator[None]:
    try:
        yield
    except ExportError:
        raise
    except Exception as error:
        raise _explain(model, error) from error


@contextlib.contextmanager
def _holding_assignments(model: torch.nn.Module, assigned: set[str]) -> Iterator[None]:
    """Turns `self.buffer = value`, which a trace drops, into a copy at the end of the forward.

    Adds the names of such buffers to `assigned`. The model gets clones of those that are there
    already, because a backward may need the old values.
    """
    places = [
        (f"{path}.{name}", module._buffers, name, buffer)
        for path, module in model.named_modules()
        for name, buffer in module._buffers.items()
        if buffer is not None
    ]
    for path, table, name, buffer in places:
        if path in assigned:
            table[name] = buffer.clone()
    yield
    for path, table, name, buffer in places:
        value, table[name] = table.get(name), buffer
        if value is not None and value is not buffer and str(value.shape) == str(buffer.shape):
            assigned.add(path)
            buffer.copy_(value.detach())


class _Traced(torch.nn.Module):
    """Wraps a model so that its forward returns the loss.

    It shares the model's own tables of children and tensors, so that their names gain no prefix.
    """

    def __init__(self, model: torch.nn.Module, forward: Forward, assigned: set[str]) -> None:
        super().__init__()
        for table in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
            self.__dict__[table] = model.__dict__[table]

        def compute(batch: Batch) -> torch.Tensor:
            # torch.export would print its whole graph for an error that it recognises.
            with (
                _explaining(model),
                _holding_assignments(model, assigned),
                functions.tracing(),
                mock.patch.object(builtins, "len", _symbolic_len),
                _Watcher(model, batch),
            ):
                return forward(batch)

        self._compute = compute

    def forward(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return self._compute(batch)


def trace(model: torch.nn.Module, forward: Forward, example: Batch) -> torch.export.ExportedProgram:
    """Traces `forward`, which computes the loss of `model`, for batches of any size."""
    # Without copies, torch.export would treat a tensor that has two names as a single input.
    batch = {name: tensor.detach().clone() for name, tensor in example.items()}
    assigned: set[str] = set()

    def attempt() -> torch.export.ExportedProgram:
        with _explaining(model), torch.enable_grad(), fx_traceback.preserve_node_meta():
            return torch.export.export(
                _Traced(model, forward, assigned),
                (batch,),
                dynamic_shapes={"batch": {name: {0: torch.export.Dim.DYNAMIC} for name in batch}},
                strict=False,
            )

    program = attempt()
    if assigned:
        program = attempt()
    program.example_inputs = None
    for graph_module in program.graph_module.modules():
        for node in graph_module.graph.nodes:
            if source := node.meta.pop("custom", {}).get("source"):
                node.meta["stack_trace"] = f"{source}, in forward"
    return program
