"""Records the first steps of a PyTorch training script, for Lockstep to judge."""

import json
import os
import re
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from safetensors.torch import save_file
from torch.distributed.fsdp import FSDPModule
from torch.utils._python_dispatch import TorchDispatchMode

from lockstep._sketch import sketch

_FORMAT_VERSION = 1
_MOST_STEPS = 20
_IGNORED_LABEL = -100
_PADDING = {"input_ids": 0, "labels": _IGNORED_LABEL, "attention_mask": 0}
_SLOTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer")
# The narrowest first.
_PRECISIONS = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.float64: "fp64",
}

Batch = dict[str, torch.Tensor]


class _Widened(TorchDispatchMode):
    """Makes casts to fp32 give fp64, as a job's `precision: fp64` does."""

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if kwargs.get("dtype") == torch.float32:
            kwargs = kwargs | {"dtype": torch.float64}
        return function(*args, **kwargs)


def _unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    while True:
        if isinstance(model, torch.nn.parallel.DistributedDataParallel):
            model = model.module
        elif hasattr(model, "_orig_mod"):
            model = model._orig_mod
        else:
            return model


def _plain(name: str) -> str:
    return re.sub(r"(?:_orig_mod|_checkpoint_wrapped_module)\.", "", name)


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).cpu()


def _of_all_ranks(value: Any) -> list[Any]:
    if not dist.is_initialized():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _are_equal(one: Batch, other: Batch) -> bool:
    return all(torch.equal(one[name], other[name]) for name in one)


def _joined(batches: list[Batch]) -> Batch:
    """Concatenates batches. A language model's are padded on the right, which changes no loss."""
    joined = {}
    for name in batches[0]:
        parts = [batch[name] for batch in batches]
        if batches[0].keys() <= _PADDING.keys() and all(part.dim() == 2 for part in parts):
            length = max(part.shape[1] for part in parts)
            parts = [
                torch.nn.functional.pad(p, (0, length - p.shape[1]), value=_PADDING[name])
                for p in parts
            ]
        if len({part.shape[1:] for part in parts}) > 1:
            raise ValueError(f"the rows of {name} have different shapes; pad them to one")
        joined[name] = torch.cat(parts)
    return joined


