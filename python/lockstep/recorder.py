"""Records the first steps of a PyTorch training script, for Lockstep to judge."""

import json
import math
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch.distributed.fsdp import FSDPModule
from torch.utils._python_dispatch import TorchDispatchMode

from lockstep._sketch import sketch
from lockstep._tensor_file import write_tensors

_FORMAT_VERSION = 2
_MOST_STEPS = 20
_MOST_STEPS_WITH_WEIGHTS = 8
_SAMPLE_SIZE = 1024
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


def _state_of(model: torch.nn.Module) -> tuple[Batch, Batch]:
    """Returns the model's parameters and its buffers, under the names that a job's model has."""
    adapters = list(getattr(model, "peft_config", {}))
    if len(adapters) > 1:
        raise ValueError(f"the model has the adapters {adapters}; record it with only one")

    def renamed(tensors: Iterator[tuple[str, torch.Tensor]]) -> Batch:
        named = {_plain(name): value for name, value in tensors}
        if not adapters:
            return named
        own = re.escape(adapters[0])
        inserted = rf"^base_model\.model\.|base_layer\.|modules_to_save\.{own}\."
        inserted += rf"|(?<=lora_[AB]\.){own}\."
        # PEFT trains a copy of each of its `modules_to_save`, and leaves the original unused.
        return {re.sub(inserted, "", k): v for k, v in named.items() if "original_module." not in k}

    return renamed(model.named_parameters()), renamed(model.named_buffers(remove_duplicate=False))


def _rounds_products(model: torch.nn.Module) -> bool:
    """Whether PyTorch may round the fp32 operands of the model's products to TF32 or to bf16."""
    backends: Any = torch.backends
    if next(model.parameters()).is_cuda:
        products, convolutions = backends.cuda.matmul, backends.cudnn.conv
    else:
        products, convolutions = backends.mkldnn.matmul, backends.mkldnn.conv
    convolves = any(isinstance(m, torch.nn.modules.conv._ConvNd) for m in model.modules())
    settings = [products, convolutions] if convolves else [products]
    return any(setting.fp32_precision in ("tf32", "bf16") for setting in settings)


