"""Priorities, quotas, workers' states and workers' flags, with the real programs."""

import os
import shutil

import numpy as np
import pytest
from harness import BIN, ENDLESS, QUIET, SMALL_REGNET, read_metrics, tiny_job, wait_for
from PIL import Image
from undisturbed import endless_job, finish

pytestmark = pytest.mark.usefixtures("forked_ranks")


def reason(cli, job_id):
    return cli.first_run(job_id).get("waiting_reason", "")


def test_a_higher_priority_preempts_through_a_checkpoint_and_changes_no_bit(cli):
    cli.start_coordinator()
    cli.start_worker("one", 3)
    low = cli.submit(endless_job(checkpoint={"every": ENDLESS}))
    cli.await_training(low)
    equal = cli.submit(tiny_job())
    assert "needs 1 CPU slot; free now: 0" in cli("list").stdout
    cli("cancel", equal)

    high = cli.submit(tiny_job(priority=5, mesh={"shard": 2}, steps=ENDLESS))
    cli.await_training(high)
    run = cli.await_training(low, attempt=2)
    assert run["mesh"]["shard"] == 1
    assert run["interruption"] == f"it makes room for {high}, which has a higher priority"
    assert "failed_attempts" not in run
    events = [(event["kind"], event.get("step")) for event in cli.json("events", low)["events"]]
    saved = dict(events)["CHECKPOINT_SAVED"]
    assert events[-2:] == [("ATTEMPT_INTERRUPTED", saved), ("ATTEMPT_STARTED", saved)]

    cli("cancel", high)
    assert cli.await_training(low, attempt=3)["mesh"]["shard"] == 3
    cli("cancel", low)
    finish(cli, low)
    assert "priority is the whole job's" in cli.refusal(
        tiny_job(compare={"candidates": [{"priority": 1}]})
    )
    assert "priority" in cli.refusal(tiny_job(priority=1001))


def test_a_preempted_team_does_not_learn_the_other_teams_job(cli):
    cli.start_coordinator()
    cli.start_worker("one", 1)
    low = cli.submit(tiny_job(steps=ENDLESS))
    cli.await_training(low)
    high = cli("submit", cli.write(tiny_job(priority=1)), "--team", "other").stdout.strip()
    assert "another team's job" in cli.await_training(low, attempt=2)["interruption"]
    assert high not in cli("events", low).stdout


def test_quotas_and_the_order_outlast_a_restart(secured, cli):
    coordinator = secured.start()
    secured.start_worker("one", 2)
    ann, bob = secured.user("ann", team="a"), secured.user("bob", team="b")
    cli("teams", "set", "a", "--quota", 1)
    assert cli.json("teams", "set", "a", "--max-priority", 3)["quota"] == 1
    assert "may give at most 3" in ann.refusal(tiny_job(priority=4))
    first = ann.submit(tiny_job(steps=ENDLESS, labels={"kind": "long", "it's": '"; --'}))
    second = ann.submit(tiny_job(labels={"kind": "short"}))
    other = bob.run(tiny_job(labels={"kind": "short"}))["id"]

    coordinator.kill()
    coordinator.wait()
    secured.start(port=cli.address.split(":")[1])
    assert reason(ann, second) == "needs 1 slot; team a has a quota of 1, and holds 1"
    assert ann.json("teams")["teams"] == [
        {"name": "a", "quota": 1, "max_priority": 3, "busy_slots": 1}
    ]

    def listed(*flags):
        return [job["id"] for job in cli.json("list", *flags).get("jobs", [])]

    assert listed("--state", "queued") == [second]
    assert listed("--state", "Running,SUCCEEDED") == [other, first]
    assert listed("--team", "a") == [second, first]
    assert listed("--label", "kind=short") == [other, second]
    assert listed("--label", "kind=long", "--label", "it's=\"; --") == [first]
    assert listed("--label", "kind=short", "--team", "a", "--state", "failed") == []
    assert "give queued" in cli("list", "--state", "done", code=2).stderr

    cli("teams", "set", "a", "--quota", 2)
    assert ann.json("watch", second)["state"] == "SUCCEEDED"


def test_a_cordon_lets_runs_finish_and_a_removed_worker_exits(cli):
    cli.start_coordinator()
    one = cli.start_worker("one", 2)
    running = cli.submit(endless_job(mesh=None))
    cli.await_training(running)
    assert "cordoned" in cli("workers", "cordon", "one").stdout
    waiting = cli.submit(tiny_job())
    assert "cordoned, drained or in quarantine: 2" in reason(cli, waiting)
    cli("workers", "uncordon", "one")
    cli("watch", waiting)
    assert cli.first_run(running)["attempts"] == 1

    cli.start_worker("two", 1)
    cli("workers", "remove", "one")
    assert list(cli.workers()) == ["two"]
    assert one.wait(30) == 0
    assert cli.await_training(running, attempt=2)["rank_workers"] == ["two"]
    assert "no worker named one" in cli("workers", "remove", "one", code=2).stderr
    cli.start_worker("one", 2)
    assert "draining" not in cli.workers()["one"]
    away = cli.start_worker("away", 1)
    cli("workers", "cordon", "away")
    away.kill()
    wait_for(lambda: "away" not in cli.workers())
    cli("workers", "uncordon", "away")
    cli.start_worker("away", 1)
    assert "cordoned" not in cli.workers()["away"]
    finish(cli, running)


