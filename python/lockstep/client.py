"""A client of the coordinator. Failed calls raise `grpc.RpcError`."""

import collections
import functools
import math
import os
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, TypeVar

import grpc
from google.protobuf import json_format

from lockstep import _channel, _fields, _fork, _images, _job_file, _model_folder, _objects
from lockstep._prepare.cache import file_digest
from lockstep._prepare.job import prepare_job
from lockstep._weights import Exported, export_checkpoint
from lockstep._weights.downloads import Downloader
from lockstep.status import JobStatus, Metrics, find_run, is_final, metrics_of, status_of
from lockstep.v1 import admin_service_pb2_grpc, file_service_pb2_grpc, job_service_pb2_grpc
from lockstep.v1 import file_service_pb2 as files
from lockstep.v1 import job_service_pb2 as api
from lockstep.v1.job_pb2 import Event, InputFile, Job, LogLine, StepMetrics
from lockstep.v1.job_spec_pb2 import FieldRole, JobSpec, MeshShape, Model

_CHUNK_BYTES = 1 << 20
_CALL_SECONDS = 60
_LEAST_SECONDS = 0.25
# The check of a job at submission may read all of its data.
_CHECK_SECONDS = 2 * 3600
# A coordinator that shuts down cancels its calls.
_TRANSIENT = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.CANCELLED,
)

_Result = TypeVar("_Result")


def _chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield file.read(_CHUNK_BYTES)
        yield from iter(lambda: file.read(_CHUNK_BYTES), b"")


