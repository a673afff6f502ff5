"""Writes a model and its loss as an archive that a job's `model.exported` names."""

import contextlib
import copy
import functools
import inspect
import itertools
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch

from lockstep._errors import listed
from lockstep._export import archive, compare, state, weightless
from lockstep._export.eager import EagerModel, refuse_hooks
from lockstep._export.eval_mode import DIFFERENCE, follow_eval_mode
from lockstep._export.overlaps import refuse_overlaps
from lockstep._export.refusal import ExportError
from lockstep._export.trace import trace

__all__ = ["ExportError", "LossFunction", "export"]

LossFunction = Callable[..., torch.Tensor]

_MOST_DIFFERENCES = 5


def _own_loss(model: torch.nn.Module, /, **batch: torch.Tensor) -> torch.Tensor:
    accepts_cache = "use_cache" in inspect.signature(model.forward).parameters
    output: Any = model(**batch, **({"use_cache": False} if accepts_cache else {}))
    if isinstance(output, Mapping):
        if "loss" not in output:
            raise ExportError(
                "the model gave no loss; add its labels to the example, or pass `loss`"
            )
        output = output["loss"]
    result: torch.Tensor = output[0] if isinstance(output, tuple | list) else output
    return result


def _forward_of(model: torch.nn.Module, loss: LossFunction) -> compare.Forward:
    def forward(batch: compare.Batch) -> torch.Tensor:
        result = loss(model, **batch)
        if not isinstance(result, torch.Tensor) or result.dim() != 0:
            found = (
                tuple(result.shape) if isinstance(result, torch.Tensor) else type(result).__name__
            )
            raise ExportError(f"the loss must be a tensor with no dims, not {found}")
        return result

    return forward


def _enter_training_mode(model: torch.nn.Module) -> None:
    """A model in training mode keeps the modules that its user has put in eval mode."""
    if not model.training:
        model.train()
        return
    resting = [
        f"{path}.{name}".removeprefix(".")
        for path, module in model.named_modules()
        for name, child in module.named_children()
        if module.training and not child.training
    ]
    if resting:
        more = f" and {len(resting) - 5} more" if len(resting) > 5 else ""
        warnings.warn(
            f"these modules are in eval mode, and stay so in training: {', '.join(resting[:5])}"
            f"{more}; if that is not intended, call model.train() before the export",
            stacklevel=3,
        )


def _refuse_difference(eager: EagerModel, step: int, differences: list[str]) -> NoReturn:
    when = f"In step {step} on the example" if step < 3 else "With other weights and data"
    found = f"{when}, {'; '.join(differences)}"
    if step == 1:
        raise ExportError(
            f"the archive would not train as the model does. {found}. Look there for a hook on an "
            "autograd node, a seed that the model sets, or a batch norm under a checkpoint, which "
            "PyTorch updates twice (use the job's `recompute`)"
        )
    cause = eager.describe_kept_state() or "the model does something that a trace cannot hold"
    raise ExportError(
        f"{cause}, and the archive would repeat what the first step does. {found}. Keep state in a "
        "buffer and update that in place, and initialise it before the export"
    )


def _compare(
    eager: EagerModel, program: torch.export.ExportedProgram, wanted: list[compare.Outcome]
) -> None:
    traced, tensors = compare.forward_of(program), compare.tensors_of(program)
    versions = {name: tensor._version for name, tensor in tensors.items()}
    for step, outcome in enumerate(wanted, 1):
        try:
            if step < 3:
                found = compare.run_step(eager.model, traced, eager.example)
            else:
                found = eager.later_step(traced)
        except RuntimeError as error:
            _refuse_difference(eager, step, [f"the archive fails ({str(error)[:300]})"])
        if step == 1:
            written = {name for name, old in versions.items() if tensors[name]._version != old}
            refuse_overlaps(tensors, written | found.gradients.keys())
        differences = compare.differences(found, outcome)
        if first := list(itertools.islice(differences, _MOST_DIFFERENCES)):
            _refuse_difference(eager, step, first)
    eager.start.restore()
    if eager.growing:
        warnings.warn(
            f"each step adds to {', '.join(eager.growing[:5])}, and the archive does not. If the "
            "loss ever reads that, the job will differ from PyTorch; keep it in a buffer instead",
            stacklevel=3,
        )


def _eval_difference(eager: EagerModel, traced: compare.Forward) -> str:
    """Says how the engine's validation of the archive differs from the model in eval mode."""
    with compare.EngineEvalMode():
        found = compare.call(traced, eager.example).detach()
    eager.start.restore()
    try:
        eager.model.eval()
        wanted = compare.call(eager.forward, eager.example).detach()
        differs = not compare.are_close(found, wanted)
        detail = f"its loss on the example is {wanted.item():.6g}, not {found.item():.6g}"
    except Exception as error:  # The model need not work in eval mode at all.
        differs, detail = True, f"it fails on the example ({str(error)[:100]})"
    eager.start.restore()
    return f"{DIFFERENCE}: {detail}" if differs else ""


@contextlib.contextmanager
def _without_checked_warnings(check: bool) -> Iterator[None]:
    """Drops PyTorch's warnings of possible faults that the check finds if they are real."""
    with warnings.catch_warnings():
        if check:
            warnings.filterwarnings("ignore", "(?s).*must be registered as buffers")
            warnings.filterwarnings("ignore", "No complete tensor found")
        yield