def _sums_loosely(module: torch.nn.Module, output: torch.Tensor) -> bool:
    """Whether this is a norm in channels-last layout on a CPU.

    Such a kernel adds a channel's elements one by one in fp32. That gives a correct script 100
    times the error of the reference.
    """
    norms = (torch.nn.modules.batchnorm._BatchNorm, torch.nn.GroupNorm)
    return isinstance(module, norms) and output.is_cpu and not output.is_contiguous()


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    """Returns some of a tensor's elements, from the same places in any tensor of its size."""
    flat = tensor.reshape(-1)
    if len(flat) <= _SAMPLE_SIZE:
        return flat.clone()
    # Multiples of the golden ratio spread evenly, and favour no row or column.
    fractions = (torch.arange(_SAMPLE_SIZE, dtype=torch.float64) * (5**0.5 - 1) / 2).frac()
    return flat[(fractions * len(flat)).long()]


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

    While it records a model in fp64, the script's casts to fp32 give fp64, the model's fp32 buffers
    are fp64, and torch.compile is bypassed.

    Args:
        folder: The folder to write the trace to. Only rank 0 writes.
        model: The model, which may be wrapped by DDP, `fully_shard`, `torch.compile` or PEFT.
        optimizer: The model's optimizer, which Accelerate may have wrapped. Each of its steps ends
            a step of the trace.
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
        while isinstance(inner := getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
            scaler, optimizer = scaler or getattr(optimizer, "scaler", None), inner
        self._folder, self._optimizer, self._most_steps = Path(folder), optimizer, steps
        self._writes = not dist.is_initialized() or dist.get_rank() == 0
        self._model = model
        self._parameters, buffers = _state_of(model)
        self._trained = {name for name, value in self._parameters.items() if value.requires_grad}
        self._dtypes = {value.dtype for value in self._parameters.values()}
        self._is_wide = self._dtypes == {torch.float64}
        self._pending: list[Batch] = []
        self._batches: list[Batch] = []
        self._sketches: dict[str, NDArray[np.float64]] = {}
        self._samples: Batch = {}
        self._losses: list[torch.Tensor] = []
        self._is_plain_fp32 = True
        self._has_loose_sums = False
        self._random_state = b""
        self._scaler, self._scale, self._is_skipped = scaler, 0.0, False
        self._trace: dict[str, Any] = {
            "format_version": _FORMAT_VERSION,
            "draws_random_numbers": False,
            "sync_batch_norm": any(isinstance(m, torch.nn.SyncBatchNorm) for m in model.modules()),
            "replicas_differ": None,
            "steps": [],
        }
        # Transformers keeps some buffers in fp32 whatever the dtype of the model. The widened casts
        # would give their operators a second operand in fp64.
        self._widened = [b for b in buffers.values() if self._is_wide and b.dtype == torch.float32]
        for buffer in self._widened:
            buffer.data = buffer.double()
        self._write_initial_state(self._parameters | buffers)

        self._is_recording = True
        self._widening = ExitStack()
        # An optimizer's hooks cannot be removed while it runs them, so these stay registered.
        optimizer.register_step_pre_hook(lambda *_: self._before_update())
        optimizer.register_step_post_hook(lambda *_: self._after_update())
        leaves = [module for module in model.modules() if next(module.children(), None) is None]
        self._hooks = [
            module.register_forward_hook(self._note_output) for module in (wrapped, *leaves)
        ]
        self._hooks.append(wrapped.register_forward_hook(self._note_loss))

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
            self._pending, self._losses = [], []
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
            self._has_loose_sums |= _sums_loosely(module, output)
        # A data loader draws its random numbers between forwards, so any drawn since `batch` are
        # the model's.
        self._trace["draws_random_numbers"] |= self._random_state != self._current_random_state()

    def _note_loss(self, module: torch.nn.Module, inputs: Any, output: Any) -> None:
        if torch.compiler.is_compiling() or not self._pending:
            return
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if isinstance(loss, torch.Tensor) and loss.dim() == 0 and loss.requires_grad:
            # The loss's own gradient is the weight that the script gives this micro-batch.
            value = loss.detach().clone()
            loss.register_hook(lambda weight: self._losses.append(value * weight))

    def _write_initial_state(self, state: Batch) -> None:
        if self._writes:
            self._folder.mkdir(parents=True, exist_ok=True)
            for stale in [self._folder / "trace.json", *self._folder.glob("step-*.safetensors")]:
                stale.unlink(missing_ok=True)
        self._write_whole("initial.safetensors", state)
        self._observe(0, "INITIAL_STATE", self._parameters)
        self._write_samples(0)

    def _write_whole(self, name: str, tensors: Batch) -> None:
        """Writes tensors that may be sharded, and all-gathers one at a time. Collective."""
        if self._writes:
            write_tensors(self._folder / name, tensors, map(_whole, tensors.values()))
            return
        for tensor in tensors.values():
            if hasattr(tensor, "full_tensor"):
                tensor.detach().full_tensor()

    def _write_samples(self, step: int) -> None:
        if self._writes:
            write_tensors(self._folder / f"step-{step}-samples.safetensors", self._samples)
        self._samples = {}

    def _observe(self, step: int, phase: str, tensors: Batch, scale: float = 1) -> None:
        own = {}
        for name, value in tensors.items():
            whole = _whole(value)
            own[name] = sketch(whole).numpy() / scale
            if phase != "OPTIMIZER_STATE":
                self._samples[f"{phase}/{name}"] = _sample(whole) / scale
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
            self._pending, self._losses = [], []
            return
        gradients = {
            name: value.grad
            for name, value in reversed(self._parameters.items())
            if value.grad is not None
        }
        self._observe(
            len(self._trace["steps"]) + 1,
            "GRADIENT",
            gradients,
            1 if scale is None else scale.item(),
        )
        self._trained |= gradients.keys()

    def _after_update(self) -> None:
        if not self._is_recording or self._is_skipped:
            return
        steps = self._trace["steps"]
        losses = [float(_whole(loss)) / self._scale for loss in self._losses]
        loss = sum(losses) if len(losses) == len(self._pending) else math.nan
        shares = _of_all_ranks((self._pending, self._trace["draws_random_numbers"], loss))
        batches = [batch for pending, _, _ in shares for batch in pending]
        self._pending, self._losses = [], []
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
        # DDP and FSDP average the ranks' gradients.
        if math.isfinite(loss := sum(own for _, _, own in shares) / len(shares)):
            steps[-1]["loss"] = loss
        self._trace["draws_random_numbers"] = any(draws for _, draws, _ in shares)
        self._trace["precision"] = next(
            name for dtype, name in _PRECISIONS.items() if dtype in self._dtypes
        )
        self._record_for_single_steps(step)
        if self._writes:
            self._batches += batches
            self._write_steps()
        if step == self._most_steps:
            self._stop()

    def _record_for_single_steps(self, step: int) -> None:
        """Writes what lets each step of a script in fp32 be judged alone. Collective."""
        is_fp32 = self._trace["precision"] == "fp32" and not self._trace["draws_random_numbers"]
        remedy = ""
        if self._has_loose_sums:
            remedy = "use no channels-last layout on a CPU"
        elif _rounds_products(self._model):
            remedy = "let no product round its operands to TF32 or bf16"
        if self._is_plain_fp32 and is_fp32 and remedy:
            warnings.warn(
                "the script rounds more than fp32 must, which hides small faults; for a firm "
                f"verdict, {remedy}",
                stacklevel=1,
            )
        self._is_plain_fp32 = all(_of_all_ranks(self._is_plain_fp32 and is_fp32 and not remedy))
        most = min(self._most_steps, _MOST_STEPS_WITH_WEIGHTS) if self._is_plain_fp32 else 0
        self._trace["steps_with_weights"] = min(step, most)
        self._write_samples(step)
        if step < most:
            trained = {k: v for k, v in self._parameters.items() if k in self._trained}
            self._write_whole(f"step-{step}-weights.safetensors", trained)

    def _write_steps(self) -> None:
        write_tensors(self._folder / "batches.safetensors", _joined(self._batches))
        sketches = {name: torch.from_numpy(sums) for name, sums in self._sketches.items()}
        write_tensors(self._folder / "sketches.safetensors", sketches)
        draft = self._folder / ".draft"
        draft.write_text(json.dumps(self._trace, indent=1) + "\n")
        draft.replace(self._folder / "trace.json")

    def _stop(self) -> None:
        self._is_recording = False
        self._batches, self._sketches, self._samples = [], {}, {}
        for buffer in self._widened:
            buffer.data = buffer.float()
        for hook in self._hooks:
            hook.remove()
        # A thread of Gloo may still have to free our last tensors, for which it needs Python. It
        # aborts the process if the script exits first.
        if dist.is_initialized():
            dist.barrier()
