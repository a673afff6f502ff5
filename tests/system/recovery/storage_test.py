"""Checkpoints on disks that are damaged, full, shared, or from an earlier release."""

import glob
import itertools
import json
import os
import signal
from pathlib import Path

import pytest
from harness import QUIET, TINY_LLAMA, tiny_job, wait_for
from undisturbed import assert_undisturbed, endless_job, finish

# A checkpoint of it has 37 MB, so that a shard takes several chunks.
LARGE = {"llama": TINY_LLAMA | {"vocab_size": 65536}}


def shards_of(root, step):
    return sorted(root.glob(f"**/a-*.{step}/*"))


def on_small_disk(cli, folder, megabytes):
    """Runs a command in a namespace where `folder` is a small file system."""
    (cli.folder / folder).mkdir()
    script = f'mount -t tmpfs -o size={megabytes}m none "$0" && exec "$@"'
    return ["unshare", "--map-root-user", "--mount", "sh", "-c", script, cli.folder / folder]


def fill(process, folder):
    """Leaves no byte free in a folder as that process sees it."""
    path = Path(f"/proc/{process.pid}/root{folder}/filler")
    with pytest.raises(OSError, match="No space"), path.open("ab", buffering=0) as file:
        file.writelines(itertools.repeat(bytes(1 << 16), 1 << 12))
    return path


@pytest.mark.parametrize("shared", [False, pytest.param(True, marks=pytest.mark.full)])
def test_a_damaged_checkpoint_is_passed_over(cli, shared):
    (cli.folder / "shared").mkdir()
    cli.start_coordinator(flags=["--checkpoint-dir", "shared"] * shared)
    cli.start_worker("one", 2)
    cli.start_worker("two", 1)
    root = cli.folder / ("shared" if shared else "coordinator")
    job = cli.run(endless_job(steps=8, checkpoint={"every": 2, "keep": 4}, max_attempts=1))
    truncated, flipped, removed = (shards_of(root, step)[-1] for step in (8, 6, 4))
    os.truncate(truncated, truncated.stat().st_size - 4)
    flipped.write_bytes(flipped.read_bytes()[:-1] + bytes([flipped.read_bytes()[-1] ^ 1]))
    removed.unlink()

    resumed = cli("resume", job["id"], "--steps", 12, "--mesh", "replicate=2", "--json")
    assert "the checkpoint of step 4 is damaged, so run main falls back to step 2" in resumed.stderr
    assert [text.split()[2] for text in cli.events(job["id"], "ATTEMPT_STARTED")] == list("08642")
    assert_undisturbed(cli, json.loads(resumed.stdout))
    assert cli.checkpoints(job["id"]) == [6, 8, 10, 12]
    cli("delete", job["id"])
    assert list(root.glob("**/a-*")) == []


def test_a_kill_at_any_stage_of_a_save_leaves_a_whole_checkpoint(cli):
    coordinator = cli.start_coordinator()
    worker = cli.start_worker("one", 2)
    job = tiny_job(model=LARGE, steps=10**6, batch_size=2, mesh={"shard": 2}, max_attempts=9)
    job_id = cli.submit(job | {"checkpoint": {"every": 1, "keep": 1}})
    stages = [
        ("one/attempts/*/shards-*/*/shard-*", "rank"),
        ("one/attempts/*/shards-*/*/" + "?" * 64, "worker"),
        ("coordinator/shards/a-" + "?" * 16 + "/*/*", "rank"),
        ("coordinator/shards/a-" + "?" * 16 + "/*/*", "coordinator"),
    ]
    for pattern, victim in stages:
        last = cli.first_run(job_id).get("checkpoint_step", 0)
        saved = cli.await_run(
            job_id, lambda run, last=last: run.get("checkpoint_step", 0) > last + 1
        )
        pid = cli.pid_of_rank(job_id, 1)
        wait_for(lambda pattern=pattern: glob.glob(pattern, root_dir=cli.folder), pause=0.001)
        if victim == "rank":
            os.kill(pid, signal.SIGKILL)
        elif victim == "worker":
            worker.kill()
            worker.wait()
            worker = cli.start_worker("one", 2)
        else:
            coordinator.kill()
            coordinator.wait()
            cli.restart_coordinator()
        (step,) = cli.checkpoints(job_id)
        assert step >= saved["checkpoint_step"]
    steps = cli.await_training(job_id)["step"] + 4
    cli.await_run(job_id, lambda run: run["checkpoint_step"] >= steps)
    # The transfer that the coordinator's death broke off went on in the same attempt.
    run = cli.json("cancel", job_id)["runs"][0]
    assert run["attempts"] == 4
    assert cli.events(job_id, "CHECKPOINT_DAMAGED") == []
    # The coordinator announces the job's end before it removes the attempt's unfinished shards.
    wait_for(lambda: len(list((cli.folder / "coordinator/shards").iterdir())) == 1, seconds=10)
    cli("export", job_id, "survivor")
    cli.run(job | {"steps": run["checkpoint_step"]})
    survivor, calm = (cli.folder / name / "model.safetensors" for name in ("survivor", "out"))
    assert survivor.read_bytes() == calm.read_bytes()