def test_the_tensor_axis_stays_on_one_worker_unless_none_could_hold_it(cli):
    cli.start_coordinator()
    cli.start_worker("one", 1)
    cli.start_worker("two", 1)
    job = tiny_job(mesh={"tensor": 2})
    assert "so it crosses between them" in cli.run(job)["warnings"][0]
    cli.start_worker("three", 3)
    cli.start_worker("four", 3)
    placed = cli.run(tiny_job(mesh={"tensor": 2, "shard": 2}))
    assert placed["runs"][0]["rank_workers"] == ["four", "four", "three", "three"]
    assert "warnings" not in placed


def test_a_job_goes_where_its_data_root_is(cli):
    trained = cli.run(tiny_job())
    data = cli.folder / "data"
    shutil.copytree(cli.folder / "out", data / "model")
    shutil.copy(cli.folder / "tokens.npy", data)
    job = tiny_job(
        model={"hugging_face": "root://d/model"},
        data={"tokens": "root://d/tokens.npy", "sequence_length": 9},
    )
    assert "give --data-root d=DIR" in cli.refusal(job)
    assert "3 steps of 7 samples" in cli("plan", "job.yaml", "--data-root", "d=data").stdout
    cli("run", "job.yaml", "--data-root", "d=data", "--out", "local")
    assert read_metrics(cli.folder / "local")["loss"][2] < trained["runs"][0]["latest"]["loss"]

    cli.start_coordinator()
    cli.start_worker("bare", 1)
    submitted = cli("submit", "job.yaml")
    assert "no worker with the data root d is connected to check" in submitted.stderr
    assert "with the data root d have 0" in reason(cli, submitted.stdout.strip())
    cli.start_worker("rooted", 1, flags=["--data-root", "d=data"])
    done = cli.json("watch", submitted.stdout.strip())
    assert done["runs"][0]["latest"]["loss"] == read_metrics(cli.folder / "local")["loss"][2]
    assert (
        "absent.npy"
        in cli("run", "job.yaml", "--set", "data.tokens=root://d/absent.npy", code=2).stderr
    )

    # These are more checks than a worker runs at once.
    plans = [cli.start("lockstep", "plan", cli.write(job), **QUIET) for _ in range(5)]
    assert all("3 steps of 7 samples" in plan.communicate(timeout=60)[0] for plan in plans)

    for shade in range(4):
        (data / f"photos/{shade % 2}").mkdir(parents=True, exist_ok=True)
        Image.new("L", (9, 9), 50 * shade).save(data / f"photos/{shade % 2}/{shade}.png")
    model = {"regnet": SMALL_REGNET, "head": {"classifier": {"classes": 2}}}
    runs = [
        cli.run(
            tiny_job(
                model=model, loss="cross_entropy", data={"images": path, "crops": [{"size": 8}]}
            )
        )
        for path in ("root://d/photos", "data/photos")
    ]
    assert len({job["runs"][0]["fingerprint"] for job in runs}) == 1


def test_the_cache_keeps_its_bound_and_what_is_in_use(cli):
    size = (cli.folder / "tokens.npy").stat().st_size
    cli.start_coordinator()
    worker = cli.start_worker("one", 2, flags=["--cache-size", int(2.5 * size)])

    def job_on(shift, **changes):
        np.save(cli.folder / "other.npy", (np.load(cli.folder / "tokens.npy") + shift) % 101)
        return tiny_job(data={"tokens": "other.npy", "sequence_length": 9}, **changes)

    def cached():
        return {path.name for path in (cli.folder / "one/cache").iterdir() if path.is_file()}

    lasting = cli.submit(job_on(0, steps=ENDLESS))
    cli.await_training(lasting)
    oldest = cached()
    for shift in (1, 2):
        newest = {cli.run(job_on(shift))["inputs"][0]["digest"]}
        assert cached() == oldest | newest
    cli("cancel", lasting)
    last = {cli.run(job_on(3))["inputs"][0]["digest"]}
    assert last | newest == cached()
    worker.terminate()
    worker.wait()
    cli.start_worker("one", 2, flags=["--cache-size", size])
    assert cached() == last


def test_ranks_get_the_workers_variables_but_not_its_token(secured, cli):
    cli.programs = BIN
    secured.start()
    node = secured.user("node", "worker")
    node.env |= {"CUDA_VISIBLE_DEVICES": "3,1", "NCCL_IB_HCA": "mlx5"}
    node.start_worker("one", 1, waits=False, flags=["--interface", "lo"])
    assert wait_for(cli.workers)["one"]["address"] == "127.0.0.1"
    job_id = cli.submit(tiny_job(steps=ENDLESS))
    with open(f"/proc/{cli.pid_of_rank(job_id, 0)}/environ", "rb") as file:
        variables = os.fsdecode(file.read()).split("\0")
    assert {"CUDA_VISIBLE_DEVICES=3,1", "NCCL_IB_HCA=mlx5", "NCCL_SOCKET_IFNAME==lo"} <= set(
        variables
    )
    assert not any(node.token in variable for variable in variables)
    for flag, advice in {
        "--interface=absent0": "those that have are",
        "--data-root=d=absent": "no such folder",
        "--data-root=data": "NAME=DIR",
        "--http=0.0.0.0:0": "--insecure",
    }.items():
        wrong = node.start_worker("two", 1, waits=False, flags=[flag], **QUIET)
        assert advice in wrong.communicate(timeout=60)[1]
        assert wrong.returncode == 2
