"""Garbage, backups and upgrades."""

import base64
import hashlib
import json
import queue
import shutil
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from harness import QUIET, tiny_job, wait_for
from secured import wire
from undisturbed import endless_job, finish

pytestmark = pytest.mark.usefixtures("forked_ranks")

HERE = Path(__file__).parent
UPLOAD = "lockstep.v1.FileService/UploadFile"


def inputs(cli):
    return {path.name for path in (cli.folder / "coordinator/files").iterdir()}


def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()


def test_gc_takes_old_jobs_and_spares_the_kept_and_the_unfinished(cli):
    cli.start_coordinator()
    cli.start_worker("one", 1)
    old = cli.run(tiny_job())["id"]
    kept = cli.run(tiny_job(labels={"keep": "true"}))["id"]
    waiting = cli.submit(tiny_job(mesh={"shard": 2}))
    assert cli("gc").stdout == "removed 0 jobs and 0 input files, 0.0 MiB\n"
    assert "jobs" not in cli.json("gc", "--older-than", "1d")
    planned = cli.json("gc", "--older-than", "0s", "--dry-run")
    assert (planned["jobs"], planned["files"]) == ([old], 0)
    cli("status", old)
    assert cli.json("gc", "--older-than", "0s") == planned
    assert [job["id"] for job in cli.json("list")["jobs"]] == [waiting, kept]
    assert len(list((cli.folder / "coordinator/shards").iterdir())) == 1

    cli("delete", kept)
    cli("cancel", waiting)
    assert cli.json("gc", "--older-than", "0s")["files"] == 1
    assert inputs(cli) == set()


def test_gc_and_delete_spare_uploads_in_flight(secured, cli):
    secured.start()
    token = secured.admin_token
    job_id = cli.submit(tiny_job())
    (shared,) = inputs(cli)
    # A second client has just learnt that it need not upload the same file.
    assert secured.call("lockstep.v1.FileService/GetFile", token, [wire(shared)]) == "OK"
    assert secured.call(UPLOAD, token, [wire(digest("whole"), "whole")]) == "OK"
    chunks = queue.Queue()
    chunks.put(wire(digest("two halves"), "two "))
    with ThreadPoolExecutor() as threads:
        upload = threads.submit(secured.call, UPLOAD, token, iter(chunks.get, None))
        wait_for(lambda: len(inputs(cli)) == 3)
        cli("cancel", job_id)
        assert cli.json("gc", "--older-than", "0s")["jobs"] == [job_id]
        chunks.put(wire("", "halves"))
        chunks.put(None)
        assert upload.result() == "OK"
    assert inputs(cli) == {shared, digest("whole"), digest("two halves")}


def test_retention_and_the_upload_grace_run_out_by_themselves(secured, cli):
    secured.start("--retention", "2s", "--upload-grace", "2s")
    start = time.monotonic()
    assert secured.call(UPLOAD, secured.admin_token, [wire(digest("unused"), "unused")]) == "OK"
    wait_for(lambda: digest("unused") not in inputs(cli))
    assert time.monotonic() - start > 2
    waiting, ended = cli.submit(tiny_job()), cli.submit(tiny_job())
    cli("cancel", ended)
    wait_for(lambda: [job["id"] for job in cli.json("list")["jobs"]] == [waiting])
    assert len(inputs(cli)) == 1


@pytest.mark.parametrize("shared", [False, True])
def test_a_backup_of_a_busy_cluster_restores_everything(secured, cli, shared):
    (cli.folder / "shared").mkdir()
    flags = ["--lease", 3, *["--checkpoint-dir", "shared"] * shared]
    coordinator = secured.start(*flags)
    worker = secured.start_worker("one", 3)
    ann = secured.user("ann", team="a")
    cli("teams", "set", "a", "--quota", 3)
    done = ann.run(tiny_job())
    # Each checkpoint that a backup names is pruned moments later.
    running = ann.submit(endless_job(checkpoint={"every": 1, "keep": 1}))
    cli.await_run(running, lambda run: run.get("checkpoint_step"))
    for number in range(5):
        cli("backup", f"backup-{number}")
    assert "is not empty" in cli("backup", "backup-0", code=2).stderr
    assert "needs that of an admin" in ann("backup", "theirs", code=2).stderr
    for process in (worker, coordinator):
        process.kill()
        process.wait()
    shutil.rmtree(cli.folder / "coordinator")
    before = set((cli.folder / "shared").glob("*/*.*"))

    cli("restore", "backup-4", "coordinator")
    secured.start(*flags, port=cli.address.split(":")[1])
    secured.start_worker("one", 3)
    assert ann.json("status", done["id"]) == done
    assert cli.json("teams")["teams"][0]["quota"] == 3
    ann("export", done["id"], "again")
    assert (cli.folder / "again/model.safetensors").read_bytes() == (
        cli.folder / "out/model.safetensors"
    ).read_bytes()
    cli.await_training(running, attempt=2)
    assert not cli.events(running, "ATTEMPT_STARTED")[1].startswith("from step 0")
    assert cli.events(running, "CHECKPOINT_DAMAGED") == []
    finish(cli, running)
    assert before <= set((cli.folder / "shared").glob("*/*.*")), (
        "a drill spares the original's files"
    )


