"""A job's state and metrics as plain values: states are names, and what is absent is None."""

import dataclasses
from typing import Any

from google.protobuf import json_format

from lockstep.v1 import job_pb2

Metrics = dict[str, float | int | bool | None]


@dataclasses.dataclass(frozen=True)
class RunStatus:
    """One run of a job. The fields mean what they do in `lockstep.v1.Run`."""

    name: str
    state: str
    step: int
    # None until the ranks have turned `epochs` into steps.
    steps: int | None
    latest: Metrics | None
    checkpoint_step: int | None
    best_step: int | None
    best_val_loss: float | None
    fingerprint: str | None
    verdict: str | None
    waiting_reason: str | None
    # Why the last attempt ended early, or why a run of a sweep failed.
    interruption: str | None
    # In a sweep, the run's value for each path.
    settings: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Origin:
    """The checkpoint from which a fork goes on."""

    job: str
    run: str
    step: int


@dataclasses.dataclass(frozen=True)
class JobStatus:
    """A job. The fields mean what they do in `lockstep.v1.Job`."""

    id: str
    name: str | None
    state: str
    verdict: str | None
    error: str | None
    warnings: list[str]
    seed: int
    origin: Origin | None
    runs: list[RunStatus]


def _optional(message: Any, field: str) -> Any:
    return getattr(message, field) if message.HasField(field) else None


def _verdict(number: int) -> str | None:
    return str(job_pb2.Verdict.Name(number)) if number else None


def is_final(state: int) -> bool:
    return state in (job_pb2.SUCCEEDED, job_pb2.FAILED, job_pb2.CANCELLED)


def find_run(job: job_pb2.Job, name: str) -> job_pb2.Run:
    """Returns the run of this name, or the first if the name is empty and the job is no sweep."""
    names = ", ".join(one.name for one in job.runs)
    if not name and job.spec.sweep and len(job.runs) > 1:
        raise ValueError(f"{job.id} is a sweep; say with `run` which of its runs you mean: {names}")
    run: job_pb2.Run
    for run in job.runs:
        if name in ("", run.name):
            return run
    raise ValueError(f"{job.id} has no run {name}; it has {names}")


def metrics_of(row: job_pb2.StepMetrics) -> Metrics:
    """Returns a key for each field of `StepMetrics`."""
    return {
        field.name: _optional(row, field.name) if field.has_presence else getattr(row, field.name)
        for field in row.DESCRIPTOR.fields
    }


def _run_status(run: job_pb2.Run) -> RunStatus:
    sweep = run.spec.sweep
    return RunStatus(
        name=run.name,
        state=job_pb2.State.Name(run.state),
        step=run.step,
        steps=_optional(run.spec, "steps"),
        latest=metrics_of(run.latest) if run.HasField("latest") else None,
        checkpoint_step=run.checkpoint_step or None,
        best_step=_optional(run, "best_step"),
        best_val_loss=_optional(run, "best_val_loss"),
        fingerprint=run.fingerprint or None,
        verdict=_verdict(run.verdict),
        waiting_reason=run.waiting_reason or None,
        interruption=run.interruption or None,
        settings={path: json_format.MessageToDict(sweep[path].values[0]) for path in sorted(sweep)},
    )


def status_of(job: job_pb2.Job) -> JobStatus:
    origin = job.origin
    return JobStatus(
        id=job.id,
        name=job.name or None,
        state=job_pb2.State.Name(job.state),
        verdict=_verdict(job.verdict),
        error=job.error or None,
        warnings=list(job.warnings),
        seed=job.seed,
        origin=Origin(origin.job, origin.run, origin.step) if job.HasField("origin") else None,
        runs=[_run_status(run) for run in job.runs],
    )