def _further_dims(
    example: compare.Batch, dynamic_dims: Mapping[str, int | Sequence[int]]
) -> dict[str, dict[int, Any]]:
    if not isinstance(dynamic_dims, Mapping):
        raise ExportError('dynamic_dims must map names to dims, as in {"input_ids": [1]}')
    dims: dict[str, dict[int, Any]] = {}
    for name, given in dynamic_dims.items():
        if name not in example:
            raise ExportError(f"dynamic_dims names {name}, but the example has {listed(example)}")
        shape = tuple(example[name].shape)
        for dim in [given] if isinstance(given, int) else given:
            if not -len(shape) <= dim < len(shape) or shape[dim] < 2:
                raise ExportError(
                    f"dynamic_dims names dim {dim} of {name}, whose shape is {shape}; the example "
                    "needs a size of at least 2 there"
                )
            dims.setdefault(name, {})[dim % len(shape)] = torch.export.Dim.DYNAMIC
    return dims


def _export_without_weights(
    model: torch.nn.Module,
    example: compare.Batch,
    path: str | os.PathLike[str],
    loss: LossFunction,
    dims: dict[str, dict[int, Any]],
) -> None:
    model = copy.deepcopy(model)
    _enter_training_mode(model)
    saved = model.state_dict().keys()

    def unsaved() -> list[str]:
        return [name for name, one in model.named_buffers() if one.is_meta and name not in saved]

    if unsaved() and hasattr(model, "initialize_weights"):
        from lockstep._transformers.initial import fill_unsaved_buffers

        fill_unsaved_buffers(model)
    if unsaved():
        raise ExportError(
            f"these buffers are on the meta device and in no state dict, so nothing would give "
            f"them values: {listed(unsaved())}. Make them on the CPU"
        )
    weightless.make_fake(model)
    on_cpu = {name: torch.zeros(one.shape, dtype=one.dtype) for name, one in example.items()}
    run_trace = functools.partial(trace, model, _forward_of(model, loss), on_cpu, dims)
    program = run_trace()
    notes = follow_eval_mode(model, program, run_trace, compares_code=True)
    archive.save(program, notes | {"absent": weightless.absent_notes(model)}, path)


def export(
    model: torch.nn.Module,
    example: Mapping[str, torch.Tensor],
    path: str | os.PathLike[str],
    *,
    loss: LossFunction | None = None,
    check: bool = True,
    dynamic_dims: Mapping[str, int | Sequence[int]] | None = None,
) -> None:
    """Saves `model` and its loss as an archive, in training mode and for batches of any size.

    Args:
        model: The model to train, which is left as it was found. The weights that the job exports
            can be loaded into it with `load_state_dict`. If it is on the meta device, the archive
            has no weights, and the job takes them from `model.weights.from`.
        example: A batch of at least two samples, named as the tensors in the job's data.
        path: The archive to write, whose name should end in `.pt2`.
        loss: Called as `loss(model, **example)`. By default the model is called with the example,
            and must return the loss: alone, as its first output, or under the key `loss`.
        check: Runs the model and the archive for three steps, and compares their losses,
            gradients and buffers. Turn it off only if the model is too large for that. A model on
            the meta device cannot be checked, which gives a warning unless this is False.
        dynamic_dims: The dims besides the batch in which the job's data may have other sizes than
            the example, such as `{"input_ids": [1], "labels": [1]}`.
    Raises:
        ExportError: The archive would not train as the model does. Nothing is written.
    """
    rows = {name: len(tensor) if tensor.dim() else 0 for name, tensor in example.items()}
    if len(set(rows.values())) != 1 or min(rows.values()) < 2:
        raise ExportError(f"the example's tensors need the same number of rows, at least 2: {rows}")
    for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
        if torch.nn.parameter.is_lazy(tensor):
            raise ExportError(f"{name} has no shape yet; run the model once before the export")
    refuse_hooks(model)
    dims = _further_dims(example, dynamic_dims or {})
    if any(tensor.is_meta for _, tensor in weightless.named_tensors(model)):
        _export_without_weights(model, example, path, loss or _own_loss, dims)
        if check:
            warnings.warn(
                "the model is on the meta device, so its archive was not checked against it; "
                "export a small one with weights to check the code, and pass check=False here",
                stacklevel=2,
            )
        return
    forward = _forward_of(model, loss or _own_loss)
    as_found = state.Snapshot(model, loss)
    try:
        _enter_training_mode(model)
        eager = EagerModel(model, loss, forward, example, state.Snapshot(model, loss, as_found))
        outcomes = eager.run_steps() if check else []
        run_trace = functools.partial(
            trace, model, forward, eager.example, dims, eager.start.restore
        )
        with _without_checked_warnings(check):
            program = run_trace()
        if check:
            _compare(eager, program, outcomes)
        with _without_checked_warnings(check):
            notes = follow_eval_mode(model, program, run_trace, compares_code=not check)
        if check:
            eager.start.restore()
            notes["eval_difference"] = _eval_difference(eager, compare.forward_of(program))
        with _without_checked_warnings(check):
            archive.save(program, notes, path)
    finally:
        as_found.restore()
