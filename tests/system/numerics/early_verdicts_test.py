"""Verdicts on runs that still train or that fail, and on steps that a twin does not reach."""

import pytest
from fork_server import with_forked_ranks
from harness import BUILT, ENDLESS, QUIET, read_metrics, tiny_job, wait_for

SHARDS = {"mesh": {"shard": 2}}
UP = "model.layers.1.mlp.up_proj"


@pytest.fixture(autouse=True)
def planted(cli):
    cli.programs = with_forked_ranks(BUILT / "tests/planted/dist/bin")


def faulty(fault, **changes):
    return {"name": fault, "labels": {"fault": fault}} | SHARDS | changes


def where(run):
    return run["verdict"], run["first_difference"]["step"], run["first_difference"]["phase"]


def starts(cli, job, run):
    """Returns the step from which each of the run's attempts started."""
    events = cli.json("events", job["id"])["events"]
    return [e["step"] for e in events if (e["kind"], e.get("run")) == ("ATTEMPT_STARTED", run)]


def test_stop_early_ends_endless_runs_that_cannot_train_side_by_side(cli):
    compare = {"stop_early": True, "candidates": [faulty("flipped_bit")]}
    job = cli.run(tiny_job(steps=ENDLESS, compare=compare), code=1)
    reference, candidate = job["runs"]
    assert (job["state"], where(candidate)) == ("SUCCEEDED", ("DIVERGED", 3, "LOSS"))
    assert candidate["first_difference"]["operator"]["module"] == UP
    for run in (reference, candidate):
        assert (run["state"], run["checkpoint_step"]) == ("CANCELLED", run["step"])
        assert len(read_metrics(cli.folder / "out" / run["name"])["loss"]) == run["step"]
        assert (cli.folder / "out" / run["name"] / "model.safetensors").exists()
    assert "flipped_bit was stopped early" in cli("status", job["id"]).stdout

    steps = max(reference["step"], candidate["step"]) + 1
    resumed = cli.json("resume", job["id"], "--steps", steps, code=1)
    assert [(run["state"], run["step"]) for run in resumed["runs"]] == [("SUCCEEDED", steps)] * 2
    assert where(resumed["runs"][1]) == ("DIVERGED", 3, "LOSS")


@pytest.mark.full
def test_a_verdict_is_shown_while_the_runs_go_on_and_outlasts_the_coordinator(cli):
    coordinator = cli.start_coordinator()
    cli.start_worker("one", 2)
    job_id = cli.submit(tiny_job(steps=ENDLESS, compare={"candidates": [faulty("stale_shard")]}))
    watch = cli.start("lockstep", "watch", job_id, **QUIET)
    assert any(line.startswith("stale_shard is DIVERGED") for line in watch.stderr)
    assert "first differs at step 3, PARAMETER" in next(watch.stderr)
    coordinator.kill()
    coordinator.wait()
    cli.restart_coordinator()
    before = cli.json("status", job_id)
    assert (before["state"], before["runs"][1]["verdict"]) == ("RUNNING", "DIVERGED")
    steps = sum(run["step"] for run in before["runs"])
    wait_for(lambda: sum(run["step"] for run in cli.json("status", job_id)["runs"]) > steps)
    # The candidate has made room for the replays, but has never shrunk.
    assert not cli.events(job_id, "ATTEMPT_FAILED")
    assert "interruption" not in before["runs"][1]
    assert len(cli.events(job_id, "VERDICT_GIVEN")) == 1
    cli("report", job_id, "--out", "report.html")
    assert "stale_shard" in (cli.folder / "report.html").read_text()


def test_candidates_that_overflow_get_their_first_differences_and_the_others_go_on(cli):
    candidates = [faulty("differs_and_overflows"), faulty("overflows"), SHARDS]
    job = tiny_job(steps=7, checkpoint={"every": 2}, compare={"candidates": candidates})
    job = cli.run(job, code=1)
    _, earlier, at_once, sound = job["runs"]
    assert [run["state"] for run in job["runs"]] == ["SUCCEEDED", "FAILED", "FAILED", "SUCCEEDED"]
    assert where(earlier) == ("DIVERGED", 2, "GRADIENT")
    assert where(at_once) == ("DIVERGED", 5, "LOSS")
    assert at_once["first_difference"]["operator"]["module"] == UP
    assert sound["verdict"] == "IDENTICAL"
    for replay in ("overflows/replay", "overflows/replay of the reference"):
        assert starts(cli, job, replay) == [4]
    assert "step 5: the loss is not finite" in at_once["interruption"]
    assert f"overflows failed: {at_once['interruption']}" in cli("status", job["id"]).stdout
    cli("report", job["id"], "--out", "report.html")


