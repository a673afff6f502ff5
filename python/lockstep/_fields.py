"""Finds the inputs of a job, by the option `input` that job_spec.proto gives its fields."""

from collections.abc import Iterator

from google.protobuf import json_format
from google.protobuf.message import Message

from lockstep._job_file import set_field
from lockstep.v1 import job_spec_pb2
from lockstep.v1.job_spec_pb2 import FieldRole, JobSpec

_TRACE_FILES = ("trace.json", "initial.safetensors", "batches.safetensors", "sketches.safetensors")


def _paths(message: Message) -> Iterator[tuple[str, int]]:
    """Yields each path that is set in `message`, at any depth, with its `FieldRole.Input`."""
    for field, content in message.ListFields():
        # A repeated field holds a sequence of such values.
        values = [content] if isinstance(content, str | Message) else content
        kind = field.GetOptions().Extensions[job_spec_pb2.input]
        nested = field.message_type
        if kind not in (FieldRole.INPUT_UNSPECIFIED, FieldRole.NOT_A_PATH):
            yield from ((path, kind) for path in values if path)
        elif nested and nested.file.name == field.file.name and not nested.GetOptions().map_entry:
            for value in values:
                yield from _paths(value)


def variants(spec: JobSpec) -> Iterator[JobSpec]:
    """Yields the job itself, or for a sweep enough of its runs that each value occurs in one."""
    sweep = {path: json_format.MessageToDict(spec.sweep[path]) for path in sorted(spec.sweep)}
    # The coordinator refuses a path that has no values.
    first = {path: values[0] for path, values in sweep.items() if values}
    changes = [{path: value} for path, values in sweep.items() for value in values[1:]]
    for change in [{}, *changes]:
        run = JobSpec()
        run.CopyFrom(spec)
        for path, value in (first | change).items():
            set_field(run, path, value)
        yield run


def uploads(spec: JobSpec) -> dict[str, int]:
    """Maps each path that a client must upload to its `FieldRole.Input`.

    That covers all runs of a comparison. The files that every trace has are listed besides its
    folder, and paths in a data root are left out.
    """
    found: dict[str, int] = {}
    for path, kind in _paths(spec):
        if path.startswith("root://"):
            continue
        found[path] = kind
        for file in _TRACE_FILES if kind == FieldRole.TRACE_FOLDER else ():
            found[f"{path.removesuffix('/')}/{file}"] = FieldRole.SINGLE_FILE
    return found
