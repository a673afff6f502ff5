"""CreateJob has a worker check a job, so any client is refused as the command line is."""

import base64
import contextlib
import hashlib
import queue

import grpc
import pytest
from harness import TINY_LLAMA, wait_for
from raw_api import RawApi

pytestmark = pytest.mark.usefixtures("forked_ranks")

LAYERS = [{"linear": {"in_features": 2, "out_features": 2}}, {"batch_norm": {"num_features": 2}}]
JOB = {
    "device": "CPU",
    "model": {"layers": LAYERS},
    "loss": {"mse": {}},
    "data": {"synthetic": {"samples": 16, "shape": [2]}},
    "optimizer": {"sgd": {}},
    "steps": 1,
    "batch_size": 8,
}
PROTOCOL = 2
UNCHECKED = "the job was queued unchecked, so a wrong file will fail it as it starts: "


@pytest.fixture
def api(cli):
    cli.start_coordinator(flags=["--lease", "600"])
    raw = RawApi(cli)
    with contextlib.closing(raw.channel):
        yield raw


@pytest.fixture
def create(api):
    return api.method("JobService.CreateJob")


class ScriptedWorker:
    """Answers a check only when the test says so. It never starts a rank."""

    def __init__(self, api):
        worker = {"name": "scripted", "slots": 1, "device": "CPU", "version": "1", "numerics": "n"}
        self.api = api
        self.stream = api.method("WorkerService.Register")(
            {"worker": worker, "protocol": PROTOCOL}, timeout=120
        )
        self.lease = next(self.stream)["lease_id"]
        self.listed = []
        self.taken = set()

    def next_check(self):
        while not (new := [one for one in self.listed if one["id"] not in self.taken]):
            self.listed = next(self.stream).get("checks", [])
        self.taken.add(new[0]["id"])
        return new[0]

    def answer(self, check, **outcome):
        self.api.method("WorkerService.ReportCheck")({"check_id": check["id"]} | outcome)


def test_a_job_that_its_files_contradict_is_refused(cli, api, create):
    cli.start_worker("one", 1)
    content = (cli.folder / "tokens.npy").read_bytes()
    digest = hashlib.sha256(content).hexdigest()
    api.method("FileService.UploadFile")(
        {"digest": digest, "chunk": base64.b64encode(content).decode()}
    )
    spec = {key: JOB[key] for key in ("device", "optimizer", "steps")} | {
        # Step 1 reads every sample.
        "batch_size": 2000 // 9,
        "model": {"llama": TINY_LLAMA | {"vocab_size": 100}},
        "data": {"tokens": "tokens.npy", "sequence_length": 9},
    }
    request = {"spec": spec, "inputs": [{"path": "tokens.npy", "digest": digest}]}
    refusal = create.future(request, timeout=60).exception()
    assert refusal.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert "holds 100, but the model takes 0 to 99" in refusal.details()
    assert cli.refusal(spec) == f"lockstep: {refusal.details()}\n"
    assert cli.json("list") == {}

    skipped = create(request | {"is_checked": True})
    assert "warnings" not in skipped
    error = cli.json("watch", skipped["id"], code=3)["error"]
    assert "holds 100, but the model takes 0 to 99" in error


def test_the_job_has_each_warning_of_the_check_once(cli, create):
    cli.start_worker("one", 1)
    spec = JOB | {
        "validation": {"data": JOB["data"], "every": 5},
        "compare": {"candidates": [{"cut": {"data": 2}}], "require": "IDENTICAL"},
    }
    job = create({"spec": spec})
    for words in ("rounds differently", "no validation runs", "by construction (cut.data, as"):
        assert sum(words in warning for warning in job["warnings"]) == 1, job["warnings"]
    assert cli.json("watch", job["id"], code=1)["warnings"] == job["warnings"]


def test_a_job_that_no_worker_can_check_is_queued_with_a_warning(cli, create):
    assert create({"spec": JOB})["warnings"] == [
        UNCHECKED + "no worker is connected to check the job"
    ]
    rooted = JOB | {"data": {"tensors": "root://corpus/rows"}}
    assert cli("submit", cli.write(rooted)).stderr == (
        f"warning: {UNCHECKED}no worker with the data root corpus is connected to check the job\n"
    )
    # The command line has checked this one itself.
    assert "warnings" not in cli.json("submit", cli.write(JOB))


def test_a_check_that_gives_no_answer_costs_only_a_warning(api, create):
    worker = ScriptedWorker(api)
    late = create.future({"spec": JOB}, timeout=6)
    worker.next_check()
    assert late.result()["warnings"] == [
        UNCHECKED + "no worker checked the job in the time that the call had"
    ]

    failed = create.future({"spec": JOB})
    worker.answer(worker.next_check(), failure="the disk is full")
    assert failed.result()["warnings"] == [UNCHECKED + "the disk is full"]

    orphaned = create.future({"spec": JOB})
    worker.next_check()
    worker.stream.cancel()
    assert orphaned.result()["warnings"] == [
        UNCHECKED + "worker scripted left while it checked the job"
    ]


def test_a_call_that_is_cancelled_during_its_check_makes_no_job(cli, api, create):
    worker = ScriptedWorker(api)
    call = create.future({"spec": JOB, "request_id": "r"})
    worker.next_check()
    call.cancel()
    # A repeat waits until the first call has ended, and would return that call's job.
    repeat = create.future({"spec": JOB, "request_id": "r"})
    worker.answer(worker.next_check(), refusal="it is wrong")
    assert repeat.exception().details() == "it is wrong"
    assert cli.json("list") == {}


def test_a_repeated_request_is_checked_once(api, create):
    worker = ScriptedWorker(api)
    request = {"spec": JOB, "request_id": "once"}
    calls = [create.future(request) for _ in range(3)]
    worker.answer(worker.next_check(), plan={"warnings": ["mind this"]})
    jobs = [call.result() for call in calls]
    jobs += [create(request), create(request | {"is_checked": True})]
    assert {(job["id"], *job["warnings"]) for job in jobs} == {(jobs[0]["id"], "mind this")}
    other = create.future(request | {"spec": JOB | {"steps": 2}}).exception()
    assert other.code() == grpc.StatusCode.ALREADY_EXISTS

    last = create.future({"spec": JOB | {"steps": 3}})
    check = worker.next_check()
    assert check["runs"][0]["steps"] == 3
    worker.answer(check, plan={})
    assert "warnings" not in last.result()


def test_a_burst_holds_a_bounded_number_of_calls_and_no_lock(cli, api, create):
    worker = ScriptedWorker(api)
    ended = queue.Queue()
    calls = [create.future({"spec": JOB}) for _ in range(128 + 5)]
    for call in calls:
        call.add_done_callback(ended.put)
    for _ in range(5):
        assert ended.get(timeout=60).result()["warnings"] == [
            UNCHECKED + "128 other jobs are waiting for a worker's check"
        ]
    api.method("WorkerService.Heartbeat")({"lease_id": worker.lease}, timeout=60)
    assert len(cli.json("list")["jobs"]) == 5

    for _ in range(128):
        worker.answer(worker.next_check(), refusal="it is wrong")
        assert len(worker.listed) <= 2
    wait_for(lambda: ended.qsize() == 128)
    assert {ended.get().exception().details() for _ in range(128)} == {"it is wrong"}
