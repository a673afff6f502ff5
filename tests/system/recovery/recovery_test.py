"""Ranks, workers and the coordinator fail, and the job ends with the same bits."""

import json
import os
import re
import signal
import subprocess
import time

import pytest
from harness import ENDLESS, QUIET, TINY_LLAMA, tiny_job, wait_for
from undisturbed import assert_undisturbed, endless_job, finish

SHORT_LEASE = ("--lease", 3)


def start_saved(cli, **changes):
    job_id = cli.submit(endless_job(**changes))
    cli.await_run(job_id, lambda run: run.get("checkpoint_step"))
    return job_id


def await_ranks(cli, job_id, ranks):
    run = cli.await_run(
        job_id, lambda run: run["state"] == "RUNNING" and len(run["rank_workers"]) == ranks
    )
    return cli.await_training(job_id, run["attempts"])


def test_a_dead_rank_is_named_and_retried_up_to_max_attempts(cli):
    cli.start_coordinator()
    cli.start_worker("one", 2)
    cli.start_worker("two", 1)
    # A new checkpoint would reset the count, so the job saves only at the end of its first part.
    job_id = cli.run(endless_job(steps=5, checkpoint=None, max_attempts=3))["id"]
    cli.start("lockstep", "resume", job_id, "--steps", ENDLESS, stderr=subprocess.DEVNULL)
    for attempt, rank in enumerate([2, 0, 1], 1):
        assert cli.await_training(job_id, attempt + 1).get("failed_attempts", 0) == attempt - 1
        others = [cli.pid_of_rank(job_id, other) for other in range(3)]
        os.kill(others[rank], signal.SIGKILL)
        wait_for(lambda pids=others: not set(pids) & set(cli.processes()), 20)
        wait_for(lambda count=attempt: len(cli.events(job_id, "ATTEMPT_FAILED")) == count)
        assert re.search(
            f"rank {rank} on worker (one|two) was killed", cli("status", job_id).stdout
        )
    job = cli.json("watch", job_id, code=3)
    assert re.fullmatch(r"rank 1 on worker one was killed.*max_attempts is 3\)", job["error"])
    assert cli.processes("lockstep-rank") == []
    assert all(int(text.split()[2]) > 0 for text in cli.events(job_id, "ATTEMPT_STARTED")[1:])
    finish(cli, job_id)


def test_a_stalled_rank_is_named_with_the_step_and_the_collective(cli):
    cli.start_coordinator()
    cli.start_worker("one", 2)
    cli.start_worker("two", 1)
    job_id = start_saved(cli, step_timeout="3s")
    pid = cli.pid_of_rank(job_id, 2)
    os.kill(pid, signal.SIGSTOP)
    assert re.fullmatch(
        r"rank 2 on worker two stalled in step \d+ \(step_timeout is 3s\); "
        r"rank [01] waits in all-[-a-z]+ \d+ of ranks 0,1,2",
        cli.await_training(job_id, 2)["interruption"],
    )
    with pytest.raises(ProcessLookupError):
        os.kill(pid, signal.SIGCONT)
    finish(cli, job_id)


def test_a_rank_that_dies_in_the_rendezvous_leaves_nothing_for_the_next_attempt(cli):
    cli.start_coordinator()
    early, late = cli.start_worker("one", 4), cli.start_worker("two", 2)
    # Both workers are stopped, so that the first job cannot end before the second is placed.
    for worker in (early, late):
        worker.send_signal(signal.SIGSTOP)
    ids = [cli.submit(endless_job(steps=12)) for _ in range(2)]
    assert cli.first_run(ids[1])["rank_workers"] == ["two", "two", "one"]
    for worker in (early, late):
        worker.send_signal(signal.SIGCONT)
    # Rank 0 is stopped while it loads LibTorch, so rank 2 waits for it in the rendezvous.
    os.kill(cli.pid_of_rank(ids[1], 0), signal.SIGSTOP)
    time.sleep(2)
    os.kill(cli.pid_of_rank(ids[1], 2), signal.SIGKILL)
    jobs = [cli.json("watch", job_id) for job_id in ids]
    assert [job["runs"][0]["attempts"] for job in jobs] == [1, 2]
    for job in jobs:
        assert_undisturbed(cli, job)


