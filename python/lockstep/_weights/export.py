"""Writes a checkpoint as a folder that Transformers, PEFT or `load_state_dict` loads."""

import contextlib
import dataclasses
import functools
import math
import os
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import IO, Any

from lockstep import _model_folder
from lockstep._errors import listed
from lockstep._weights import folder as folders
from lockstep._weights import layout
from lockstep._weights.downloads import CALL_SECONDS, Downloader
from lockstep._weights.dtypes import Array, convert, is_float, numpy_dtype
from lockstep._weights.merger import Merger
from lockstep._weights.overrides import json_text
from lockstep._weights.reader import MERGE_WITH_PEFT, Reader, Span
from lockstep._weights.side_files import ROOT_PREFIX, files_beside_weights
from lockstep.status import find_run
from lockstep.v1.checkpoint_pb2 import Checkpoint
from lockstep.v1.job_pb2 import Job
from lockstep.v1.job_service_pb2 import GetCheckpointRequest
from lockstep.v1.job_spec_pb2 import Model

# As in common/version.h.
_FORMAT_VERSIONS = (1, 2)
_TRANSFORMERS_FILE_BYTES = 5_000_000_000
# How safetensors and config.json spell each value of `dtype`.
_DTYPES = {
    None: ("", ""),
    "bf16": ("BF16", "bfloat16"),
    "fp16": ("F16", "float16"),
    "fp32": ("F32", "float32"),
    "fp64": ("F64", "float64"),
}

_Files = dict[str, dict[str, layout.Output]]


@dataclasses.dataclass(frozen=True)
class Exported:
    """The step of the checkpoint that was read, and what the user should be warned of."""

    step: int
    warnings: list[str]


def _check_options(model: Model, merge: bool, dtype: str | None, size: int | None) -> None:
    if dtype not in _DTYPES:
        raise ValueError(f"dtype is {dtype!r}; give one of {listed(filter(None, _DTYPES))}")
    if size is not None and (not isinstance(size, int) or size < 1):
        raise ValueError(f"max_shard_size is {size!r}; give a positive number of bytes")
    if not merge:
        if model.HasField("lora") and size is not None:
            raise ValueError(
                "PEFT reads an adapter from one file; leave out max_shard_size, or give merge=True"
            )
        return
    if not model.HasField("lora"):
        raise ValueError(
            "merge needs a job with model.lora; without it, an export is the whole model"
        )
    reads_folder = model.init != Model.RANDOM and not model.HasField("weights")
    base = model.hugging_face if reads_folder else getattr(model.weights, "from")
    if base.startswith(ROOT_PREFIX):
        raise ValueError(
            f"merge cannot download the base from the data root {base}; {MERGE_WITH_PEFT} where "
            "the base is"
        )


def _write_weights(
    reader: Reader, merger: Merger | None, files: _Files, drafts: Mapping[str, IO[bytes]]
) -> None:
    overflows: dict[str, str] = {}

    def write(file: IO[bytes], at: int, dtype: str, span: Span, first: int, values: Array) -> None:
        if merger:
            values = merger.merge(span.tensor.name, first, values)
        try:
            values = convert(values, span.tensor.dtype, dtype)
        except OverflowError as error:
            overflows.setdefault(span.tensor.name, str(error))
            return
        file.seek(at + (first - span.offset) * values.itemsize)
        file.write(values.tobytes())

    wanted = []
    for name, outputs in files.items():
        at = drafts[name].write(layout.header_of(outputs))
        for output in outputs.values():
            for span in output.spans:
                wanted.append(
                    (span, functools.partial(write, drafts[name], at, output.dtype, span))
                )
                at += span.length * numpy_dtype(output.dtype).itemsize
    reader.read(wanted)
    if overflows:
        raise ValueError(
            "dtype would make finite values infinite; choose a dtype with a wider range, or "
            "exclude those tensors:\n  "
            + listed((f"{name} {words}" for name, words in sorted(overflows.items())), "\n  ")
        )


def _write_folder(reader: Reader, files: _Files, texts: dict[str, bytes], merge: bool) -> list[str]:
    """Writes the weights and the other files, none before all are complete. Returns warnings."""
    entry = next(iter(files))
    if len(files) > 1:
        entry = _model_folder.INDEX
        texts = texts | {entry: json_text(layout.index_of(files))}
    folders.prepare(reader.folder, entry)
    with contextlib.ExitStack() as stack:
        drafts = {name: stack.enter_context(folders.draft(reader.folder)) for name in texts | files}
        for name, content in texts.items():
            drafts[name].write(content)
        scratch = stack.enter_context(tempfile.TemporaryFile(dir=reader.folder))
        _write_weights(reader, Merger(reader, scratch) if merge else None, files, drafts)
        return folders.commit(reader.folder, drafts, entry)


def export_checkpoint(
    jobs_stub: Any,
    files_stub: Any,
    persist: Callable[[Callable[[], Any]], Any],
    job: Job,
    folder: str | os.PathLike[str],
    *,
    run: str = "",
    step: int | None = None,
    merge: bool = False,
    dtype: str | None = None,
    exclude: Iterable[str] = (),
    max_shard_size: int | None = None,
) -> Exported:
    """Does what `lockstep export` does in its default format, under the flags of the same names.

    `persist` makes a call, and repeats it while the coordinator is out of reach. `max_shard_size`
    counts bytes. Bad arguments raise ValueError, and a damaged checkpoint raises OSError.
    """
    chosen = find_run(job, run)
    _check_options(chosen.spec.model, merge, dtype, max_shard_size)
    is_adapter = chosen.spec.model.HasField("lora") and not merge
    stored_dtype, config_dtype = _DTYPES[dtype]
    downloader = Downloader(files_stub, persist)
    with downloader.hold() as hold:
        request = GetCheckpointRequest(id=job.id, run=chosen.name, step=step, hold=hold)
        # The coordinator has checked the manifest before it stored it.
        checkpoint: Checkpoint = persist(
            lambda: jobs_stub.GetCheckpoint(request, timeout=CALL_SECONDS)
        )
        if checkpoint.format_version not in _FORMAT_VERSIONS:
            raise ValueError(
                f"the checkpoint has format version {checkpoint.format_version}, which this "
                "release does not read; upgrade Lockstep"
            )
        outputs = (layout.outputs_of_adapter if is_adapter else layout.outputs_of_model)(checkpoint)
        outputs = layout.choose(outputs, [exclude] if isinstance(exclude, str) else exclude)
        for output in outputs.values():
            if stored_dtype and is_float(output.dtype):
                output.dtype = stored_dtype
        usual = _TRANSFORMERS_FILE_BYTES if checkpoint.config_json else math.inf
        files = (
            {folders.ADAPTER_WEIGHTS: outputs}
            if is_adapter
            else layout.split_into_files(outputs, max_shard_size or usual)
        )
        texts, warnings = files_beside_weights(
            downloader, job, chosen.spec, checkpoint, is_adapter, config_dtype
        )
        reader = Reader(downloader, job, checkpoint, Path(folder))
        return Exported(checkpoint.step, warnings + _write_folder(reader, files, texts, merge))
