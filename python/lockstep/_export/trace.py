"""Traces a model with torch.export, and says in our words why that fails."""

import contextlib
import itertools
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.fx import traceback as fx_traceback
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from lockstep._export import functions, substitutes
from lockstep._export.compare import Batch, Forward
from lockstep._export.eager import HOOK_ADVICE
from lockstep._export.refusal import (
    ExportError,
    Stack,
    describe_place,
    frames_from,
    is_users_file,
    users_line,
)

_CONVERSIONS = {"__bool__", "__int__", "__float__", "__index__", "item", "tolist"}


class _BatchSize:
    """Follows the guards, or conditions, that a trace puts on the number of rows."""

    def __init__(self, batch: Batch) -> None:
        self._sizes: list[Any] = [tensor.shape[0] for tensor in batch.values()]
        first = self._sizes[0].node
        self._guards, self._rows = first.shape_env.guards, first.hint
        self._symbols = {size.node.expr for size in self._sizes}
        self._guards_seen = 0

    def is_fixed(self) -> bool:
        """Whether the number of rows has become a constant."""
        return any(isinstance(size, int) or size.node.expr.is_number for size in self._sizes)

    def accept_guards(self) -> None:
        """Makes `has_become_narrow` disregard the guards so far."""
        self._guards_seen = len(self._guards)

    def has_become_narrow(self) -> bool:
        """Whether a new guard fails for larger batches, as the guard of int(0.7 * n) does."""
        return any(
            not any(
                guard.expr.subs(dict.fromkeys(self._symbols, rows))
                for rows in range(self._rows + 2, 2 * self._rows + 3)
            )
            for guard in self._guards[self._guards_seen :]
            if guard.expr.free_symbols <= self._symbols
        )


class _Watcher(torch.overrides.TorchFunctionMode):
    """Sees each call of PyTorch while the model is traced."""

    def __init__(self, model: torch.nn.Module, batch: Batch, differentiations: list[str]) -> None:
        super().__init__()
        self._model = model
        self._batch_size = _BatchSize(batch)
        self._substitutes = substitutes.Substitutes(model)
        self._differentiations = differentiations

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.register_hook:
            raise ExportError(f"{self._place()}, registers a hook on a tensor. {HOOK_ADVICE}")
        # Module.to assigns each parameter to itself.
        if func == torch.Tensor.data.__set__ and args[0] is not args[1]:
            raise ExportError(
                f"{self._place()}, assigns to a tensor's .data, which a trace drops. Update a "
                "buffer with copy_. Only the optimizer may change a parameter, so compute with a "
                "changed copy. For another value with the gradient of x, use x + (new - x).detach()"
            )
        if func in (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward):
            self._differentiations.append(self._place())
        is_narrow = self._batch_size.has_become_narrow()
        # torch.export records only the lines of methods named `forward`.
        line = users_line(frames_from(sys._getframe()))
        with fx_traceback.annotate({"source": f'File "{line[0]}", line {line[1]}'} if line else {}):
            result = self._substitutes.call(func, args, kwargs or {})
        # The guards within PyTorch's operators are mostly about layouts, and the engine warns of
        # those. So only the guards that the user's Python adds between two calls are refused.
        self._batch_size.accept_guards()
        if self._batch_size.is_fixed() or is_narrow:
            raise ExportError(
                f"{self._place()}, or the line before it, works only for the example's number of "
                "rows. Take sizes from x.shape[0] or give -1, and compute with them by operators "
                "such as // and **: int, float, range, linspace, the math module and a loop over "
                "the rows all fix a size. If the line compares a size, try a larger example"
            )
        return result

    def _place(self) -> str:
        return describe_place(self._model, frames_from(sys._getframe()))


def _callee(stack: Stack) -> str:
    """Names the code of PyTorch that wanted a value, or returns "" if the user's own code did."""
    frames = [frame for frame, _ in stack]
    for frame, caller in itertools.pairwise(frames):
        if frame.f_code is not _Watcher.__torch_function__.__code__:
            continue
        name: str = frame.f_locals["func"].__name__
        if name not in _CONVERSIONS:
            return name
        if not is_users_file(caller.f_code.co_filename):
            owner = caller.f_locals.get("self")
            return caller.f_code.co_name if owner is None else type(owner).__name__
    return ""


