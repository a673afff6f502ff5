"""Writes a safetensors file one tensor at a time, so that its tensors need not fit in memory."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch

_DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
    torch.complex64: "C64",
}


def _header(tensors: Mapping[str, torch.Tensor]) -> bytes:
    entries, end = {}, 0
    for name, tensor in tensors.items():
        if tensor.dtype not in _DTYPE_NAMES:
            raise ValueError(f"{name} has the dtype {tensor.dtype}, which a trace cannot hold")
        begin, end = end, end + tensor.numel() * tensor.element_size()
        entries[name] = {
            "dtype": _DTYPE_NAMES[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": [begin, end],
        }
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def write_tensors(
    path: Path, tensors: Mapping[str, torch.Tensor], values: Iterable[torch.Tensor] | None = None
) -> None:
    """Writes `tensors` to `path`, which appears only once it is complete.

    If `values` is given, `tensors` gives only the names, shapes and dtypes, and `values` yields
    each whole tensor on the CPU, in the same order.
    """
    draft = path.with_name(".draft")
    with open(draft, "wb") as file:
        file.write(_header(tensors))
        for value in tensors.values() if values is None else values:
            if value.numel() > 0:
                file.write(value.contiguous().view(-1).view(torch.uint8).numpy().data)
    draft.replace(path)
