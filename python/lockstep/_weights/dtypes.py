"""Holds safetensors' elements in NumPy arrays, and converts floats as PyTorch does."""

from typing import Any

import numpy as np

Array = np.ndarray[Any, np.dtype[Any]]

# NumPy has no bfloat16, so such elements are held as their bits.
_FLOATS = {"BF16": "<u2", "F16": "<f2", "F32": "<f4", "F64": "<f8"}


def is_float(dtype: str) -> bool:
    return dtype in _FLOATS


def numpy_dtype(dtype: str) -> np.dtype[Any]:
    """Integers and booleans are only ever copied, so just their size matters."""
    return np.dtype(_FLOATS.get(dtype) or f"V{1 if dtype == 'BOOL' else int(dtype[1:]) // 8}")


def _widened(values: Array, dtype: str) -> Array:
    return (values.astype("<u4") << 16).view("<f4") if dtype == "BF16" else values


def convert(values: Array, source: str, target: str) -> Array:
    """Rounds to the nearest even, and from 64 to 16 bits by way of 32.

    Raises OverflowError, with the value, if a finite one would become infinite.
    """
    if source == target:
        return values
    before = _widened(values, source)
    with np.errstate(all="ignore"):
        after: Array = before.astype("<f8" if target == "F64" else "<f4", copy=False)
        if target == "BF16":
            bits = after.view("<u4")
            after = ((bits + (0x7FFF + (bits >> 16 & 1))) >> 16).astype("<u2")
            after[np.isnan(before)] = 0x7FC0
        elif target == "F16":
            after = np.where(np.isnan(after), np.copysign(np.float32("nan"), after), after)
            after = after.astype("<f2")
        overflowed = before[np.isinf(_widened(after, target)) & np.isfinite(before)]
    if overflowed.size:
        raise OverflowError(f"holds {overflowed[0]:g}")
    return after