def test_a_last_save_that_finds_the_disk_full_fails_the_job(cli):
    cli.start_coordinator(prefix=on_small_disk(cli, "coordinator", 70))
    cli.start_worker("one", 1)
    job = cli.run(tiny_job(model=LARGE, batch_size=2, checkpoint={"every": 2}), code=3)
    assert (
        "cannot save the checkpoint of step 3: on the coordinator: cannot write /" in job["error"]
    )
    assert job["error"].endswith("No space left on device")
    assert job["runs"][0]["attempts"] == 1
    assert cli.checkpoints(job["id"]) == [2]
    cli("export", job["id"], "earlier")


def test_a_job_is_told_at_submission_that_its_checkpoints_do_not_fit(cli):
    cli.start_coordinator(prefix=on_small_disk(cli, "coordinator", 70))
    job = tiny_job(model=LARGE, steps=100, checkpoint={"every": 10, "keep": 3})
    assert "checkpoints grow to 144" in cli("submit", cli.write(job)).stderr
    larger = job | {"model": {"llama": TINY_LLAMA | {"vocab_size": 131072}}}
    refusal = cli("submit", cli.write(larger), code=3).stderr
    assert "the job's checkpoints need at least 72" in refusal
    assert "--storage" in refusal
    assert len(cli.json("list")["jobs"]) == 1


def test_a_full_disk_on_a_worker_fails_the_job_and_loses_nothing(cli):
    cli.start_coordinator()
    worker = cli.start_worker("one", 1, prefix=on_small_disk(cli, "one", 4))
    job_id = cli.submit(endless_job(mesh=None, checkpoint={"every": 50}))
    cli.await_run(job_id, lambda run: run.get("checkpoint_step"))
    # A save that is under way gives its room back.
    wait_for(
        lambda: fill(worker, cli.folder / "one") and cli.first_run(job_id)["state"] == "FAILED"
    )
    error = cli.json("watch", job_id, code=3)["error"]
    assert f"cannot write {cli.folder}/one/attempts/" in error
    assert "No space left on device" in error
    filler = fill(worker, cli.folder / "one")
    assert "No space left on device" in cli.json("resume", job_id, code=3)["error"]
    filler.unlink()
    finish(cli, job_id)


def test_cancel_and_delete_work_on_a_coordinator_with_a_full_disk(cli):
    coordinator = cli.start_coordinator(prefix=on_small_disk(cli, "coordinator", 40))
    cli.start_worker("one", 1)
    done = cli.run(endless_job(steps=8, mesh=None))
    waiting = cli.submit(endless_job())
    running = cli.submit(endless_job(mesh=None, checkpoint={"every": 50}))
    cli.await_run(running, lambda run: run.get("checkpoint_step"))
    folder = cli.folder / "coordinator"
    wait_for(lambda: fill(coordinator, folder) and cli.first_run(running)["state"] == "FAILED")
    assert "No space left on device" in cli.json("watch", running, code=3)["error"]

    fill(coordinator, folder)
    assert cli.json("cancel", waiting)["state"] == "CANCELLED"
    for job_id in (waiting, done["id"]):
        filler = fill(coordinator, folder)
        cli("delete", job_id)
    assert [(job["id"], job["state"]) for job in cli.json("list")["jobs"]] == [(running, "FAILED")]
    filler.unlink()
    finish(cli, running)


def test_shared_storage_may_move_but_not_vanish(cli):
    (cli.folder / "shared").mkdir()
    coordinator = cli.start_coordinator(flags=["--checkpoint-dir", "shared"])
    cli.start_worker("one", 1)
    job = cli.run(endless_job(steps=8, mesh=None))
    coordinator.terminate()
    coordinator.wait()
    (cli.folder / "shared").rename(cli.folder / "moved")
    blind = cli.start(
        "lockstep-coordinator", "--listen", cli.address, "--state-dir", "coordinator", **QUIET
    )
    assert "held checkpoints, and is missing" in blind.communicate(timeout=30)[1]

    cli.restart_coordinator(flags=["--checkpoint-dir", "moved"])
    shards_of(cli.folder / "moved", 8)[0].write_bytes(b"")
    assert_undisturbed(cli, cli.json("resume", job["id"], "--steps", 8))
    assert [text.split()[2] for text in cli.events(job["id"], "ATTEMPT_STARTED")] == list("085")


def test_a_worker_that_lacks_the_shared_storage_says_so(cli):
    hidden = on_small_disk(cli, "shared", 1)
    cli.start_coordinator(flags=["--checkpoint-dir", "shared"])
    cli.start_worker("one", 1, prefix=hidden)
    assert "mount the coordinator's --checkpoint-dir" in cli.run(tiny_job(), code=3)["error"]
