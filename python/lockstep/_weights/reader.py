"""Reads a checkpoint's tensors from its shards, and its frozen ones from the job's inputs."""

import collections
import contextlib
import dataclasses
import json
import math
import posixpath
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO

import numpy as np

from lockstep._weights.downloads import DamageError, Downloader
from lockstep._weights.dtypes import Array, convert, is_float, numpy_dtype
from lockstep.v1.checkpoint_pb2 import Checkpoint
from lockstep.v1.file_service_pb2 import LocateFileRequest
from lockstep.v1.job_pb2 import Job

_CHUNK_ELEMENTS = 1 << 16
MERGE_WITH_PEFT = "export the adapter, and merge it with PEFT's merge_and_unload"


@dataclasses.dataclass(frozen=True)
class Span:
    """Consecutive elements of a checkpoint's tensor."""

    tensor: Checkpoint.Tensor
    offset: int
    length: int

    @staticmethod
    def whole(tensor: Checkpoint.Tensor) -> "Span":
        return Span(tensor, 0, math.prod(tensor.shape))


# Takes the index of an element in its tensor, and the values from there on in the tensor's dtype.
Take = Callable[[int, Array], None]


def tensors_by_name(checkpoint: Checkpoint) -> dict[str, Checkpoint.Tensor]:
    tensors = [*checkpoint.tensors, *(frozen.tensor for frozen in checkpoint.frozen_tensors)]
    return {tensor.name: tensor for tensor in tensors}


def _ranges_of_piece(piece: Checkpoint.Piece, span: Span) -> Iterator[tuple[int, int, int]]:
    """Yields each shared range: its start in the tensor and in the piece, and its length."""
    period = width = math.prod(span.tensor.shape)
    begin = piece.stripe.begin
    if piece.HasField("stripe"):
        period, width = piece.stripe.period, piece.stripe.width

    def in_stripe(index: int) -> int:
        return int(index // period * width + min(max(index % period - begin, 0), width))

    at = max(piece.offset, in_stripe(span.offset))
    end = min(piece.offset + piece.length, in_stripe(span.offset + span.length))
    while at < end:
        length = min(width - at % width, end - at)
        yield at // width * period + begin + at % width, at - piece.offset, length
        at += length


def _pass_on(file: IO[bytes], position: int, dtype: str, span: Span, take: Take) -> None:
    """Reads the span's elements, which the file holds as `dtype` from `position` on."""
    tensor, stored = span.tensor, numpy_dtype(dtype)
    if dtype != tensor.dtype and not (is_float(dtype) and is_float(tensor.dtype)):
        raise ValueError(
            f"{tensor.name} is {dtype} in its file, but {tensor.dtype} in the model; "
            + MERGE_WITH_PEFT
        )
    file.seek(position)
    for done in range(0, span.length, _CHUNK_ELEMENTS):
        count = min(_CHUNK_ELEMENTS, span.length - done)
        values = np.frombuffer(file.read(count * stored.itemsize), stored, count)
        take(span.offset + done, convert(values, dtype, tensor.dtype))


@dataclasses.dataclass(frozen=True)
class Reader:
    """Keeps one downloaded file at a time, in `folder`, and checks it before it uses it."""

    downloader: Downloader
    job: Job
    checkpoint: Checkpoint
    folder: Path

    def read(self, wanted: Iterable[tuple[Span, Take]]) -> None:
        """Passes on every element of each span once, in no particular order."""
        by_name = collections.defaultdict(list)
        for span, take in wanted:
            by_name[span.tensor.name].append((span, take))
        for shard in self.checkpoint.shards:
            if any(by_name[piece.tensor] for piece in shard.pieces):
                self._read_shard(shard, by_name)
        self._read_frozen(by_name)

    @contextlib.contextmanager
    def _fetch(self, source: LocateFileRequest, damage: str) -> Iterator[IO[bytes]]:
        """`damage` is the message for a damaged file, with CAUSE in the place of the cause."""
        with tempfile.TemporaryFile(dir=self.folder) as file:
            try:
                self.downloader.download(source, file)
            except DamageError as error:
                raise OSError(damage.replace("CAUSE", str(error))) from error
            file.seek(0)
            yield file

    def _read_shard(
        self, shard: Checkpoint.Shard, wanted: dict[str, list[tuple[Span, Take]]]
    ) -> None:
        damage = (
            f"the checkpoint of step {self.checkpoint.step} is damaged: CAUSE; export an earlier "
            "step, or resume the job so that it writes the checkpoint again"
        )
        source = LocateFileRequest(digest=shard.digest, checkpoint_id=self.checkpoint.id)
        with self._fetch(source, damage) as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
            for piece in shard.pieces:
                entry = header.get(piece.tensor, {})
                for span, take in wanted[piece.tensor]:
                    dtype = span.tensor.dtype
                    if (entry.get("dtype"), entry.get("shape")) != (dtype, [piece.length]):
                        raise OSError(
                            damage.replace("CAUSE", f"it lacks a piece of {piece.tensor}")
                        )
                    size = numpy_dtype(dtype).itemsize
                    for first, in_piece, length in _ranges_of_piece(piece, span):
                        position = start + entry["data_offsets"][0] + in_piece * size
                        _pass_on(file, position, dtype, Span(span.tensor, first, length), take)

    def _read_frozen(self, wanted: dict[str, list[tuple[Span, Take]]]) -> None:
        ranges = collections.defaultdict(list)
        for frozen in self.checkpoint.frozen_tensors:
            for span, take in wanted[frozen.tensor.name]:
                start = 0
                for extent in frozen.extents:
                    first = max(start, span.offset)
                    length = min(start + extent.elements, span.offset + span.length) - first
                    if length > 0:
                        at = extent.offset + (first - start) * numpy_dtype(extent.dtype).itemsize
                        shared = Span(span.tensor, first, length)
                        ranges[extent.path, extent.member].append((at, extent.dtype, shared, take))
                    start += extent.elements
        digests = {(one.path, one.member): one.digest for one in self.job.inputs}
        for key, of_file in ranges.items():
            name = posixpath.join(*filter(None, key))
            if key not in digests:
                raise ValueError(
                    f"merge needs {name}, which the coordinator does not store; {MERGE_WITH_PEFT}"
                )
            source = LocateFileRequest(digest=digests[key], team=self.job.team)
            damage = f"cannot read the base model's {name}: CAUSE; {MERGE_WITH_PEFT}"
            with self._fetch(source, damage) as file:
                for one in of_file:
                    _pass_on(file, *one)
