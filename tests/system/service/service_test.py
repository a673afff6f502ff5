"""The life of jobs and daemons."""

import hashlib
import json
import os
import pty
import re
import signal
import subprocess

import pytest
from harness import ENDLESS, QUIET, tiny_job, wait_for


def submit(cli, **changes):
    return cli.submit(tiny_job(**changes))


def grpcurl(cli, method, request=None, code=0):
    command = ["grpcurl", "-plaintext", "-d", json.dumps(request or {}), cli.address, method]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.returncode == 0) == (code == 0), result.stderr
    return result.stderr if code else json.loads(result.stdout)


def test_a_job_queues_spans_workers_and_is_kept_until_deleted(cli):
    cli.start_coordinator()
    cli.start_worker("one", 2)
    job_id = submit(cli, name="spans", mesh={"shard": 3}, labels={"team": "it's; --"})
    assert re.fullmatch("j-[0-9a-f]{16}", job_id)
    waiting = cli.json("status", job_id)
    assert waiting["state"] == "QUEUED"
    assert "needs 3 CPU slots" in waiting["runs"][0]["waiting_reason"]
    assert cli.processes("lockstep-rank") == []

    cli.start_worker("two", 2)
    job = cli.json("watch", job_id)
    assert sorted(job["runs"][0]["rank_workers"]) == ["one", "one", "two"]
    assert job["spec"]["labels"] == {"team": "it's; --"}
    assert cli.processes("lockstep-rank") == []
    assert (
        job["runs"][0]["fingerprint"]
        == cli.run(tiny_job(cut={"data": 3}))["runs"][0]["fingerprint"]
    )

    assert "spans" in cli("list").stdout
    lines = cli("metrics", job_id).stdout.splitlines()
    assert lines[0].startswith("step,loss,grad_norm,lr,val_loss,")
    assert [line.split(",")[0] for line in lines[1:]] == ["1", "2", "3"]
    cli("export", job_id, "again")
    assert (cli.folder / "again/model.safetensors").read_bytes() == (
        cli.folder / "out/model.safetensors"
    ).read_bytes()
    cli("export", job_id, "trunk", "--exclude", "lm_head.*")
    assert b"lm_head" not in (cli.folder / "trunk/model.safetensors").read_bytes()

    for listed in cli.json("list")["jobs"]:
        cli("delete", listed["id"])
    assert job_id in cli("status", job_id, code=2).stderr
    assert list((cli.folder / "coordinator/files").iterdir()) == []


def test_the_api_answers_grpcurl(cli):
    cli.start_coordinator()
    ids = [submit(cli) for _ in range(3)]
    assert grpcurl(cli, "grpc.health.v1.Health/Check")["status"] == "SERVING"
    assert grpcurl(cli, "lockstep.v1.JobService/GetJob", {"id": ids[0]})["state"] == "QUEUED"
    first = grpcurl(cli, "lockstep.v1.JobService/ListJobs", {"page_size": 2})
    rest = grpcurl(cli, "lockstep.v1.JobService/ListJobs", {"page_token": first["next_page_token"]})
    assert [job["id"] for job in first["jobs"] + rest["jobs"]] == ids[::-1]
    assert "next_page_token" not in rest

    request = {key: first["jobs"][0][key] for key in ("spec", "inputs")} | {"request_id": "once"}
    create = "lockstep.v1.JobService/CreateJob"
    assert grpcurl(cli, create, request)["id"] == grpcurl(cli, create, request)["id"]
    assert len(cli.json("list")["jobs"]) == 4
    assert "InvalidArgument" in grpcurl(cli, create, {"spec": {"steps": 1}}, code=1)
    forged = {"digest": hashlib.sha256(b"one").hexdigest(), "chunk": "dHdv"}
    assert "DataLoss" in grpcurl(cli, "lockstep.v1.FileService/UploadFile", forged, code=1)


