"""Finds the inputs of a job, by the option `input` that job_spec.proto gives its fields."""

from collections.abc import Iterator

from google.protobuf.message import Message

from lockstep.v1 import job_spec_pb2
from lockstep.v1.job_spec_pb2 import FieldRole, JobSpec

_TRACE_FILES = ("trace.json", "initial.safetensors", "batches.safetensors", "sketches.safetensors")


def _paths(message: Message) -> Iterator[tuple[str, int]]:
    for field, content in message.ListFields():
        values = content if field.is_repeated else [content]
        if nested := field.message_type:
            if nested.file is JobSpec.DESCRIPTOR.file and not nested.GetOptions().map_entry:
                for value in values:
                    yield from _paths(value)
            continue
        kind = field.GetOptions().Extensions[job_spec_pb2.input]
        if kind not in (FieldRole.INPUT_UNSPECIFIED, FieldRole.NOT_A_PATH):
            yield from ((path, kind) for path in values if path)


def uploads(spec: JobSpec) -> dict[str, int]:
    """Maps each path that a client must upload to its `FieldRole.Input`.

    That covers all runs of a comparison. A trace is listed file by file, and paths in a data root
    are left out.
    """
    found: dict[str, int] = {}
    for path, kind in _paths(spec):
        if path.startswith("root://"):
            continue
        if kind != FieldRole.TRACE_FOLDER:
            found[path] = kind
            continue
        for file in _TRACE_FILES:
            found[f"{path.removesuffix('/')}/{file}"] = FieldRole.SINGLE_FILE
    return found