class Recorder:
    """Writes a trace of a training script, which a job names as the candidate `{recorded: FOLDER}`.

    Create it on every rank, once the model is wrapped and has its optimizer, and call `batch`
    before each training forward. The trace is complete and usable after every step.

    While it records a model in fp64, the script's casts to fp32 give fp64, and torch.compile is
    bypassed.

    Args:
        folder: The folder to write the trace to. Only rank 0 writes.
        model: The model, which may be wrapped by DDP, `fully_shard` or `torch.compile`.
        optimizer: The model's optimizer. Each of its steps ends a step of the trace.
        steps: The number of steps to record, from 1 to 20. Later steps are left alone.
        scaler: An fp16 script's GradScaler, so that the steps that it skips are left out.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        steps: int = _MOST_STEPS,
        scaler: torch.amp.GradScaler | None = None,
    ) -> None:
        if not 1 <= steps <= _MOST_STEPS:
            raise ValueError(f"steps is {steps}; a trace has 1 to {_MOST_STEPS}")
        wrapped, model = model, _unwrapped(model)
        for module in model.modules():
            # After a forward with no backward, the root shows whole copies in place of its shards.
            if isinstance(module, FSDPModule):
                module.reshard()
        if any("_fsdp_wrapped_module" in name for name, _ in model.named_modules()):
            raise ValueError("FullyShardedDataParallel is not supported; use fully_shard or DDP")
        self._folder, self._optimizer, self._most_steps = Path(folder), optimizer, steps
        self._writes = not dist.is_initialized() or dist.get_rank() == 0
        self._parameters = {_plain(name): value for name, value in model.named_parameters()}
        self._dtypes = {value.dtype for value in self._parameters.values()}
        self._is_wide = self._dtypes == {torch.float64}
        self._pending: list[Batch] = []
        self._batches: list[Batch] = []
        self._sketches: dict[str, NDArray[np.float64]] = {}
        self._random_state = b""
        self._scaler, self._scale, self._is_skipped = scaler, 0.0, False
        self._trace: dict[str, Any] = {
            "format_version": _FORMAT_VERSION,
            "draws_random_numbers": False,
            "sync_batch_norm": any(isinstance(m, torch.nn.SyncBatchNorm) for m in model.modules()),
            "replicas_differ": None,
            "steps": [],
        }
        self._write_initial_state(model)

        self._is_recording = True
        self._widening = ExitStack()
        # An optimizer's hooks cannot be removed while it runs them, so these stay registered.
        optimizer.register_step_pre_hook(lambda *_: self._before_update())
        optimizer.register_step_post_hook(lambda *_: self._after_update())
        leaves = [module for module in model.modules() if next(module.children(), None) is None]
        self._hooks = [
            module.register_forward_hook(self._note_output) for module in (wrapped, *leaves)
        ]

    def batch(
        self, tensors: Mapping[str, torch.Tensor] | None = None, /, **named: torch.Tensor
    ) -> None:
        """Records this rank's next micro-batch, with its tensors named as the model's inputs."""
        if not self._is_recording:
            return
        batch = {
            name: value.detach().cpu().clone()
            for name, value in {**(tensors or {}), **named}.items()
        }
        rows = {name: len(value) if value.dim() else 0 for name, value in batch.items()}
        if len(set(rows.values())) != 1 or 0 in rows.values():
            raise ValueError(f"a batch needs tensors with the same number of rows: {rows}")
        scale = self._scaler.get_scale() if self._scaler else 1.0
        if scale < self._scale:
            self._pending = []
            self._widening.close()
        self._scale = scale
        if self._is_wide and not self._pending:
            self._widening.enter_context(_Widened())
            self._widening.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float64)
        self._pending.append(batch)
        self._random_state = self._current_random_state()

    def _current_random_state(self) -> bytes:
        states = [torch.get_rng_state()]
        states += [torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []
        return b"".join(state.numpy().tobytes() for state in states)

    def _note_output(self, module: torch.nn.Module, inputs: Any, output: Any) -> None:
        if torch.compiler.is_compiling() or not self._pending or not torch.is_grad_enabled():
            return
        self._dtypes |= {
            torch.get_autocast_dtype(kind)
            for kind in ("cpu", "cuda")
            if torch.is_autocast_enabled(kind) and not self._is_wide
        }
        if isinstance(output, torch.Tensor) and output.requires_grad:
            self._dtypes.add(output.dtype)
        # A data loader draws its random numbers between forwards, so any drawn since `batch` are
        # the model's.
        self._trace["draws_random_numbers"] |= self._random_state != self._current_random_state()

    def _write_initial_state(self, model: torch.nn.Module) -> None:
        buffers = {
            _plain(name): value for name, value in model.named_buffers(remove_duplicate=False)
        }
        state = {}
        for name, value in (self._parameters | buffers).items():
            whole = _whole(value)
            if self._writes:
                state[name] = whole.clone(memory_format=torch.contiguous_format)
        if self._writes:
            self._folder.mkdir(parents=True, exist_ok=True)
            (self._folder / "trace.json").unlink(missing_ok=True)
            self._save("initial.safetensors", state)
        self._observe(0, "INITIAL_STATE", self._parameters)

    def _observe(self, step: int, phase: str, tensors: Mapping[str, torch.Tensor]) -> None:
        own = {name: sketch(_whole(value)).numpy() for name, value in tensors.items()}
        self._sketches |= {f"{step}/{phase}/{name}": sums for name, sums in own.items()}
        first, *others = _of_all_ranks(own)
        for name, sums in first.items():
            for rank, other in enumerate(others, 1):
                # ZeroRedundancyOptimizer keeps a tensor's state on one rank.
                theirs = other.get(name, sums if phase == "OPTIMIZER_STATE" else 0)
                if (
                    np.linalg.norm(sums - theirs) > 1e-6 * sums[0]
                    and not self._trace["replicas_differ"]
                ):
                    self._trace["replicas_differ"] = {
                        "step": step,
                        "phase": phase,
                        "tensor": name,
                        "rank": rank,
                    }

    def _before_update(self) -> None:
        if not self._is_recording:
            return
        self._widening.close()
        if not self._pending:
            raise RuntimeError(
                "the optimizer steps with no batch; call recorder.batch before each forward"
            )
        # A scaler leaves it to a fused optimizer to unscale the gradients, and to skip the step.
        scale = getattr(self._optimizer, "grad_scale", None)
        self._is_skipped = bool(getattr(self._optimizer, "found_inf", False))
        if self._is_skipped:
            self._pending = []
            return
        gradients = {
            name: value.grad if scale is None else value.grad / scale.item()
            for name, value in reversed(self._parameters.items())
            if value.grad is not None
        }
        self._observe(len(self._trace["steps"]) + 1, "GRADIENT", gradients)

    def _after_update(self) -> None:
        if not self._is_recording or self._is_skipped:
            return
        steps = self._trace["steps"]
        shares = _of_all_ranks((self._pending, self._trace["draws_random_numbers"]))
        batches = [batch for pending, _ in shares for batch in pending]
        self._pending = []
        rows = [len(next(iter(batch.values()))) for batch in batches]
        if steps and sum(rows) != sum(steps[0]["rows"]):
            warnings.warn(
                f"the trace ends at step {len(steps)}, as the next has another batch size",
                stacklevel=1,
            )
            self._stop()
            return
        if (
            not steps
            and self._writes
            and len(shares) > 1
            and _are_equal(shares[0][0][0], shares[1][0][0])
        ):
            warnings.warn(
                "ranks 0 and 1 train on the same samples; is a DistributedSampler missing?",
                stacklevel=1,
            )
        step = len(steps) + 1
        self._observe(step, "PARAMETER", self._parameters)
        states = {
            name: self._optimizer.state.get(value, {}) for name, value in self._parameters.items()
        }
        self._observe(
            step,
            "OPTIMIZER_STATE",
            {
                f"{name}@{slot}": state[slot]
                for name, state in states.items()
                for slot in _SLOTS
                if state.get(slot) is not None
            },
        )
        targets = [
            int((batch["labels"] != _IGNORED_LABEL).sum()) if "labels" in batch else count
            for batch, count in zip(batches, rows, strict=True)
        ]
        steps.append(
            {"lr": float(self._optimizer.param_groups[0]["lr"]), "rows": rows, "targets": targets}
        )
        self._trace["draws_random_numbers"] = any(draws for _, draws in shares)
        self._trace["precision"] = next(
            name for dtype, name in _PRECISIONS.items() if dtype in self._dtypes
        )
        if self._writes:
            self._batches += batches
            self._write_steps()
        if step == self._most_steps:
            self._stop()

    def _write_steps(self) -> None:
        self._save("batches.safetensors", _joined(self._batches))
        self._save(
            "sketches.safetensors", {k: torch.from_numpy(v) for k, v in self._sketches.items()}
        )
        draft = self._folder / ".draft"
        draft.write_text(json.dumps(self._trace, indent=1) + "\n")
        draft.replace(self._folder / "trace.json")

    def _save(self, name: str, tensors: Batch) -> None:
        save_file(tensors, self._folder / ".draft")
        (self._folder / ".draft").replace(self._folder / name)

    def _stop(self) -> None:
        self._is_recording = False
        self._batches, self._sketches = [], {}
        for hook in self._hooks:
            hook.remove()