def test_a_run_shrinks_when_a_worker_dies_and_grows_when_it_returns(cli):
    cli.start_coordinator()
    one, two = cli.start_worker("one", 2), cli.start_worker("two", 2)
    job_id = start_saved(cli, mesh={"replicate": 2, "shard": 2}, min_mesh={"shard": 2})
    two.kill()
    run = await_ranks(cli, job_id, 2)
    assert run["interruption"] == "worker two disconnected, and with it went rank 2, rank 3"
    assert (run["mesh"]["replicate"], run["mesh"]["shard"]) == (1, 2)
    assert len(cli.processes("lockstep-rank")) == 2

    one.kill()
    cli.start_worker("small", 1)
    wait_for(lambda: not cli.processes("lockstep-rank"), 10)
    assert "needs 2 CPU slots" in cli.first_run(job_id)["waiting_reason"]
    cli.start_worker("one", 2)
    await_ranks(cli, job_id, 2)
    cli.start_worker("two", 2)
    await_ranks(cli, job_id, 4)
    assert len(cli.events(job_id, "ATTEMPT_FAILED")) == 2
    finish(cli, job_id)


def test_a_worker_that_loses_its_lease_can_write_nothing_and_rejoins(cli):
    cli.start_coordinator(flags=SHORT_LEASE)
    stale = cli.start_worker("one", 1)
    cli.start_worker("two", 2)
    job_id = start_saved(cli, mesh=None)
    pid = cli.pid_of_rank(job_id, 0)
    stale.send_signal(signal.SIGSTOP)
    run = cli.await_training(job_id, 2)
    assert "worker one sent no heartbeat for 3s" in run["interruption"]
    assert list(cli.workers()) == ["two"]
    assert (
        len([path for path in (cli.folder / "coordinator/shards").iterdir() if not path.suffix])
        == 1
    )
    stale.send_signal(signal.SIGCONT)
    wait_for(lambda: "one" in cli.workers())
    assert pid not in cli.processes()
    finish(cli, job_id)


@pytest.mark.parametrize(
    "number", [signal.SIGKILL, pytest.param(signal.SIGTERM, marks=pytest.mark.full)]
)
def test_a_restarted_coordinator_adopts_its_ranks_and_its_clients_carry_on(cli, number):
    coordinator = cli.start_coordinator()
    cli.start_worker("one", 2)
    cli.start_worker("two", 1)
    running, queued = start_saved(cli), cli.submit(endless_job(steps=12))
    watcher = cli.start("lockstep", "watch", queued, "--json", **QUIET)
    assert "waiting" in watcher.stderr.readline()
    ranks = sorted(cli.processes("lockstep-rank"))
    rival = cli.start(
        "lockstep-coordinator", "--listen", "127.0.0.1:0", "--state-dir", "coordinator", **QUIET
    )
    assert "another daemon is using" in rival.communicate(timeout=30)[1]
    coordinator.send_signal(number)
    coordinator.wait()
    cli.restart_coordinator()

    saved = cli.first_run(running)["checkpoint_step"]
    assert cli.await_run(running, lambda run: run["checkpoint_step"] > saved + 30)["attempts"] == 1
    assert sorted(cli.processes("lockstep-rank")) == ranks
    assert sorted(cli.events(running, "ATTEMPT_ADOPTED")) == ["on worker one", "on worker two"]
    cli("cancel", running)
    job = json.loads(watcher.communicate(timeout=60)[0])
    assert job["runs"][0]["attempts"] == 1
    assert cli.events(queued, "JOB_ENDED") == ["SUCCEEDED"]
    assert_undisturbed(cli, job)
    finish(cli, running)


