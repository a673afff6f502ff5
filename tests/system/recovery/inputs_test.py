"""Inputs that are damaged or change, and what a restart needs of them."""

import os
import shutil

import numpy as np
import pytest
from harness import TINY_LLAMA, flip_bit, sweep, tiny_job, wait_for
from undisturbed import assert_undisturbed, endless_job, finish

pytestmark = pytest.mark.usefixtures("forked_ranks")

DIGEST = "?" * 64
BYTES_LLAMA = {"llama": TINY_LLAMA | {"vocab_size": 256}}


def cached(cli, worker="one"):
    return sorted(cli.folder.glob(f"{worker}/cache/{DIGEST}"), key=os.path.getsize)


def flip_in_place(path, offset):
    """Leaves the file's times as they were, as a faulty disk does."""
    before = path.stat()
    flip_bit(path, offset)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("damage", ["bit", "length", "record"])
def test_a_damaged_cache_is_fetched_again(cli, damage):
    cli.start_coordinator()
    cli.start_worker("one", 3)
    job = cli.run(endless_job(steps=5, max_attempts=1))
    (copy,) = cached(cli)
    if damage == "length":
        os.truncate(copy, 9000)
    else:
        flip_in_place(copy, 8000)
    if damage == "record":
        flip_bit(copy.parent / "records" / copy.name, 20)
    assert_undisturbed(cli, cli.json("resume", job["id"], "--steps", 40))
    assert copy.read_bytes() == (cli.folder / "tokens.npy").read_bytes()


def test_damage_to_the_cache_of_a_running_job_changes_no_bit(cli):
    cli.start_coordinator()
    cli.start_worker("one", 3)
    # A rank would keep a file of one block in its memory.
    np.save(cli.folder / "tokens.npy", np.arange(20_000) % 101)
    job_id = cli.submit(endless_job(seed=8))
    cli.await_training(job_id)
    flip_in_place(cached(cli)[0], 8000)
    cli.await_training(job_id, attempt=2)
    assert "the cached copy of tokens.npy is damaged" in cli("events", job_id).stdout
    finish(cli, job_id)


def test_submitting_the_sound_file_replaces_a_damaged_input(cli):
    cli.start_coordinator()
    waiting = cli.submit(endless_job(steps=8))
    (stored,) = cli.folder.glob(f"coordinator/files/{DIGEST}")
    flip_in_place(stored, 8000)
    second = cli.submit(endless_job(steps=8))
    assert stored.read_bytes() == (cli.folder / "tokens.npy").read_bytes()

    flip_in_place(stored, 8000)
    cli.start_worker("one", 3)
    assert "its stored copy is damaged" in cli.json("watch", waiting, code=3)["error"]
    cli("watch", second, code=3)
    cli.run(tiny_job())
    assert_undisturbed(cli, cli.json("resume", waiting))


def start_with_root(cli, name="one", folder="corpus"):
    (cli.folder / folder).mkdir(exist_ok=True)
    shutil.copy(cli.folder / "tokens.npy", cli.folder / folder)
    return cli.start_worker(name, 3, flags=["--data-root", f"corpus={folder}"])


IN_ROOT = {"tokens": "root://corpus/tokens.npy", "sequence_length": 9}


def test_a_resume_is_refused_if_a_data_root_has_changed(cli):
    cli.start_coordinator()
    start_with_root(cli)
    job = cli.run(endless_job(steps=5, data=IN_ROOT))
    path = cli.folder / "corpus/tokens.npy"
    flip_in_place(path, 8000)
    refusal = cli("resume", job["id"], "--steps", 8, code=2).stderr
    assert "root://corpus/tokens.npy" in refusal
    assert "--allow-changed-data" in refusal
    assert cli.json("status", job["id"]) == job

    # The same content counts, whatever its times are.
    shutil.copy(cli.folder / "tokens.npy", path)
    assert_undisturbed(cli, cli.json("resume", job["id"], "--steps", 8))

    np.save(path, np.arange(900) % 101)
    allowed = cli.json("resume", job["id"], "--steps", 9, "--allow-changed-data")
    assert "whatever its data roots held" in allowed["warnings"][-1]
    cli("resume", job["id"], "--steps", 10)


def test_a_data_root_that_changes_under_a_running_job_fails_it(cli):
    cli.start_coordinator()
    start_with_root(cli)
    job_id = cli.submit(endless_job(data=IN_ROOT))
    cli.await_training(job_id)
    flip_bit(cli.folder / "corpus/tokens.npy", 8000)
    assert "--allow-changed-data" in cli.json("watch", job_id, code=3)["error"]
    flip_bit(cli.folder / "corpus/tokens.npy", 8000)
    finish(cli, job_id)


def test_workers_whose_data_roots_differ_do_not_train_together(cli):
    cli.start_coordinator()
    start_with_root(cli)
    start_with_root(cli, "two", "copy")
    flip_bit(cli.folder / "copy/tokens.npy", 8000)
    job = cli.run(tiny_job(data=IN_ROOT, mesh={"shard": 6}), code=3)
    assert "other content than is now in root://corpus/tokens.npy" in job["error"]
    assert job["runs"][0]["step"] == 0


@pytest.mark.parametrize("storage", sweep(["folder", "bucket"], quick=["bucket"]))
def test_a_restart_on_a_new_worker_needs_neither_the_text_nor_the_initial_weights(
    cli, request, storage
):
    (cli.folder / "corpus.txt").write_bytes(b"One job, one result. " * 250_000)
    data = {"text": "corpus.txt", "tokenizer": "bytes", "sequence_length": 9}
    cli.run(tiny_job(model=BYTES_LLAMA, data=data, steps=1))
    (cli.folder / "out").rename(cli.folder / "model")
    job = tiny_job(model={"hugging_face": "model"}, data=data, steps=4)
    calm = cli.run(job)["runs"][0]["fingerprint"]

    cli.start_coordinator(
        **request.getfixturevalue("store").options() if storage == "bucket" else {}
    )
    cli.start_worker("one", 1)
    job_id = cli.submit(job | {"steps": 10**6, "checkpoint": {"every": 2, "keep": 1000}})
    cli.await_run(job_id, lambda run: run.get("checkpoint_step"))
    step = cli.json("cancel", job_id)["runs"][0]["checkpoint_step"]
    cli("workers", "cordon", "one")
    cli.start_worker("two", 1)
    cli("resume", job_id, "--steps", step + 2)
    sizes = [path.stat().st_size for path in cached(cli, "two")]
    assert sizes == [(cli.folder / "model/config.json").stat().st_size, 4 * 21 * 250_000]

    # Damaged tokens are made again.
    tokens = cached(cli, "two")[-1]
    tokens.write_bytes(bytes(tokens.stat().st_size))
    assert cli.run(job)["runs"][0]["fingerprint"] == calm
    cli("delete", job_id)
    wait_for(lambda: not list(cli.folder.glob("coordinator/shards/*.-1")))