def _explain(model: torch.nn.Module, error: Exception, differentiations: list[str]) -> ExportError:
    stack = list(traceback.walk_tb(error.__traceback__))[::-1]
    place = describe_place(model, stack) if users_line(stack) else "the model"
    depends_on_values = isinstance(
        error,
        GuardOnDataDependentSymNode | DataDependentOutputException | DynamicOutputShapeException,
    )
    if "ctc_loss" in {frame.f_code.co_name for frame, _ in stack}:
        problem = (
            "computes a CTC loss, whose sizes depend on the values of its lengths. An archive "
            "cannot hold that, so this model cannot be exported"
        )
    elif depends_on_values and (callee := _callee(stack)):
        problem = (
            f"calls {callee}, which here needs a tensor's values or the size of a selection, and a "
            "trace knows neither. Write its formula with other operators. In place of x[mask], "
            "compute all entries and multiply them by the mask"
        )
    elif depends_on_values:
        problem = (
            "lets a tensor's value decide what Python does, and a trace can follow only one path. "
            "Choose with torch.where or a mask; if this is layer drop, set its probability to 0"
        )
    elif differentiations:
        place = differentiations[-1]
        problem = (
            "takes a gradient within the forward, as a gradient penalty does, and a trace cannot "
            "hold this one. Write that derivative as a formula or as a finite difference"
        )
    elif fixed := re.search(r"marked L\['batch'\]\['(.*?)'\]\.size\(\)\[([1-9]\d*)\]", str(error)):
        problem = (
            f"works only for the example's size in dim {fixed[2]} of {fixed[1]}; remove that dim "
            "from dynamic_dims"
        )
    else:
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        problem = f"does what torch.export cannot trace: {reason}"
    return ExportError(f"{place}{',' * (place != 'the model')} {problem}")


@contextlib.contextmanager
def _explaining(model: torch.nn.Module, differentiations: list[str]) -> Iterator[None]:
    """`differentiations` comes to hold the places at which the forward has used autograd."""
    try:
        yield
    except ExportError:
        raise
    except Exception as error:
        raise _explain(model, error, differentiations) from error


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

    def __init__(self, model: torch.nn.Module, forward: Forward) -> None:
        super().__init__()
        for table in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
            self.__dict__[table] = model.__dict__[table]
        self._compute = forward

    def forward(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return self._compute(batch)


def _note_sources(graph: torch.fx.Graph) -> None:
    """Gives each node the user's line. The copy of an assigned buffer gets that of its value."""
    sources: dict[torch.fx.Node, str] = {}
    for node in graph.nodes:
        inherited = (sources[one] for one in node.all_input_nodes[::-1] if one in sources)
        if source := node.meta.pop("custom", {}).get("source") or next(inherited, None):
            sources[node] = source
            node.meta["stack_trace"] = f"{source}, in forward"


def trace(
    model: torch.nn.Module,
    forward: Forward,
    example: Batch,
    further_dims: Mapping[str, Mapping[int, Any]],
    restore: Callable[[], None] = lambda: None,
) -> torch.export.ExportedProgram:
    """Traces the model's loss for batches of any size.

    `further_dims` has a `torch.export.Dim` for each other dim of an input that is dynamic.
    `restore` puts the model back to its start, as it may keep tensors of the trace.
    """
    # Without copies, torch.export would treat a tensor that has two names as a single input.
    batch = {name: tensor.detach().clone() for name, tensor in example.items()}
    dims = {name: {0: torch.export.Dim.DYNAMIC, **further_dims.get(name, {})} for name in batch}
    assigned: set[str] = set()
    differentiations: list[str] = []

    def watched(batch: Batch) -> torch.Tensor:
        # torch.export would print its whole graph for an error that it recognises.
        with (
            _explaining(model, differentiations),
            _holding_assignments(model, assigned),
            functions.tracing(),
            substitutes.patching(),
            _Watcher(model, batch, differentiations),
        ):
            return forward(batch)

    def attempt() -> torch.export.ExportedProgram:
        with (
            _explaining(model, differentiations),
            torch.enable_grad(),
            fx_traceback.preserve_node_meta(),
        ):
            program = torch.export.export(
                _Traced(model, watched),
                (batch,),
                dynamic_shapes={"batch": dims},
                strict=False,
            )
        restore()
        return program

    program = attempt()
    if assigned:
        program = attempt()
    program.example_inputs = None
    for graph_module in program.graph_module.modules():
        _note_sources(graph_module.graph)
    return program
