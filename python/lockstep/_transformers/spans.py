"""Follows where elements go while Transformers converts tensors that are on the meta device."""

import bisect
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

# A conversion that scatters a tensor more finely, as a transposition does, is not followed.
_MOST_RUNS = 1024


class Span(NamedTuple):
    """Consecutive elements of a named tensor, in row-major order."""

    tensor: str
    offset: int
    length: int


def _joined(spans: Iterator[Span]) -> list[Span]:
    joined: list[Span] = []
    for span in spans:
        last = joined[-1] if joined else None
        if last and (last.tensor, last.offset + last.length) == (span.tensor, span.offset):
            joined[-1] = last._replace(length=last.length + span.length)
        else:
            joined.append(span)
    return joined


class _Content:
    """The spans that a dense tensor consists of."""

    def __init__(self, spans: list[Span]) -> None:
        self._spans = spans
        self._starts = [0, *itertools.accumulate(span.length for span in spans)]

    def between(self, begin: int, end: int) -> Iterator[Span]:
        index = bisect.bisect_right(self._starts, begin) - 1
        while begin < end:
            span, start = self._spans[index], self._starts[index]
            length = min(end, start + span.length) - begin
            yield Span(span.tensor, span.offset + begin - start, length)
            begin, index = begin + length, index + 1


class SpanTracker(TorchDispatchMode):
    """While it is active, copies and joins of the tensors that `source` has made are followed."""

    def __init__(self) -> None:
        super().__init__()
        # By the address of a storage, which the tensor beside its content keeps alive.
        self._contents: dict[int, tuple[torch.Tensor, _Content]] = {}

    def _note(self, tensor: torch.Tensor, spans: list[Span]) -> None:
        self._contents[tensor.untyped_storage()._cdata] = tensor, _Content(spans)

    def source(self, name: str, shape: Any) -> torch.Tensor:
        tensor = torch.empty(shape, device="meta")
        self._note(tensor, [Span(name, 0, tensor.numel())])
        return tensor

    def spans_of(self, tensor: torch.Tensor) -> list[Span] | None:
        """Says which elements of the sources a tensor holds, or returns None if that is unknown."""
        _, content = self._contents.get(tensor.untyped_storage()._cdata, (None, None))
        dims = [pair for pair in zip(tensor.shape, tensor.stride(), strict=True) if pair[0] != 1]
        run = 1
        while dims and dims[-1][1] == run:
            run *= dims.pop()[0]
        if content is None or math.prod(size for size, _ in dims) > _MOST_RUNS:
            return None
        steps = itertools.product(*([i * stride for i in range(size)] for size, stride in dims))
        starts = (tensor.storage_offset() + sum(offsets) for offsets in steps)
        return _joined(span for start in starts for span in content.between(start, start + run))

    def _note_join(self, result: torch.Tensor, parts: list[torch.Tensor], dim: int) -> None:
        runs = math.prod(result.shape[: dim % result.dim()])
        contents = [
            (_Content(spans), part.numel() // runs)
            for part in parts
            if runs <= _MOST_RUNS and (spans := self.spans_of(part))
        ]
        if len(contents) == len(parts):
            pieces = (
                one.between(run * width, (run + 1) * width)
                for run in range(runs)
                for one, width in contents
            )
            self._note(result, _joined(itertools.chain.from_iterable(pieces)))

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        name = func._schema.name
        if func._schema.is_mutable:
            self._contents.pop(args[0].untyped_storage()._cdata, None)
        elif name in ("aten::clone", "aten::_to_copy") and result.is_contiguous():
            self._note_join(result[None], [args[0]], 0)
        elif name in ("aten::cat", "aten::stack") and result.is_contiguous():
            self._note_join(result, args[0], args[1] if len(args) > 1 else 0)
        return result