@pytest.mark.parametrize(
    "number", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.full)]
)
def test_a_coordinator_that_is_away_for_longer_than_the_lease_spends_no_attempt(cli, number):
    coordinator = cli.start_coordinator(flags=SHORT_LEASE)
    cli.start_worker("one", 2)
    cli.start_worker("two", 1)
    job_id = start_saved(cli, max_attempts=1)
    coordinator.send_signal(number)
    wait_for(lambda: not cli.processes("lockstep-rank"), 20)
    if number == signal.SIGSTOP:
        coordinator.send_signal(signal.SIGCONT)
    else:
        cli.restart_coordinator(flags=SHORT_LEASE)
    assert "failed_attempts" not in cli.await_training(job_id, 2)
    assert "the coordinator was away" in cli.events(job_id, "ATTEMPT_INTERRUPTED")[0]
    finish(cli, job_id)


def test_a_drain_moves_a_run_and_loses_no_step(cli):
    cli.start_coordinator()
    one = cli.start_worker("one", 2)
    cli.start_worker("two", 1)
    job_id = cli.submit(endless_job(max_attempts=1, checkpoint=None))
    cli.await_training(job_id)
    one.terminate()
    assert one.wait(30) == 0
    await_ranks(cli, job_id, 1)

    assert cli.json("workers", "drain", "two")["busy_slots"] == 0
    run = cli.first_run(job_id)
    assert run["step"] == run["checkpoint_step"] > 0
    assert "drained or in quarantine: 1" in run["waiting_reason"]
    assert "drained" in cli("workers").stdout
    assert "no worker named one" in cli("workers", "drain", "one", code=2).stderr
    cli("workers", "uncordon", "two")
    cli.await_training(job_id, 3)
    events = cli.json("events", job_id)["events"]
    steps = [e["step"] for e in events if e["kind"] in ("ATTEMPT_INTERRUPTED", "ATTEMPT_STARTED")]
    assert steps[0] == 0 < steps[1] == steps[2] < steps[3] == steps[4]
    cli("cancel", job_id)
    finish(cli, job_id, "--mesh", "shard=1")


@pytest.mark.full
def test_a_slot_that_keeps_failing_is_quarantined(cli):
    coordinator = cli.start_coordinator()
    cli.start_worker("one", 2)
    job_id = cli.submit(endless_job(mesh={"shard": 2}))
    for attempt in (1, 2, 3):
        cli.await_training(job_id, attempt)
        os.kill(cli.pid_of_rank(job_id, 1), signal.SIGKILL)
    await_ranks(cli, job_id, 1)
    assert "slot 1 of worker one failed 3 times" in cli.events(job_id, "SLOT_QUARANTINED")[0]
    coordinator.kill()
    coordinator.wait()
    cli.restart_coordinator()
    assert wait_for(cli.workers)["one"]["quarantined_slots"] == [1]
    cli("workers", "uncordon", "one")
    await_ranks(cli, job_id, 2)
    finish(cli, job_id)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"optimizer": {"sgd": {"lr": 1e30}}, "steps": ENDLESS}, "is not finite"),
        (
            {"model": {"llama": TINY_LLAMA | {"intermediate_size": 2**17}}, "batch_size": 2**16},
            "out of memory",
        ),
    ],
)
def test_a_failure_that_would_recur_is_not_retried(cli, changes, cause):
    cli.start_coordinator()
    cli.start_worker("one", 2, prefix=["prlimit", f"--as={16 << 30}"])
    job = cli.run(tiny_job(mesh={"shard": 2}, checkpoint={"every": 1}, **changes), code=3)
    assert cause in job["error"]
    assert job["runs"][0]["attempts"] == 1
    assert job["runs"][0].get("checkpoint_step", 0) == job["runs"][0]["step"]


@pytest.mark.full
def test_a_local_comparison_recovers_and_stays_identical(cli):
    job = endless_job(steps=150, mesh=None, compare={"candidates": [{"mesh": {"shard": 2}}]})
    client = cli.start("lockstep", "run", cli.write(job), "--json", **QUIET)
    job_id = re.search("j-[0-9a-f]+", client.stderr.readline())[0]
    wait_for(lambda: cli.json("status", job_id)["runs"][1].get("checkpoint_step"))
    os.kill(cli.pid_of_rank(job_id, 1), signal.SIGKILL)
    out, err = client.communicate(timeout=120)
    assert re.search(r"candidate-1: attempt 1 ended: rank 1 .* was killed.*\n.*restarted", err)
    assert json.loads(out)["verdict"] == "IDENTICAL"
