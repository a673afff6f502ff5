"""Builds the spec of a fork and prepares its new data, as client/fork_command.cc does."""

import posixpath
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from google.protobuf import json_format

from lockstep import _job_file, _model_folder
from lockstep._prepare import sweep
from lockstep._prepare.job import prepare_job
from lockstep._prepare.result import PreparedJob
from lockstep._prepare.sources import data_of, has_dataset
from lockstep._weights.downloads import Downloader
from lockstep.v1.file_service_pb2 import LocateFileRequest
from lockstep.v1.job_pb2 import Job, Run
from lockstep.v1.job_spec_pb2 import JobSpec


def spec_of_fork(parent: Job, run: Run, settings: Mapping[str, Any]) -> JobSpec:
    """Returns the run's spec under the job's name, with the settings applied."""
    spec = JobSpec()
    spec.CopyFrom(run.spec)
    for field in ("name", "sweep", "profile"):
        spec.ClearField(field)
    if parent.spec.HasField("name"):
        spec.name = parent.name
    for path, value in settings.items():
        _job_file.set_field(spec, path, value)
    for path in settings:
        if swept := [one for one in spec.sweep if f"{path}.".startswith(f"{one}.")]:
            raise _job_file.JobError(f"{path} has no effect, as the sweep replaces {swept[0]}")
    return spec


def _fetch_tokenizer(downloader: Downloader, parent: Job, path: str, folder: Path) -> None:
    """Downloads the config and the tokenizer that the parent has in its input `path`."""
    inside = posixpath.join(path, "")
    for one in parent.inputs:
        name = one.member if one.path == path else ""
        if one.path.startswith(f"{inside}additional_chat_templates/"):
            name = one.path.removeprefix(inside)
        if name == "config.json" or _model_folder.is_companion(name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with (folder / name).open("wb") as file:
                downloader.download(LocateFileRequest(digest=one.digest, team=parent.team), file)


def prepare_data(downloader: Downloader, parent: Job, spec: JobSpec, start: Path) -> PreparedJob:
    """Prepares the new data of a fork with the parent's tokenizers, and leaves its model alone."""
    job = json_format.MessageToDict(spec, preserving_proto_field_name=True)
    sweep.check_values(job)
    known = {one.path for one in parent.inputs}
    tokenizers = {data.get("tokenizer_folder", "") for data in data_of(job).values()}
    if not has_dataset(job) and not any(name.startswith("hf://") for name in tokenizers - known):
        return PreparedJob(job)
    model = job.setdefault("model", {})
    model.pop("weights", None)
    model.get("lora", {}).pop("from", None)
    places = [(model, "hugging_face")]
    places += [(data, "tokenizer_folder") for data in data_of(job).values()]
    # Maps the place of each temporary copy to the parent's path.
    copies: dict[str, str] = {}
    with tempfile.TemporaryDirectory() as scratch:
        for number, (message, key) in enumerate(places):
            if message.get(key) in known:
                folder = Path(scratch) / str(number)
                _fetch_tokenizer(downloader, parent, message[key], folder)
                copies[str(folder)], message[key] = message[key], str(folder)
        prepared = prepare_job(job, start, "preparing")
    prepared.job["model"] = json_format.MessageToDict(spec.model, preserving_proto_field_name=True)
    for data in data_of(prepared.job).values():
        if data.get("tokenizer_folder") in copies:
            data["tokenizer_folder"] = copies[data["tokenizer_folder"]]
    return prepared
