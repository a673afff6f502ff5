"""Hands the reference the script's weights one at a time, and keeps sketches of their gradients.

So the reference never holds a whole model, or its gradient, unless the script's own rank does.
"""

import ctypes
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import _disable_current_modes

from lockstep._sketch import SIZE, sketch
from lockstep._watch.records import sample
from lockstep._watch.weights import Weight, Weights


def bytes_of(dense: torch.Tensor) -> Any:
    """Returns a buffer over a contiguous CPU tensor, which must outlive it."""
    return (ctypes.c_char * dense.nbytes).from_address(dense.data_ptr())


class WeightStore:
    """The weights at the start of a step. Sharded ones lie in a folder that all ranks share."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, Path] = {}
        self._frozen: dict[str, torch.Tensor] = {}

    def update(self, weights: Weights) -> dict[str, torch.Tensor]:
        """Takes in the current weights, and returns their samples. Every rank must call it."""
        is_sharded = any(weight.is_sharded for weight in weights.all)
        if is_sharded:
            dist.barrier()
        samples = {}
        for weight in weights.all:
            whole = weight.whole(weight.held)
            whole = torch.empty(weight.shape) if whole is None else whole
            samples[weight.name] = sample(whole)
            known = self._frozen.pop(weight.name, None)
            if not weight.held.requires_grad:
                self._frozen[weight.name] = samples[weight.name]
            if not weight.is_sharded:
                continue
            file = self._files.setdefault(weight.name, self._folder / str(len(self._files)))
            is_stored = known is not None and torch.equal(known, samples[weight.name])
            if not is_stored and int(file.name) % dist.get_world_size() == dist.get_rank():
                file.unlink(missing_ok=True)
                dense = whole.cpu().contiguous()
                file.write_bytes(bytes_of(dense))
        if is_sharded:
            dist.barrier()
        return samples

    def read(self, weight: Weight, dtype: torch.dtype) -> torch.Tensor:
        """Returns a copy, as a model may write to its weights."""
        if weight.is_sharded:
            file, elements = str(self._files[weight.name]), weight.shape.numel()
            mapped = torch.from_file(file, False, elements, dtype=weight.held.dtype, device="cpu")
            source = mapped.view(weight.shape)
        else:
            source = weight.held.detach()
        dtype = dtype if source.is_floating_point() else source.dtype
        return source.to(weight.device, dtype, copy=True)


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, reader: "WeightReader", weight: Weight) -> Any:
        ctx.reader, ctx.weight = reader, weight
        ctx.set_materialize_grads(False)
        return reader.values_of(weight).detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> Any:
        if gradient is not None:
            ctx.reader.add_gradient(ctx.weight, gradient)
        return None, None, None


class WeightReader:
    """The weights of one pass of the reference."""

    def __init__(self, store: WeightStore, weights: Weights, is_exact: bool) -> None:
        self.weights = weights
        self._store, self._is_exact = store, is_exact
        self._rows = {weight: row for row, weight in enumerate(weights.trained())}
        # Every trained weight is a function of this leaf, so one backward reaches them all.
        self._anchor = torch.zeros((), requires_grad=True)
        self._last: tuple[Weight, torch.Tensor] | None = None
        self._sketches = torch.empty(0)

    def __call__(self, weight: Weight) -> torch.Tensor:
        if weight in self._rows:
            return _Read.apply(self._anchor, self, weight)
        return self.values_of(weight).detach()

    def values_of(self, weight: Weight) -> torch.Tensor:
        if self._last is None or self._last[0] is not weight:
            with _disable_current_modes(), torch._C.DisableTorchFunction():
                values = self._store.read(weight, torch.float64 if self._is_exact else weight.dtype)
                values.untyped_storage().lockstep_weight = (weight, values._version)
            self._last = (weight, values)
        return self._last[1]

    def add_gradient(self, weight: Weight, gradient: torch.Tensor) -> None:
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            self._sketches[self._rows[weight]] += sketch(gradient.to_dense())[1:]

    def gradient_sketches(self, outputs: list[Any], cotangents: list[torch.Tensor]) -> torch.Tensor:
        """Runs a backward, and returns a table of the sketches of the weights' gradients."""
        self._sketches = torch.zeros(len(self._rows), SIZE, dtype=torch.float64, device="cpu")
        torch.autograd.grad(outputs, self._anchor, cotangents, retain_graph=True, allow_unused=True)
        return self._sketches

    def forgetting(self) -> Any:
        """A context in which autograd saves no weight, but reads it again for the backward."""

        def pack(tensor: torch.Tensor) -> Any:
            storage = tensor.untyped_storage() if tensor.layout == torch.strided else None
            weight, version = getattr(storage, "lockstep_weight", (None, None))
            if version != tensor._version or tensor.is_complex():
                return tensor.detach()
            return weight, tensor.shape, tensor.stride(), tensor.storage_offset()

        def unpack(saved: Any) -> torch.Tensor:
            if isinstance(saved, torch.Tensor):
                return saved
            return self.values_of(saved[0]).as_strided(*saved[1:])

        return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
