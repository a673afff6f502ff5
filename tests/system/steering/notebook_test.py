"""Following and steering a job from Python, and from TensorBoard."""

import itertools
import time

import lockstep
import pytest
from harness import ENDLESS, QUIET, tiny_job, wait_for
from steering_rigs import HELD_OUT, overfitting_job
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

pytestmark = pytest.mark.usefixtures("stubs")


@pytest.fixture
def client(cli, shared_cluster):
    with lockstep.Client(cli.env["LOCKSTEP_COORDINATOR"]) as connected:
        yield connected


def test_a_notebook_trains_forks_and_exports(cli, client):
    job = client.submit(overfitting_job(cli), cli.folder)
    rows = list(client.follow_metrics(job.id))
    assert [row["step"] for row in rows] == list(range(1, 61))
    assert (rows[0]["val_loss"], rows[0]["loss_scale"], rows[0]["skipped"]) == (None, None, False)
    assert [row["loss"] for row in rows] == [row.loss for row in client.metrics(job.id)]
    assert client.history(job.id, after_step=58) == rows[58:]
    assert client.wait(job.id, timeout=5) == client.wait(job.id, timeout=0) == client.get(job.id)

    status = client.status(job.id)
    (run,) = status.runs
    assert (status.state, status.error, status.verdict, status.origin) == ("SUCCEEDED", *[None] * 3)
    assert (run.latest, run.best_val_loss) == (rows[-1], rows[run.best_step - 1]["val_loss"])

    assert client.export(job.id, cli.folder / "ours", best=True, dtype="bf16").step == run.best_step
    cli("export", job.id, "theirs", "--best", "--dtype", "bf16")
    ours, theirs = (cli.folder / name / "model.safetensors" for name in ("ours", "theirs"))
    assert ours.read_bytes() == theirs.read_bytes()
    with pytest.raises(ValueError, match="exclude each other"):
        client.export(job.id, cli.folder / "none", best=True, step=3)

    (cli.folder / "few.npy").unlink()
    forked = client.fork(job.id, {"steps": 60, "labels.by": "me"}, step=run.best_step)
    assert forked.state in ("QUEUED", "RUNNING")
    assert (forked.origin.job, forked.origin.step) == (job.id, run.best_step)
    assert client.wait(forked.id).runs[0].fingerprint == run.fingerprint
    assert [one.id for one in client.jobs(labels={"by": "me"})] == [forked.id]
    with pytest.raises(lockstep.JobError, match="did you mean lr"):
        client.fork(job.id, {"optimizer.adamw.lrr": 1})


def test_waiting_ends_at_its_timeout_and_the_job_goes_on(cli, client):
    running = client.submit(tiny_job(steps=ENDLESS), cli.folder)
    queued = client.submit(tiny_job(batch_size=9, mesh={"shard": 9}), cli.folder)
    live = itertools.islice(client.follow_metrics(running.id, timeout=60), 50)
    assert [row["step"] for row in live] == list(range(1, 51))
    for job in (running, queued):
        start = time.monotonic()
        with pytest.raises(TimeoutError, match=f"{job.id} has not ended within 0.5 s"):
            client.wait(job.id, timeout=0.5)
        assert time.monotonic() - start >= 0.5
    with pytest.raises(TimeoutError):
        next(client.follow_metrics(queued.id, timeout=0))
    assert client.status(running.id).state == "RUNNING"
    (run,) = client.status(queued.id).runs
    assert (run.state, run.latest, run.checkpoint_step, run.fingerprint) == ("QUEUED", *[None] * 3)


@pytest.mark.usefixtures("forked_ranks")
def test_followers_see_each_step_once_through_a_recovery_that_repeats_steps(cli):
    cli.start_coordinator()
    worker = cli.start_worker("one", 1)
    job = cli.submit(tiny_job(steps=ENDLESS, validation=HELD_OUT | {"every": 10}))
    assert "requires --tensorboard" in cli("metrics", job, "--follow", code=2).stderr
    cli.await_training(job)
    cli("metrics", job, "--tensorboard", "board")
    reader = EventAccumulator(str(cli.folder / "board" / job / "main"), {"scalars": 0})

    def shown(tag="step_seconds"):
        return [(event.step, event.value) for event in reader.Reload().Scalars(tag)]

    with lockstep.Client(cli.address) as client:
        live = client.follow_metrics(job)
        first = len(shown())
        follower = cli.start("lockstep", "metrics", job, "--tensorboard", "board", "-f", **QUIET)
        wait_for(lambda: len(shown()) > first + 10)
        steps = [row["step"] for row in itertools.islice(live, first + 10)]
        worker.kill()
        lost = cli.await_run(job, lambda run: run["state"] == "QUEUED")["step"]
        # The run has no checkpoint, so it takes all of its steps again, in other times.
        cli.start_worker("two", 1)
        cli.await_run(job, lambda run: run["attempts"] == 2 and run["step"] > lost)
        cli("cancel", job)
        assert follower.wait(60) == 0
        rows = client.history(job)
        assert steps + [row["step"] for row in live] == [row["step"] for row in rows]
    for tag in ("step_seconds", "val_accuracy", "targets"):
        wanted = [(row["step"], pytest.approx(row[tag])) for row in rows if row[tag] is not None]
        assert shown(tag) == wanted


def test_python_takes_a_folder_as_the_tokenizer(cli):
    from lockstep._job_file import read_content, set_field
    from lockstep.v1.job_spec_pb2 import Data, JobSpec

    spec = JobSpec()
    read_content({"data": {"tokenizer": "hf://some/model"}}, spec)
    assert spec.data == Data(tokenizer_folder="hf://some/model")
    set_field(spec, "data.tokenizer", "Bytes")
    assert spec.data == Data(tokenizer=Data.BYTES)
    set_field(spec, "data.tokenizer", cli.folder)
    assert spec.data == Data(tokenizer_folder=str(cli.folder))
