"""`checkpoint.keep_best`, and the places that show a validation."""

import pytest
from harness import ENDLESS, flip_bit, read_metrics, tiny_job, wait_for
from secured import fetch
from steering_rigs import HELD_OUT, column, fork, overfitting_job


def weights_in(cli, name):
    return (cli.folder / name / "model.safetensors").read_bytes()


@pytest.mark.usefixtures("shared_cluster")
def test_the_best_checkpoint_stays_and_best_takes_it(cli):
    job = cli.json("run", cli.write(overfitting_job(cli)), "--out", "best", "--best")
    losses = column(cli, job, "val_loss")
    best = min(losses, key=losses.get)
    assert 3 < best < 57
    assert (job["runs"][0]["best_step"], job["runs"][0]["best_val_loss"]) == (best, losses[best])
    listed = cli.json("checkpoints", job["id"])["checkpoints"]
    assert [(one["step"], one["val_loss"], "is_best" in one) for one in listed] == [
        (best, losses[best], True),
        (60, losses[60], False),
    ]
    assert cli("checkpoints", job["id"]).stdout.splitlines()[1].endswith("best")
    cli("resume", job["id"], "--steps", 66)
    assert cli.checkpoints(job["id"]) == [best, 66]
    cli("export", job["id"], "again", "--best")
    plain = cli.run(overfitting_job(cli, steps=best, checkpoint=None))
    assert weights_in(cli, "best") == weights_in(cli, "again") == weights_in(cli, "out")

    assert "keep_best: true" in cli("export", plain["id"], "none", "--best", code=2).stderr
    assert "keep_best: true" in cli("run", "job.yaml", "--out", "none", "--best", code=2).stderr
    assert "model.lora" in cli("run", "job.yaml", "--out", "none", "--merge", code=2).stderr
    assert "excludes" in cli("export", job["id"], "none", "--best", "--step", 3, code=2).stderr

    # A fork's best is among its own checkpoints, of which its first counts if it measured the same.
    from_best = fork(cli, job, {"steps": 60}, "--step", best)
    assert from_best["runs"][0]["best_step"] == best
    for settings in ({}, {"validation.data.tokens": "tokens.npy"}, {"batch_size": 5}):
        late = fork(cli, job, {"steps": 75} | settings)
        own = column(cli, late, "val_loss")
        if not settings:
            own[66] = column(cli, job, "val_loss")[66]
        assert late["runs"][0]["best_step"] == min(own, key=own.get)


@pytest.mark.usefixtures("shared_cluster")
def test_the_last_step_can_be_the_best_and_new_lows_push_out_no_periodic_checkpoint(cli):
    checkpoint = {"keep": 3, "every": 5, "keep_best": True}
    job = cli.run(tiny_job(steps=19, validation=HELD_OUT, checkpoint=checkpoint))
    losses = column(cli, job, "val_loss")
    assert list(losses.values()) == sorted(losses.values(), reverse=True)
    assert job["runs"][0]["best_step"] == 19
    assert cli.checkpoints(job["id"]) == [10, 15, 19]


@pytest.mark.usefixtures("forked_ranks")
def test_the_best_checkpoint_survives_failures_and_is_replaced_if_it_is_damaged(cli):
    coordinator = cli.start_coordinator(flags=["--http", "127.0.0.1:0"])
    worker = cli.start_worker("one", 1)
    checkpoint = {"keep": 1, "keep_best": True, "every": 30}
    job = {"id": cli.submit(overfitting_job(cli, steps=ENDLESS, checkpoint=checkpoint))}
    before = cli.await_run(job["id"], lambda run: run.get("checkpoint_step", 0) > 60)
    scrape = fetch(cli.pages + "/metrics")[1]
    for name in ("val_loss", "val_accuracy", "targets"):
        assert f"lockstep_run_{name}{{" in scrape
    for process in (worker, coordinator):
        process.kill()
        process.wait()
    cli.restart_coordinator(flags=["--lease", 1])
    cli.start_worker("one", 1)
    wait_for(lambda: cli.first_run(job["id"])["attempts"] == 2)
    saved = cli.first_run(job["id"])["checkpoint_step"]
    cli.await_run(job["id"], lambda run: run["checkpoint_step"] > saved)
    run = cli.json("cancel", job["id"])["runs"][0]
    losses = column(cli, job, "val_loss")
    best = run["best_step"]
    assert best == before["best_step"] == min(losses, key=losses.get)
    assert cli.checkpoints(job["id"]) == [best, run["checkpoint_step"]]

    # With both checkpoints damaged, the run trains from the start and finds its best again.
    for shard in cli.folder.glob("coordinator/shards/*.*/*"):
        flip_bit(shard, shard.stat().st_size - 5)
    cli.start("lockstep", "resume", job["id"])
    run = cli.await_run(job["id"], lambda run: run["attempts"] == 5 and run["step"] > 90)
    assert run["best_step"] == best
    cli("export", job["id"], "best", "--best")


@pytest.mark.usefixtures("shared_cluster")
def test_the_accuracy_and_the_targets_are_shown_beside_the_validation_loss(cli):
    result = cli("run", cli.write(tiny_job(steps=4, validation=HELD_OUT)), "--out", "out")
    rows = read_metrics(cli.folder / "out")
    assert list(rows)[-3:] == ["skipped", "val_accuracy", "targets"]
    assert rows["targets"] == [7 * 8] * 4
    assert [one is not None for one in rows["val_accuracy"]] == [False, True] * 2
    last = f"{rows['val_accuracy'][-1]:.4f}"
    assert f"val_accuracy {last}" in result.stderr
    assert "VAL ACCURACY" in result.stdout
    assert last in result.stdout
    assert "Validation accuracy" in cli("report", cli.json("list")["jobs"][0]["id"]).stdout