def test_a_damaged_or_foreign_backup_is_named_for_what_it_is(cli):
    job = cli.run(tiny_job())
    (cli.folder / "backup").mkdir(0o755)
    cli("backup", "backup")
    assert not any(path.stat().st_mode & 0o077 for path in (cli.folder / "backup").iterdir())
    refused = cli.start(
        "lockstep-coordinator", "--listen", "127.0.0.1:0", "--state-dir", "backup", **QUIET
    )
    assert "is a backup" in refused.communicate(timeout=30)[1]
    assert "no whole backup" in cli("restore", "out", "new", code=2).stderr

    index_file = cli.folder / "backup/backup.json"
    index = json.loads(index_file.read_text())
    for change, advice, code in (
        ({"format_version": 2}, "upgrade Lockstep", 2),
        ({"files": index["files"] | {f"shards/../{digest('')}": digest("")}}, "no such file as", 3),
        ({"files": index["files"] | {"jobs.sqlite": digest("")}}, "missing or damaged", 3),
    ):
        index_file.write_text(json.dumps(index | change))
        assert advice in cli("restore", "backup", "new", code=code).stderr
        assert not list(cli.folder.glob("new/*"))
    index_file.write_text(json.dumps(index))

    for folder in ("backup", "state/coordinator"):
        next((cli.folder / folder).glob("shards/*/*")).write_bytes(b"rot")
    assert "is damaged" in cli("backup", "second", code=3).stderr
    assert "is damaged" in cli("restore", "second", "lacking", code=3).stderr
    assert (
        "the checkpoint of step 3"
        in cli("export", job["id"], "rotten", "--format", "sharded", code=3).stderr
    )
    assert "can be used, but lacks" in cli("restore", "backup", "new/coordinator", code=3).stderr
    cli("--state-dir", "new", "status", job["id"])


def unpack_state(version, folder):
    """A state folder that the last release with this version of the job database wrote."""
    stored = json.loads((HERE / f"state_version_{version}.json").read_text())
    folder.mkdir(parents=True)
    for name, content in stored["files"].items():
        path = folder / (name if "/" in name else f"files/{name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(base64.b64decode(content))
    database = sqlite3.connect(folder / "jobs.sqlite")
    database.executescript("\n".join(stored["database"]))
    database.close()
    return stored


def test_each_earlier_version_has_a_stored_folder(cli):
    cli("list")
    database = sqlite3.connect(cli.folder / "state/coordinator/jobs.sqlite")
    (current,) = database.execute("PRAGMA user_version").fetchone()
    stored = [int(path.stem[-1]) for path in sorted(HERE.glob("state_version_*.json"))]
    # tests/system/released has a folder of version 3.
    assert [*stored, 3] == list(range(1, current))
    database.execute(f"PRAGMA user_version = {current + 1}")
    database.close()
    assert f"schema version {current + 1}" in cli("list", code=3).stderr


@pytest.mark.parametrize("version", [1, 2])
def test_a_state_folder_of_an_earlier_version_opens_whole(cli, version):
    folder = cli.folder / "state/coordinator"
    stored = unpack_state(version, folder)
    cli("gc")
    job = cli.json("status", stored["job"]["id"])
    assert stored["job"]["runs"][0].items() <= job["runs"][0].items()
    assert cli.json("list", "--state", "succeeded", "--team", "default")["jobs"] == [job]
    head, *rows = stored["metrics"].splitlines()
    wanted = [f"{head},val_accuracy,targets", *(f"{row},," for row in rows)]
    assert cli("metrics", job["id"]).stdout.splitlines() == wanted
    assert cli.checkpoints(job["id"])[-1] == 2
    cli("backup", "backup")
    cli("restore", "backup", "restored/coordinator")
    for state in ("state", "restored"):
        cli("--state-dir", state, "export", job["id"], f"{state}/old")
        assert (cli.folder / state / "old/model.safetensors").read_bytes() == base64.b64decode(
            stored["export"]
        )
    longer = cli.json("resume", job["id"], "--steps", 3, "--allow-other-numerics")
    calm = cli.run(job["spec"] | {"steps": 3})
    assert longer["runs"][0]["latest"]["loss"] == pytest.approx(calm["runs"][0]["latest"]["loss"])
    cli("delete", job["id"])
    assert list((folder / "files").iterdir()) == []


def test_the_queue_and_the_drains_of_version_2_go_on(cli):
    stored = unpack_state(2, cli.folder / "coordinator")
    cli.start_coordinator()
    (queued,) = cli.json("list", "--label", "state=left waiting")["jobs"]
    assert cli.json("events", stored["job"]["id"]) == stored["events"]
    cli.start_worker("old", 3)
    assert cli.workers()["old"]["draining"]
    cli("workers", "uncordon", "old")
    assert cli.json("watch", queued["id"])["state"] == "SUCCEEDED"