def test_cancel_ends_even_a_stopped_rank_and_frees_its_slot(cli):
    cli.start_coordinator()
    cli.start_worker("one", 2)
    running, queued = submit(cli, steps=ENDLESS, mesh={"shard": 2}), submit(cli)
    cli.await_training(running)
    assert cli.json("status", queued)["state"] == "QUEUED"
    os.kill(cli.pid_of_rank(running, 1), signal.SIGSTOP)
    assert cli.json("cancel", running)["state"] == "CANCELLED"
    assert cli.json("watch", queued)["state"] == "SUCCEEDED"
    assert cli.processes("lockstep-rank") == []


@pytest.mark.parametrize(
    ("number", "state"), [(signal.SIGINT, "CANCELLED"), (signal.SIGKILL, "FAILED")]
)
def test_no_process_outlives_a_local_run(cli, number, state):
    client = cli.start(
        "lockstep", "run", cli.write(tiny_job(steps=ENDLESS, mesh={"shard": 2})), **QUIET
    )
    job_id = re.search("j-[0-9a-f]+", client.stderr.readline())[0]
    cli.await_training(job_id)
    client.send_signal(number)
    assert client.wait(30) == (3 if number == signal.SIGINT else -number)
    wait_for(lambda: not cli.processes(), 20)
    assert cli.json("status", job_id)["state"] == state


def test_ctrl_c_detaches_from_a_remote_job(cli):
    cli.start_coordinator()
    client = cli.start("lockstep", "run", cli.write(tiny_job()), **QUIET)
    job_id = re.search("j-[0-9a-f]+", client.stderr.readline())[0]
    assert "waiting" in client.stderr.readline()
    client.send_signal(signal.SIGINT)
    assert "detached" in client.communicate(timeout=30)[1]
    assert cli.json("status", job_id)["state"] == "QUEUED"


def test_local_runs_share_a_state_folder_with_a_long_path(cli):
    cli.env["LOCKSTEP_STATE_DIR"] = str(cli.folder / ("long name " * 15))
    path = cli.write(tiny_job(mesh={"shard": 2}))
    clients = [cli.start("lockstep", "run", path, "--json", **QUIET) for _ in range(3)]
    jobs = [json.loads(client.communicate(timeout=120)[0]) for client in clients]
    assert {job["state"] for job in jobs} == {"SUCCEEDED"}
    assert len({job["runs"][0]["fingerprint"] for job in jobs}) == 1
    assert {job["id"] for job in cli.json("list")["jobs"]} == {job["id"] for job in jobs}
    assert cli.processes() == []


def test_a_terminal_gets_a_live_bar(cli):
    screen, terminal = pty.openpty()
    cli.env["TERM"] = "xterm"
    client = cli.start(
        "lockstep",
        "run",
        cli.write(tiny_job(steps=ENDLESS)),
        stdout=subprocess.PIPE,
        stderr=terminal,
    )
    os.close(terminal)
    shown = b""
    while (
        len(set(re.findall(rb"\r[^\n\r]*main \[ *\] (\d+)/\d+  loss [\d.]+  \d+ tokens/s", shown)))
        < 2
    ):
        shown += os.read(screen, 4096)
    client.terminate()
    assert "CANCELLED" in client.communicate(timeout=30)[0]


def test_an_unreachable_coordinator_gives_exit_code_3(cli):
    coordinator = cli.start_coordinator()
    coordinator.terminate()
    assert coordinator.wait(30) == 0
    assert f"cannot reach the coordinator at {cli.address}" in cli("list", code=3).stderr


def test_a_damaged_shard_is_never_exported(cli):
    job = cli.run(tiny_job())
    for path in (cli.folder / "state/coordinator/shards").glob("*/*"):
        path.write_bytes(path.read_bytes()[:-1] + b"x")
    assert "damaged" in cli("export", job["id"], "bad", code=3).stderr
    assert list((cli.folder / "bad").iterdir()) == []
