"""A client of the coordinator. Failed calls raise `grpc.RpcError`."""

import hashlib
import math
import os
import re
import tempfile
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any

import grpc
from google.protobuf import json_format
from google.protobuf.descriptor import Descriptor

from lockstep import _channel, _fields, _images
from lockstep.v1 import admin_service_pb2_grpc, file_service_pb2_grpc, job_service_pb2_grpc
from lockstep.v1 import file_service_pb2 as files
from lockstep.v1 import job_service_pb2 as api
from lockstep.v1.job_pb2 import Event, InputFile, Job, LogLine, StepMetrics
from lockstep.v1.job_spec_pb2 import FieldRole, JobSpec, MeshShape

_CHUNK_BYTES = 1 << 20
_CALL_SECONDS = 60
_UNIT_SECONDS = {"": 1, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_MODEL_FILES = (
    "*.json",
    "*.jinja",
    "merges.txt",
    "model*.safetensors",
    "shard-*.safetensors",
    "tokenizer.model",
)


def _as_duration(value: object) -> object:
    """Converts seconds, or a time such as `1h30m`, to the JSON form of a Duration."""
    text, part = str(value).replace(" ", ""), r"(\d+(?:\.\d+)?)(ms|s|m|h|$)"
    if not re.fullmatch(f"(?:{part})+", text):
        return value
    return f"{sum(float(count) * _UNIT_SECONDS[unit] for count, unit in re.findall(part, text)):f}s"


def _as_proto_json(value: object, message: Descriptor) -> object:
    """Converts the content of a job file to the JSON form of `message`.

    A job file may spell enum values in lower case, and `{relu: {}}` as `relu`.
    """
    if message.full_name == "google.protobuf.Duration":
        return _as_duration(value)
    if (
        isinstance(value, str)
        and message.file.package == "lockstep.v1"
        and "kind" in message.oneofs_by_name
    ):
        return {value: {}}
    if isinstance(value, list):
        return [_as_proto_json(item, message) for item in value]
    if not isinstance(value, Mapping) or message.file.package != "lockstep.v1":
        return value
    result = dict(value)
    for field in message.fields:
        if field.enum_type and isinstance(value.get(field.name), str):
            result[field.name] = value[field.name].upper()
        elif field.message_type and field.name in value:
            result[field.name] = _as_proto_json(value[field.name], field.message_type)
    return result


def _chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield file.read(_CHUNK_BYTES)
        yield from iter(lambda: file.read(_CHUNK_BYTES), b"")


class Client:
    """A connection to the coordinator at `address`, which is `HOST:PORT`.

    The keyword arguments correspond to the command line's flags, and default to the same
    `LOCKSTEP_` environment variables. For calls that have no method here, `jobs_stub`,
    `files_stub` and `admin_stub` are the generated gRPC stubs.
    """

    def __init__(
        self,
        address: str,
        *,
        token: str | None = None,
        tls_ca: str | os.PathLike[str] | None = None,
        tls: bool = False,
        tls_server_name: str | None = None,
        insecure: bool = False,
    ) -> None:
        self._channel = _channel.open_channel(
            address, token, tls_ca, tls, tls_server_name, insecure
        )
        self.admin_stub = admin_service_pb2_grpc.AdminServiceStub(self._channel)
        self.jobs_stub = job_service_pb2_grpc.JobServiceStub(self._channel)
        self.files_stub = file_service_pb2_grpc.FileServiceStub(self._channel)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> "Client":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        self.close()

    def submit(
        self, job: JobSpec | Mapping[str, Any], folder: str | os.PathLike[str] = ".", team: str = ""
    ) -> Job:
        """Uploads the files of a job, whose relative paths start at `folder`, and queues it."""
        spec = job if isinstance(job, JobSpec) else JobSpec()
        if spec is not job:
            json_format.ParseDict(_as_proto_json(job, JobSpec.DESCRIPTOR), spec)
        inputs = []
        for path, kind in sorted(_fields.uploads(spec).items()):
            location = Path(folder) / Path(path).expanduser()
            if kind == FieldRole.IMAGE_FOLDER:
                with tempfile.TemporaryDirectory() as scratch:
                    _images.pack(location, Path(scratch) / "images.zip")
                    inputs.append(
                        InputFile(path=path, digest=self._upload(Path(scratch) / "images.zip"))
                    )
                continue
            members = {file.name for pattern in _MODEL_FILES for file in location.glob(pattern)}
            for member in sorted(members) or [""]:
                inputs.append(
                    InputFile(path=path, member=member, digest=self._upload(location / member))
                )
        request = api.CreateJobRequest(
            spec=spec, inputs=inputs, request_id=uuid.uuid4().hex, team=team
        )
        created: Job = self.jobs_stub.CreateJob(request, timeout=_CALL_SECONDS)
        return created

    def resume(
        self,
        job_id: str,
        mesh: Mapping[str, int] | None = None,
        steps: int | None = None,
        run: str = "",
        allow_other_numerics: bool = False,
    ) -> Job:
        """Queues a finished job again, so that it continues from its last checkpoint.

        `steps` is the new total number of steps. `mesh` replaces the mesh, in a comparison that of
        the run named `run`.
        """
        request = api.ResumeJobRequest(
            id=job_id,
            mesh=None if mesh is None else MeshShape(**mesh),
            steps=steps,
            run=run,
            allow_other_numerics=allow_other_numerics,
            request_id=uuid.uuid4().hex,
        )
        job: Job = self.jobs_stub.ResumeJob(request, timeout=_CALL_SECONDS)
        return job

    def get(self, job_id: str) -> Job:
        """Returns the current state of a job."""
        job: Job = self.jobs_stub.GetJob(api.GetJobRequest(id=job_id), timeout=_CALL_SECONDS)
        return job

    def watch(self, job_id: str) -> Iterator[Job]:
        """Yields the job at each change, until it is final.

        It keeps trying for a minute if the coordinator becomes unreachable, as in a restart.
        """
        limit = None
        while True:
            try:
                for job in self.jobs_stub.WatchJob(api.WatchJobRequest(id=job_id)):
                    limit = math.inf
                    yield job
                return
            except grpc.RpcError as error:
                passing = error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
                if limit is None or not passing or time.monotonic() > limit:
                    raise
                limit = min(limit, time.monotonic() + _CALL_SECONDS)
                time.sleep(0.2)

    def wait(self, job_id: str) -> Job:
        """Returns the job once it has succeeded, failed or been cancelled."""
        for _ in self.watch(job_id):
            pass
        return self.get(job_id)

    def cancel(self, job_id: str) -> Job:
        """Stops the job, and waits until its ranks are gone."""
        self.jobs_stub.CancelJob(api.CancelJobRequest(id=job_id), timeout=_CALL_SECONDS)
        return self.wait(job_id)

    def delete(self, job_id: str) -> None:
        """Removes a finished job, and those of its files that no other job uses."""
        self.jobs_stub.DeleteJob(api.DeleteJobRequest(id=job_id), timeout=_CALL_SECONDS)

    def jobs(
        self, states: Iterable[str] = (), team: str = "", labels: Mapping[str, str] | None = None
    ) -> list[Job]:
        """Lists, newest first, the jobs that are in any of `states` and have all of `labels`."""
        request = api.ListJobsRequest(
            states=[state.upper() for state in states], team=team, labels=labels
        )
        return self._all(self.jobs_stub.ListJobs, request, "jobs")

    def metrics(self, job_id: str, run: str = "") -> list[StepMetrics]:
        """Returns the metrics of each step of a run, by default of the job's first run."""
        request = api.ListMetricsRequest(id=job_id, run=run)
        return self._all(self.jobs_stub.ListMetrics, request, "metrics")

    def logs(self, job_id: str) -> list[LogLine]:
        """Returns the lines that the job's ranks have written."""
        return self._all(self.jobs_stub.ListLogs, api.ListLogsRequest(id=job_id), "lines")

    def events(self, job_id: str) -> list[Event]:
        """Returns what has happened to the job, in order."""
        return self._all(self.jobs_stub.ListEvents, api.ListEventsRequest(id=job_id), "events")

    def checkpoints(self, job_id: str, run: str = "") -> list[api.CheckpointSummary]:
        """Lists the checkpoints of a run, by default of the job's first run."""
        request = api.ListCheckpointsRequest(id=job_id, run=run)
        return self._all(self.jobs_stub.ListCheckpoints, request, "checkpoints")

    def workers(self) -> list[api.Worker]:
        """Lists the connected workers."""
        return self._all(self.jobs_stub.ListWorkers, api.ListWorkersRequest(), "workers")

    @staticmethod
    def _all(method: Any, request: Any, field: str) -> list[Any]:
        items: list[Any] = []
        while True:
            page = method(request, timeout=_CALL_SECONDS)
            items += getattr(page, field)
            request.page_token = page.next_page_token
            if not request.page_token:
                return items

    def _upload(self, path: Path) -> str:
        digester = hashlib.sha256()
        for chunk in _chunks(path):
            digester.update(chunk)
        digest = digester.hexdigest()
        try:
            self.files_stub.GetFile(files.GetFileRequest(digest=digest), timeout=_CALL_SECONDS)
        except grpc.RpcError as error:
            if error.code() != grpc.StatusCode.NOT_FOUND:
                raise
            self.files_stub.UploadFile(
                files.UploadFileRequest(digest=digest, chunk=chunk) for chunk in _chunks(path)
            )
        return digest
