"""What a run of a week meets: readers, many failures, preemption, and a network that pauses."""

import contextlib
import os
import signal
import socket
import sys
import threading
import time

import pytest
from both_clients import files_of
from harness import BIN, QUIET, TINY_LLAMA, sweep, tiny_job, wait_for
from raw_api import RawApi
from undisturbed import endless_job, finish

pytestmark = pytest.mark.usefixtures("forked_ranks")

LARGE = {"llama": TINY_LLAMA | {"vocab_size": 65536}}


def start_saving_job(cli, request, storage, *flags):
    """Returns a job that prunes a checkpoint at every step, and a function that lists them."""
    store = request.getfixturevalue("store") if storage == "bucket" else None
    cli.start_coordinator(**store.options(*flags) if store else {"flags": flags})
    cli.start_worker("one", 1)
    job = tiny_job(model=LARGE, steps=10**6, batch_size=2, checkpoint={"every": 1, "keep": 1})
    job_id = cli.submit(job)
    cli.await_run(job_id, lambda run: run.get("checkpoint_step"))

    def stored():
        if store:
            return {key.split("/")[-2] for key in store.keys("/shards/")}
        return {path.name for path in cli.folder.glob("coordinator/shards/a-*.*")}

    return job_id, stored


def await_saves(cli, job_id, count):
    step = cli.first_run(job_id)["checkpoint_step"] + count
    cli.await_run(job_id, lambda run: run["checkpoint_step"] >= step)


def stalled(cli, pattern, *command, program="lockstep", variables=None):
    """Starts a command, and freezes it once it has begun to write."""
    process = cli.start(program, *command, variables=variables, **QUIET)
    wait_for(lambda: list(cli.folder.glob(pattern)), pause=0.001)
    process.send_signal(signal.SIGSTOP)
    return process


@pytest.mark.parametrize("storage", sweep(["folder", "bucket"], quick=["folder"]))
def test_stalled_readers_hold_their_checkpoints_and_no_others(cli, request, storage):
    job_id, stored = start_saving_job(cli, request, storage)
    backup = stalled(cli, "backup/incomplete/jobs.sqlite", "backup", "backup")
    export = stalled(cli, "weights/**/.partial-*", "export", job_id, "weights")
    await_saves(cli, job_id, 8)
    cli("cancel", job_id)
    assert len(stored()) <= 4
    cli("delete", job_id)
    assert 1 <= len(stored()) <= 2

    for reader in (backup, export):
        reader.send_signal(signal.SIGCONT)
        assert reader.wait(120) == 0, reader.stderr.read()
    wait_for(lambda: not stored())
    cli("restore", "backup", "restored/coordinator")
    assert (cli.folder / "weights/model.safetensors").exists()


@pytest.mark.full
def test_an_export_from_python_holds_its_checkpoint_and_outlasts_a_restart(cli, request, stubs):
    job_id, _ = start_saving_job(cli, request, "folder")

    def stalled_export(name):
        script = f"import lockstep; lockstep.Client().export('{job_id}', '{name}')"
        python = {"program": sys.executable, "variables": {"PYTHONPATH": str(stubs)}}
        return stalled(cli, f"{name}/.partial-*", "-c", script, **python)

    held = stalled_export("held")
    await_saves(cli, job_id, 4)
    held.send_signal(signal.SIGCONT)
    assert held.wait(120) == 0, held.stderr.read()

    cli("cancel", job_id)
    interrupted = stalled_export("interrupted")
    interrupted.send_signal(signal.SIGINT)
    interrupted.send_signal(signal.SIGCONT)
    assert interrupted.wait(60) != 0
    assert list(cli.folder.glob("interrupted/*")) == []

    patient = stalled_export("patient")
    cli.started[0].kill()
    cli.started[0].wait()
    patient.send_signal(signal.SIGCONT)
    time.sleep(0.5)
    cli.restart_coordinator()
    assert patient.wait(120) == 0, patient.stderr.read()
    cli("export", job_id, "calm")
    assert files_of(cli.folder / "patient") == files_of(cli.folder / "calm")


def test_a_backup_of_an_earlier_client_holds_only_its_snapshot(cli, request):
    job_id, stored = start_saving_job(cli, request, "folder")
    stream = RawApi(cli).method("AdminService.Backup")({}, 300)
    assert next(stream)["path"] == "jobs.sqlite"
    await_saves(cli, job_id, 6)
    cli("cancel", job_id)
    wait_for(lambda: len(stored()) == 2)
    assert not any("loss" in message for message in stream)
    wait_for(lambda: len(stored()) == 1)