@pytest.mark.full
def test_a_candidate_that_crashes_for_good_fails_the_job_once_the_others_have_ended(cli):
    candidates = [faulty("crashes"), faulty("overflows", cut={"data": 3}), SHARDS]
    job = cli.run(tiny_job(steps=7, max_attempts=2, compare={"candidates": candidates}), code=3)
    _, crashed, other_cut, sound = job["runs"]
    assert job["error"].startswith("run crashes: rank ")
    assert (crashed["verdict"], crashed["attempts"]) == ("INCONCLUSIVE", 2)
    assert "max_attempts is 2" in crashed["verdict_reason"]
    assert where(other_cut) == ("DIVERGED", 5, "LOSS")
    assert sound["verdict"] == "IDENTICAL"
    assert (cli.folder / "out" / sound["name"] / "model.safetensors").exists()


@pytest.mark.full
@pytest.mark.parametrize("axis", ["shard", "replicate", "tensor", "pipeline"])
def test_the_checkpoint_of_a_replay_outlives_its_turn_to_be_removed(cli, axis):
    candidate = faulty("off_from_step_12", mesh={axis: 2})
    job = tiny_job(steps=40, cut={"data": 2, "tensor": 2}, checkpoint={"every": 5, "keep": 1})
    job = cli.run(job | {"compare": {"candidates": [candidate]}}, code=1)
    assert where(job["runs"][1]) == ("DIVERGED", 12, "GRADIENT")
    assert job["runs"][1]["first_difference"].get("pattern") != "NOT_REPRODUCED"
    assert [starts(cli, job, probe["name"]) for probe in job["probes"]] == [[10], [10]]


@pytest.mark.full
def test_a_difference_that_an_audit_undoes_is_no_verdict(cli):
    cli.start_coordinator()
    cli.start_worker("one", 4)
    candidate = faulty("bad_device", mesh={"shard": 3}, audit={"every": 8})
    compare = {"stop_early": True, "candidates": [candidate]}
    job = cli.run(tiny_job(steps=10, checkpoint={"every": 4}, compare=compare))
    assert (job["verdict"], job["runs"][1]["attempts"]) == ("IDENTICAL", 2)


def test_a_fault_that_begins_after_the_twins_is_found(cli):
    candidate = faulty("off_from_step_45", cut={"data": 3})
    job = tiny_job(steps=52, cut={"data": 2}, compare={"candidates": [candidate]})
    run = cli.json("run", cli.write(job), code=1)["runs"][1]
    assert where(run) == ("DIVERGED", 48, "GRADIENT")
    assert run["first_difference"]["ratio"] == pytest.approx(1.001)
    assert run["first_difference"]["explanation"].startswith("No operator differs")


@pytest.mark.full
def test_a_fault_is_found_where_training_has_amplified_rounding_far_beyond_it(cli):
    regnet = {"depth": 6, "w_0": 8, "w_a": 8, "w_m": 2, "group_width": 4}
    other_cut = {"cut": {"data": 1}, "mesh": {}}
    job = tiny_job(
        model={"regnet": regnet, "head": {"classifier": {"classes": 5}}},
        data={"synthetic": {"samples": 40, "shape": [3, 32, 32]}},
        loss="cross_entropy",
        batch_norm={"sync": True},
        optimizer={"sgd": {"lr": 3}},
        batch_size=4,
        steps=16,
        cut={"data": 2},
        compare={"candidates": [other_cut, faulty("off_from_step_12", **other_cut)]},
    )
    _, sound, wrong = cli.json("run", cli.write(job), code=1)["runs"]
    print(sound["verdict_reason"], wrong["first_difference"])
    assert sound["verdict"] == "EQUIVALENT"
    assert sound["twin"]["steps"] < 11 < sound["twin"]["single_steps"][-1]
    assert wrong["verdict"] == "DIVERGED"
    assert wrong["first_difference"]["step"] in (12, 13)


@pytest.mark.full
def test_a_difference_that_the_job_asks_for_between_the_twins_steps_is_no_agreement(cli):
    def thawing(step):
        return {"adamw": {"lr": 1e-3}, "groups": [{"match": ["*.mlp.*"], "frozen_steps": step}]}

    candidate = {"cut": {"data": 2}, "optimizer": thawing(32)}
    job = tiny_job(steps=60, cut={"data": 1}, optimizer=thawing(30))
    run = cli.json("run", cli.write(job | {"compare": {"candidates": [candidate]}}), code=1)
    assert run["verdict"] == "INCONCLUSIVE"
    assert "by construction (optimizer)" in run["runs"][1]["verdict_reason"]


@pytest.mark.full
def test_a_candidate_that_overflows_after_the_twins_gets_late_twins(cli):
    def thawing(scale):
        group = {"match": ["*.mlp.*"], "frozen_steps": 30, "lr_scale": scale}
        return {"adamw": {"lr": 1e-3}, "groups": [group]}

    other_cut = {"cut": {"data": 2}}
    candidates = [other_cut | {"name": "huge", "optimizer": thawing(1e30)}, other_cut]
    job = tiny_job(steps=60, cut={"data": 1}, optimizer=thawing(1))
    done = cli.json("run", cli.write(job | {"compare": {"candidates": candidates}}), code=1)
    _, huge, sound = done["runs"]
    assert (huge["state"], huge["verdict"], sound["verdict"]) == (
        "FAILED",
        "DIVERGED",
        "EQUIVALENT",
    )
    assert huge["first_difference"]["step"] in (31, 32)
