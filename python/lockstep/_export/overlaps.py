"""Finds tensors that share memory, which a job would store apart."""

import collections
import itertools
from collections.abc import Mapping

import torch

from lockstep._export.refusal import ExportError


def _bytes_in(marks: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """Views the elements of `marks`, one for each byte of the storage, that the tensor covers."""
    size = tensor.element_size()
    strides = [stride * size for stride in tensor.stride()]
    return marks.as_strided((*tensor.shape, size), (*strides, 1), tensor.storage_offset() * size)


def _overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    marks = torch.zeros(a.untyped_storage().nbytes(), dtype=torch.bool)
    _bytes_in(marks, a).fill_(True)
    return bool(_bytes_in(marks, b).any())


def refuse_overlaps(tensors: Mapping[str, torch.Tensor], changing: set[str]) -> None:
    """Refuses two tensors that overlap, if training changes one. Tied names are one tensor."""
    by_storage: dict[int, dict[int, str]] = collections.defaultdict(dict)
    for name, tensor in tensors.items():
        if tensor.layout == torch.strided and tensor.numel() and not tensor.is_meta:
            by_storage[tensor.untyped_storage().data_ptr()].setdefault(id(tensor), name)
    for group in by_storage.values():
        # A flat tensor may have many views, so each is tested against the union of the others.
        names = sorted(group.values(), key=lambda name: name not in changing)
        if len(names) < 2:
            continue
        marks = torch.zeros(tensors[names[0]].untyped_storage().nbytes(), dtype=torch.bool)
        for index, name in enumerate(names):
            covered = _bytes_in(marks, tensors[name])
            if covered.any():
                earlier = itertools.islice(names, index)
                other = next(one for one in earlier if _overlap(tensors[one], tensors[name]))
                raise ExportError(
                    f"{other} and {name} are two tensors in the same memory, so in PyTorch each "
                    "changes with the other, and in a job neither would. Keep one, and compute the "
                    "other from it in the forward (as `weight.t()` or `weight.detach()`), or tie "
                    "them with `b.weight = a.weight`, or part them with clone()"
                )
            if name in changing:
                covered.fill_(True)