@pytest.mark.full
def test_the_hold_of_a_reader_that_died_runs_out_and_its_command_can_be_repeated(cli, request):
    job_id, stored = start_saving_job(cli, request, "folder", "--lease", 2)
    stalled(cli, "backup/incomplete/jobs.sqlite", "backup", "backup").kill()
    stalled(cli, "weights/**/.partial-*", "export", job_id, "weights").kill()
    await_saves(cli, job_id, 2)
    cli("cancel", job_id)
    wait_for(lambda: len(stored()) == 1)
    cli("backup", "backup")
    cli("export", job_id, "weights")
    assert list(cli.folder.glob("**/.partial-*")) == list(cli.folder.glob("*/incomplete")) == []


def test_interrupted_readers_clean_up_and_others_outlast_a_restart(cli, request):
    job_id, _ = start_saving_job(cli, request, "folder")
    cli("cancel", job_id)
    commands = {
        "backup/incomplete/jobs.sqlite": ["backup", "backup"],
        "weights/**/.partial-*": ["export", job_id, "weights"],
    }
    for pattern, command in commands.items():
        reader = stalled(cli, pattern, *command)
        reader.send_signal(signal.SIGINT)
        reader.send_signal(signal.SIGCONT)
        assert reader.wait(60) != 0
        assert list(cli.folder.glob(f"{command[-1]}/**/*")) == []

    readers = [stalled(cli, pattern, *command) for pattern, command in commands.items()]
    cli.started[0].kill()
    cli.started[0].wait()
    for reader in readers:
        reader.send_signal(signal.SIGCONT)
    time.sleep(0.5)
    cli.restart_coordinator()
    for reader in readers:
        assert reader.wait(120) == 0, reader.stderr.read()


def test_progress_resets_the_count_of_failed_attempts(cli):
    cli.start_coordinator()
    job_id = cli.submit(endless_job(max_attempts=2))
    for number in range(5):
        step = cli.first_run(job_id).get("checkpoint_step", 0)
        worker = cli.start_worker(f"node-{number}", 3)
        cli.await_run(job_id, lambda run, step=step: run.get("checkpoint_step", 0) > step)
        worker.kill()
        assert cli.await_run(job_id, lambda run: run["state"] != "RUNNING")["failed_attempts"] == 1
    cli.start_worker("last", 3)
    finish(cli, job_id)
    assert len(cli.events(job_id, "ATTEMPT_FAILED")) == 5


def test_the_step_timeout_grows_as_the_mesh_shrinks(cli):
    cli.programs = BIN
    cli.start_coordinator()
    cli.start_worker("one", 4)
    job_id = cli.submit(endless_job(mesh={"replicate": 4}, step_timeout=1, max_attempts=1))
    cli.await_training(job_id)
    urgent = cli.submit(endless_job(priority=1, mesh={"shard": 3}))
    assert cli.await_training(job_id, attempt=2)["mesh"]["replicate"] == 1
    rank = cli.pid_of_rank(job_id, 0)
    os.kill(rank, signal.SIGSTOP)
    time.sleep(2)
    os.kill(rank, signal.SIGCONT)
    assert cli.await_training(job_id)["attempts"] == 2
    cli("cancel", urgent)
    finish(cli, job_id)


@contextlib.contextmanager
def pausable_relay(address):
    """Yields the address of a TCP relay, and an event without which it passes no byte on."""
    is_open = threading.Event()
    is_open.set()

    def pump(source, target):
        with contextlib.suppress(OSError):
            while (chunk := source.recv(1 << 16)) and is_open.wait():
                target.sendall(chunk)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)

    def accept(server):
        host, port = address.split(":")
        with contextlib.suppress(OSError):
            while near := server.accept()[0]:
                far = socket.create_connection((host, int(port)))
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=pump, args=ends, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=accept, args=(server,), daemon=True).start()
        yield f"127.0.0.1:{server.getsockname()[1]}", is_open


@pytest.mark.full
def test_an_attempt_outlasts_a_pause_of_the_network_that_is_shorter_than_its_lease(cli):
    cli.start_coordinator(flags=["--lease", 60])
    with pausable_relay(cli.address) as (cli.address, is_open):
        cli.start_worker("one", 3)
        job_id = cli.submit(endless_job())
        cli.await_training(job_id)
        is_open.clear()
        time.sleep(35)
        is_open.set()
        assert cli.await_training(job_id)["attempts"] == 1
        finish(cli, job_id)


def test_a_plan_has_the_size_of_a_checkpoint(cli):
    job = tiny_job(model=LARGE, mesh={"shard": 3})
    planned = int(cli.json("plan", cli.write(job))["runs"][0]["checkpoint_bytes"])
    (saved,) = cli.json("checkpoints", cli.run(job)["id"])["checkpoints"]
    assert planned == int(saved["size_bytes"])
    assert f"a checkpoint has {planned / 2**20:.1f} MiB" in cli("plan", "job.yaml").stdout