class Client:
    """A connection to the coordinator at `address`, which is `HOST:PORT`.

    The arguments correspond to the command line's flags, and default to the same `LOCKSTEP_`
    environment variables. Once the coordinator has answered, each method keeps trying for a minute
    if it becomes unreachable, as in a restart. For calls that have no method here, `jobs_stub`,
    `files_stub` and `admin_stub` are the generated gRPC stubs.
    """

    def __init__(
        self,
        address: str | None = None,
        *,
        token: str | None = None,
        tls_ca: str | os.PathLike[str] | None = None,
        tls: bool = False,
        tls_server_name: str | None = None,
        insecure: bool = False,
    ) -> None:
        self._access = _channel.Access.complete(
            address, token, tls_ca, tls, tls_server_name, insecure
        )
        self._channel = self._access.open_channel()
        self._is_closed = False
        # Calls are repeated until this time. It is in the past until the coordinator first answers.
        self._patience_ends = -math.inf
        self.admin_stub = admin_service_pb2_grpc.AdminServiceStub(self._channel)
        self.jobs_stub = job_service_pb2_grpc.JobServiceStub(self._channel)
        self.files_stub = file_service_pb2_grpc.FileServiceStub(self._channel)

    def close(self) -> None:
        self._is_closed = True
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
        self,
        job: JobSpec | Mapping[str, Any] | str | os.PathLike[str],
        folder: str | os.PathLike[str] | None = None,
        team: str = "",
    ) -> Job:
        """Prepares a job as the command line does, uploads its files, and queues it.

        `job` is the path of a job file, the content of one, or a `JobSpec`. Its relative paths
        start at `folder`, which is by default the job file's folder, or else the current one.
        """
        spec = JobSpec()
        if isinstance(job, JobSpec):
            spec = job
        elif isinstance(job, str | os.PathLike):
            _job_file.read_file(Path(job), spec)
            folder = Path(job).parent if folder is None else folder
        else:
            _job_file.read_content(job, spec)
        start = Path(folder or ".")
        fields = json_format.MessageToDict(spec, preserving_proto_field_name=True)
        prepared = prepare_job(fields, start)
        if prepared.job != fields:
            spec = json_format.ParseDict(prepared.job, JobSpec())
        request = api.CreateJobRequest(
            spec=spec,
            inputs=self._upload_inputs(spec, lambda path: prepared.locate(path, start)),
            request_id=uuid.uuid4().hex,
            team=team,
            warnings=prepared.warnings,
        )
        created: Job = self._ask(self.jobs_stub.CreateJob, request, _CHECK_SECONDS)
        return created

    def resume(
        self,
        job_id: str,
        mesh: Mapping[str, int] | None = None,
        steps: int | None = None,
        run: str = "",
        allow_other_numerics: bool = False,
        allow_changed_data: bool = False,
    ) -> Job:
        """Queues a finished job again, so that it continues from its last checkpoint.

        `steps` is the new total number of steps. `mesh` replaces the mesh, if there are several
        runs that of the one named `run`.
        """
        request = api.ResumeJobRequest(
            id=job_id,
            mesh=None if mesh is None else MeshShape(**mesh),
            steps=steps,
            run=run,
            allow_other_numerics=allow_other_numerics,
            allow_changed_data=allow_changed_data,
            request_id=uuid.uuid4().hex,
        )
        job: Job = self._ask(self.jobs_stub.ResumeJob, request, _CHECK_SECONDS)
        return job

    def fork(
        self,
        job_id: str,
        settings: Mapping[str, Any] | None = None,
        *,
        step: int | None = None,
        run: str = "",
        folder: str | os.PathLike[str] = ".",
        allow_other_numerics: bool = False,
        allow_changed_data: bool = False,
    ) -> JobStatus:
        """Queues a new job that goes on from a checkpoint of another, by default the newest.

        `settings` maps the paths of `--set` to values, as in `{"steps": 2000}`. Relative paths of
        new files start at `folder`. The parent's files are not needed here.
        """
        parent, start = self.get(job_id), Path(folder)
        spec = _fork.spec_of_fork(parent, find_run(parent, run), settings or {})
        prepared = _fork.prepare_data(
            Downloader(self.files_stub, self._persist), parent, spec, start
        )
        spec = json_format.ParseDict(prepared.job, JobSpec())
        known = {one.path for one in parent.inputs}

        def locate(path: str) -> Path | None:
            # If the settings name a file that the parent has too, the coordinator compares the two.
            location = prepared.locate(path, start)
            is_named = any(path in str(value) for value in (settings or {}).values())
            return location if path not in known or (is_named and location.exists()) else None

        request = api.ForkJobRequest(
            id=job_id,
            run=run,
            step=step,
            spec=spec,
            inputs=self._upload_inputs(spec, locate),
            request_id=uuid.uuid4().hex,
            warnings=prepared.warnings,
            allow_other_numerics=allow_other_numerics,
            allow_changed_data=allow_changed_data,
        )
        return status_of(self._ask(self.jobs_stub.ForkJob, request, _CHECK_SECONDS))

    def get(self, job_id: str) -> Job:
        """Returns the current state of a job."""
        job: Job = self._ask(self.jobs_stub.GetJob, api.GetJobRequest(id=job_id))
        return job

    def status(self, job_id: str) -> JobStatus:
        """Returns the current state of a job as plain values."""
        return status_of(self.get(job_id))

    def watch(self, job_id: str, timeout: float | None = None) -> Iterator[Job]:
        """Yields the job at each change, until it is final.

        It raises `TimeoutError` if the job is not final after `timeout` seconds. The job goes on.
        """
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while True:
            # Even with no time left, a job that is final already is seen to be so.
            left = max(deadline - time.monotonic(), _LEAST_SECONDS)
            request = api.WatchJobRequest(id=job_id)
            stream = self.jobs_stub.WatchJob(request, timeout=left if left < math.inf else None)
            try:
                for job in stream:
                    self._patience_ends = math.inf
                    yield job
                return
            except grpc.RpcError as error:
                if error.code() in _TRANSIENT and time.monotonic() >= deadline:
                    raise TimeoutError(f"{job_id} has not ended within {timeout:g} s") from error
                if not self._should_repeat(error):
                    raise
            finally:
                stream.cancel()

    def wait(self, job_id: str, timeout: float | None = None) -> Job:
        """Returns the job once it has succeeded, failed or been cancelled.

        It raises `TimeoutError` if that takes more than `timeout` seconds. The job goes on.
        """
        return collections.deque(self.watch(job_id, timeout), maxlen=1)[0]

    def follow_metrics(
        self, job_id: str, run: str = "", *, after_step: int = 0, timeout: float | None = None
    ) -> Iterator[Metrics]:
        """Yields the metrics of each step after `after_step` as it ends, until the run has ended.

        A step that a recovery computes again is yielded only once. `timeout` is as for `wait`.
        """
        for job in self.watch(job_id, timeout):
            current = find_run(job, run)
            if current.step > after_step:
                for row in self._metrics_after(job_id, current.name, after_step):
                    after_step = int(row["step"] or 0)
                    yield row
            if is_final(current.state):
                return

    def history(self, job_id: str, run: str = "", *, after_step: int = 0) -> list[Metrics]:
        """Returns a dict for each step of a run so far, as `pandas.DataFrame` takes them."""
        return self._metrics_after(job_id, find_run(self.get(job_id), run).name, after_step)

    def _metrics_after(self, job_id: str, run: str, after_step: int) -> list[Metrics]:
        request = api.ListMetricsRequest(id=job_id, run=run, after_step=after_step)
        rows = self._all(self.jobs_stub.ListMetrics, request, "metrics")
        # An earlier release's coordinator knows no `after_step`.
        return [metrics_of(row) for row in rows if row.step > after_step]

    def export(
        self,
        job_id: str,
        folder: str | os.PathLike[str],
        *,
        run: str = "",
        step: int | None = None,
        best: bool = False,
        merge: bool = False,
        dtype: str | None = None,
        exclude: Iterable[str] = (),
        max_shard_size: int | None = None,
    ) -> Exported:
        """Writes a run's weights as `lockstep export` does under the flags of the same names.

        `max_shard_size` counts bytes. The result has the checkpoint's `step`, and any `warnings`.
        """
        job = self.get(job_id)
        chosen = find_run(job, run)
        if best:
            if step is not None:
                raise ValueError("best and step exclude each other; keep one")
            if not chosen.spec.checkpoint.keep_best:
                raise ValueError("best needs a job with `checkpoint: {keep_best: true}`")
            if not chosen.HasField("best_step"):
                raise ValueError(f"run {chosen.name} has no checkpoint with a validation loss")
            step = chosen.best_step
        return export_checkpoint(
            self.jobs_stub,
            self.files_stub,
            self._persist,
            job,
            folder,
            run=run,
            step=step,
            merge=merge,
            dtype=dtype,
            exclude=exclude,
            max_shard_size=max_shard_size,
        )

    def cancel(self, job_id: str) -> Job:
        """Stops the job, and waits until its ranks are gone."""
        self._ask(self.jobs_stub.CancelJob, api.CancelJobRequest(id=job_id))
        return self.wait(job_id)

    def delete(self, job_id: str) -> None:
        """Removes a finished job, and those of its files that no other job uses."""
        self._ask(self.jobs_stub.DeleteJob, api.DeleteJobRequest(id=job_id))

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

    def _should_repeat(self, error: grpc.RpcError) -> bool:
        """Pauses and returns True while a coordinator that has answered before may be back soon."""
        if error.code() not in _TRANSIENT:
            self._patience_ends = math.inf
            return False
        self._patience_ends = min(self._patience_ends, time.monotonic() + _CALL_SECONDS)
        if self._is_closed or time.monotonic() > self._patience_ends:
            error.__notes__ = [self._access.explain_unreachable(error.details() or "")]
            return False
        time.sleep(0.2)
        return True

    def _persist(self, call: Callable[[], _Result]) -> _Result:
        while True:
            try:
                result = call()
            except grpc.RpcError as error:
                if not self._should_repeat(error):
                    raise
            else:
                self._patience_ends = math.inf
                return result

    def _ask(self, method: Any, request: Any, seconds: float = _CALL_SECONDS) -> Any:
        return self._persist(lambda: method(request, timeout=seconds))

    def _all(self, method: Any, request: Any, field: str) -> list[Any]:
        items: list[Any] = []
        while True:
            page = self._ask(method, request)
            items += getattr(page, field)
            request.page_token = page.next_page_token
            if not request.page_token:
                return items

    def _upload_inputs(
        self, spec: JobSpec, locate: Callable[[str], Path | None]
    ) -> list[InputFile]:
        """Uploads the files of all of a job's runs, but for the paths that `locate` gives None."""
        inputs: dict[tuple[str, str], InputFile] = {}
        seen = set()
        for variant in _fields.variants(spec):
            for path, kind in sorted(_fields.uploads(variant).items()):
                # Whether a model's weights are needed depends on its `init`.
                key = (path, kind, variant.model.init)
                if key in seen or (location := locate(path)) is None:
                    continue
                seen.add(key)
                for one in self._upload_input(path, kind, location, variant):
                    inputs[one.path, one.member] = one
        return list(inputs.values())

    def _upload_input(
        self, path: str, kind: int, location: Path, spec: JobSpec
    ) -> Iterator[InputFile]:
        if kind == FieldRole.IMAGE_FOLDER:
            with tempfile.TemporaryDirectory() as scratch:
                _images.pack(location, Path(scratch) / "images.zip")
                yield InputFile(path=path, digest=self._upload(Path(scratch) / "images.zip"))
            return
        # A candidate may start from the weights that the job itself does not use.
        needs_weights = spec.model.init != Model.RANDOM or spec.HasField("compare")
        members = _model_folder.members(FieldRole.Input.Name(kind), location, needs_weights)
        if kind in (FieldRole.MODEL_FOLDER, FieldRole.TOKENIZER_FOLDER):
            for name in _model_folder.chat_templates(location):
                yield InputFile(path=os.path.join(path, name), digest=self._upload(location / name))
        for member in sorted(members):
            yield InputFile(path=path, member=member, digest=self._upload(location / member))

    def _upload(self, path: Path) -> str:
        digest = file_digest(path)
        try:
            self._ask(self.files_stub.GetFile, files.GetFileRequest(digest=digest), _CHECK_SECONDS)
        except grpc.RpcError as error:
            if error.code() != grpc.StatusCode.NOT_FOUND:
                raise
            self._store(path, digest)
        return digest

    def _store(self, path: Path, digest: str) -> None:
        file = files.File(digest=digest, size_bytes=path.stat().st_size)
        try:
            upload = self._ask(self.files_stub.StartUpload, files.StartUploadRequest(file=file))
        except grpc.RpcError as error:
            # A coordinator of release 0.2 lacks the method.
            if error.code() != grpc.StatusCode.UNIMPLEMENTED:
                raise
            upload = files.Upload()
        if upload.part_bytes:
            sign = functools.partial(self._ask, self.files_stub.SignPart)
            self._ask(self.files_stub.FinishUpload, _objects.send_parts(path, upload, sign))
        else:
            self._persist(
                lambda: self.files_stub.UploadFile(
                    files.UploadFileRequest(digest=digest, chunk=chunk) for chunk in _chunks(path)
                )
            )
