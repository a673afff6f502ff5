"""Random faults, after which every job must have the bytes of an undisturbed run."""

import collections
import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from chaos import SLOTS, Chaos
from fork_server import with_forked_ranks
from harness import Cli, wait_for
from object_store import ObjectStore
from undisturbed import assert_undisturbed, endless_job

CHECKING = threading.Lock()


def check_readers(chaos):
    """An export has the undisturbed weights of some step, unless it names a damaged file."""
    (chaos.cli.folder / "calm").mkdir()
    with Cli(chaos.cli.folder / "calm") as calm:
        calm.programs = with_forked_ranks()
        calm.start_coordinator()
        calm.start_worker("one", 1)
        every_step = {"every": 1, "keep": chaos.steps}
        job = calm.run(endless_job(steps=chaos.steps, mesh=None, checkpoint=every_step))
        for folder, reader in chaos.readers.items():
            error = reader.stderr.read()
            assert reader.returncode == 0 or "damaged" in error, error
            if reader.returncode == 0 and "export" in reader.args:
                step = error.split(" step ")[1].split()[0]
                calm("export", job["id"], folder, "--step", step)
                ours, theirs = (
                    cli.folder / folder / "model.safetensors" for cli in (chaos.cli, calm)
                )
                assert ours.read_bytes() == theirs.read_bytes()


def check_jobs(chaos):
    """Returns how often each kind of event has happened."""
    events = collections.Counter()
    for watcher in chaos.watchers.values():
        out, err = watcher.communicate(timeout=60)
        assert watcher.returncode == 0, out + err
        job = json.loads(out)
        assert_undisturbed(chaos.cli, job)
        for event in chaos.cli.json("events", job["id"])["events"]:
            events[event["kind"]] += 1
            events["preemptions"] += event["text"].startswith("it makes room")
            events["damaged caches"] += "the cached copy" in event["text"]
        chaos.cli("delete", job["id"])
    return events


def check_nothing_is_left(chaos):
    cli = chaos.cli
    assert cli.processes("lockstep-rank") == []
    for folder in ("coordinator/shards", "coordinator/files", "one/attempts", "two/attempts"):
        wait_for(lambda folder=folder: not list((cli.folder / folder).glob("*")))
    assert list(cli.folder.glob("**/.partial-*")) == []
    if chaos.store:
        wait_for(lambda: chaos.store.keys("/shards/") == chaos.store.uploads() == [], 120, 0.5)
    for daemon in (*chaos.workers.values(), chaos.coordinator):
        daemon.terminate()
        assert daemon.wait(30) == 0
    assert cli.processes() == []


def run_chaos(cli, faults, seed, **setting):
    chaos = Chaos(cli, seed, **setting)
    chaos.strike(faults or len(chaos.kinds()))
    wait_for(lambda: len(cli.workers()) == len(SLOTS))
    for name in SLOTS:
        cli("workers", "uncordon", name)
    wait_for(lambda: chaos.tend() == 0, seconds=600, pause=0.5)
    with CHECKING:
        check_readers(chaos)
        events = check_jobs(chaos)
    print(f"{len(chaos.watchers)} jobs; {dict(chaos.faults)}; {dict(events)}")
    assert events["JOB_ENDED"] == len(chaos.watchers) + chaos.resumes
    assert events["ATTEMPT_STARTED"] >= len(chaos.watchers) + chaos.faults.total() // 4
    check_nothing_is_left(chaos)
    return events


def test_one_fault_of_each_kind(cli, store):
    run_chaos(cli, faults=None, seed=1, steps=120, store=store)


@pytest.mark.full
def test_a_thousand_faults_in_four_clusters(tmp_path, seaweed, hosts):
    """Two clusters use object storage, and two use folders.

    The last has a network namespace for each host, and ranks that start as they do for users. The
    others fork theirs, or two cores would do little but load LibTorch.
    """
    programs = with_forked_ranks()

    def run(seed):
        (tmp_path / str(seed)).mkdir()
        with contextlib.ExitStack() as stack:
            cli = stack.enter_context(Cli(tmp_path / str(seed)))
            if seed == 3:
                return run_chaos(cli, 145, seed, steps=120, hosts=hosts)
            cli.programs = programs
            store = stack.enter_context(ObjectStore(cli, seaweed)) if seed < 2 else None
            return run_chaos(cli, 285, seed, steps=300, store=store)

    with ThreadPoolExecutor(4) as threads:
        events = sum(threads.map(run, range(4)), collections.Counter())
    for kind in ("preemptions", "damaged caches", "CHECKPOINT_DAMAGED", "JOB_RESUMED"):
        assert events[kind] >= 3, kind
