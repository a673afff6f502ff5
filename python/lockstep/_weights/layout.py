"""Says which tensors an export has, where their elements come from, and which file each goes to."""

import dataclasses
import fnmatch
import json
import math
from collections.abc import Iterable
from typing import Any

from lockstep._weights.dtypes import numpy_dtype
from lockstep._weights.folder import WHOLE
from lockstep._weights.reader import Span, tensors_by_name
from lockstep.v1.checkpoint_pb2 import Checkpoint


@dataclasses.dataclass
class Output:
    """A tensor of the export. Laid end to end, its spans are its elements."""

    dtype: str
    shape: list[int]
    spans: list[Span]

    @staticmethod
    def whole(tensor: Checkpoint.Tensor) -> "Output":
        return Output(tensor.dtype, list(tensor.shape), [Span.whole(tensor)])

    @property
    def size(self) -> int:
        return math.prod(self.shape) * numpy_dtype(self.dtype).itemsize


def outputs_of_adapter(checkpoint: Checkpoint) -> dict[str, Output]:
    tensors = tensors_by_name(checkpoint)
    return {key: Output.whole(tensors[name]) for key, name in checkpoint.adapter.peft_names.items()}


def outputs_of_model(checkpoint: Checkpoint) -> dict[str, Output]:
    """Lists the model's tensors as its files hold them, and without an adapter's matrices."""
    tensors, outputs = tensors_by_name(checkpoint), {}
    # These tensors go into others, and do not appear under their own names.
    converted = {name for layer in checkpoint.adapter.layers for name in (layer.a, layer.b)}
    for stored in checkpoint.file_tensors:
        spans = [Span(tensors[span.tensor], span.offset, span.length) for span in stored.spans]
        converted.update(span.tensor for span in stored.spans)
        outputs[stored.name] = Output(spans[-1].tensor.dtype, list(stored.shape), spans)
    for name, tensor in tensors.items():
        if tensor.in_model and name not in converted:
            outputs |= {one: Output.whole(tensor) for one in (name, *tensor.aliases)}
    return outputs


def choose(outputs: dict[str, Output], exclude: Iterable[str]) -> dict[str, Output]:
    """Returns the tensors that no glob matches, in the order of their names."""
    names = set(outputs)
    for glob in exclude:
        if not (matched := fnmatch.filter(outputs, glob)):
            raise ValueError(
                f"exclude: {glob} matches no tensor; they have names such as {min(outputs)}"
            )
        names.difference_update(matched)
    return {name: outputs[name] for name in sorted(names)}


def split_into_files(outputs: dict[str, Output], limit: float) -> dict[str, dict[str, Output]]:
    parts: list[dict[str, Output]] = [{}]
    filled = 0
    for name, output in outputs.items():
        if filled > 0 and filled + output.size > limit:
            parts.append({})
            filled = 0
        parts[-1][name] = output
        filled += output.size
    if len(parts) == 1:
        return {WHOLE: parts[0]}
    return {f"model-{i:05}-of-{len(parts):05}.safetensors": one for i, one in enumerate(parts, 1)}


def index_of(files: dict[str, dict[str, Output]]) -> dict[str, Any]:
    total = sum(output.size for part in files.values() for output in part.values())
    places = {name: file for file, part in files.items() for name in part}
    return {"metadata": {"total_size": total}, "weight_map": places}


def header_of(outputs: dict[str, Output]) -> bytes:
    """Returns the start of a safetensors file in which the tensors follow in their order."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, output in outputs.items():
        start, end = end, end + output.size
        header[name] = {"dtype": output.dtype, "shape": output.shape, "data_offsets": [start, end]}
    text = json.dumps(header, sort_keys=True, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
