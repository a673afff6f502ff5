"""Adds an adapter to its base's weights, with the arithmetic of client/export/merger.h."""

import functools
from typing import IO

import numpy as np

from lockstep._weights.dtypes import Array, numpy_dtype
from lockstep._weights.reader import Reader, Span, tensors_by_name


class Merger:
    """Keeps the adapter in the file `scratch`, and only one layer's matrices in memory."""

    def __init__(self, reader: Reader, scratch: IO[bytes]) -> None:
        adapter = reader.checkpoint.adapter
        self._scale = adapter.scale
        self._layers = {layer.weight: layer for layer in adapter.layers}
        self._tensors = tensors_by_name(reader.checkpoint)
        self._scratch = scratch
        self._positions: dict[str, int] = {}
        self._current: tuple[str, Array, Array] | None = None
        wanted, end = [], 0
        for name in (name for layer in adapter.layers for name in (layer.a, layer.b)):
            span = Span.whole(self._tensors[name])
            wanted.append((span, functools.partial(self._keep, end)))
            self._positions[name] = end
            end += span.length * numpy_dtype(span.tensor.dtype).itemsize
        reader.read(wanted)

    def merge(self, weight: str, first: int, values: Array) -> Array:
        """Returns the merged `values`, which are the elements of `weight` from `first` on."""
        if weight not in self._layers:
            return values
        left, right = self._factors(weight)
        row, column = divmod(first, right.shape[1])
        rows = left[row : (first + values.size - 1) // right.shape[1] + 1]
        if len(rows) == 1:
            right, column = right[:, column : column + values.size], 0
        # A matrix product would add in an order that depends on the processor.
        sums = np.zeros((len(rows), right.shape[1]), values.dtype)
        with np.errstate(all="ignore"):
            for k in range(len(right)):
                sums += rows[:, k, None] * right[k]
            update = sums.ravel()[column : column + values.size]
            merged: Array = values + values.dtype.type(self._scale) * update
        return merged

    def _keep(self, position: int, first: int, values: Array) -> None:
        self._scratch.seek(position + first * values.itemsize)
        self._scratch.write(values.tobytes())

    def _matrix(self, name: str) -> Array:
        tensor = self._tensors[name]
        dtype = numpy_dtype(tensor.dtype)
        self._scratch.seek(self._positions[name])
        content = self._scratch.read(Span.whole(tensor).length * dtype.itemsize)
        return np.frombuffer(content, dtype).reshape(tuple(tensor.shape))

    def _factors(self, weight: str) -> tuple[Array, Array]:
        """Returns the two matrices whose product has the weight's shape."""
        if self._current is None or self._current[0] != weight:
            layer = self._layers[weight]
            a, b = self._matrix(layer.a), self._matrix(layer.b)
            self._current = (weight, a.T, b.T.copy()) if layer.is_transposed else (weight, b, a)
        return self._current[1:]
