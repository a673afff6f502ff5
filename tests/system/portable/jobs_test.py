"""How a job gets its arithmetic, and what follows from it."""

import os

import pytest
from harness import SMALL_REGNET, tiny_job
from raw_api import RawApi
from undisturbed import endless_job, finish

PLAIN = {"ATEN_CPU_CAPABILITY": "default"}
REGNET = tiny_job(
    model={"regnet": SMALL_REGNET, "head": {"classifier": {"classes": 5}}},
    data={"synthetic": {"samples": 20, "shape": [3, 24, 24]}},
    loss="cross_entropy",
)


def test_plan_names_the_arithmetic_and_what_rules_out_the_portable_one(cli, forked_ranks):
    assert "  portable arithmetic\n" in cli("plan", cli.write(tiny_job())).stdout
    assert "  vendor arithmetic\n" in cli("plan", cli.write(tiny_job(arithmetic="vendor"))).stdout
    assert "unless it gets a GPU" in cli("plan", cli.write(tiny_job(device=None))).stdout
    for arithmetic, needs_twin in ((None, False), ("vendor", True)):
        job = tiny_job(arithmetic=arithmetic, compare={"candidates": [{"threads": 2}]})
        assert ("twin_ranks" in cli.json("plan", cli.write(job))["runs"][1]) == needs_twin
    causes = {
        "lockstep::conv2d in ": REGNET,
        "precision: fp16": tiny_job(precision="fp16"),
        "device: cuda": tiny_job(device="cuda"),
    }
    for cause, job in causes.items():
        (line,) = [x for x in cli("plan", cli.write(job)).stdout.splitlines() if "arithmetic" in x]
        assert line.startswith("  vendor arithmetic, as ")
        assert cause in line
        refusal = cli.refusal(job | {"arithmetic": "portable"})
        assert cause in refusal
        assert "portable" in refusal


def test_threads_round_differently_only_under_vendor_arithmetic(cli, shared_cluster):
    candidates = [
        {"name": "threads", "threads": 3, "mesh": {"shard": 3}},
        {"name": "vendor", "arithmetic": "vendor"},
    ]
    job = cli.run(tiny_job(compare={"candidates": candidates}))
    reference, threads, vendor = job["runs"]
    assert reference["spec"]["arithmetic"] == threads["spec"]["arithmetic"] == "PORTABLE"
    assert reference["numerics"].endswith(", portable")
    assert (threads["verdict"], vendor["verdict"]) == ("IDENTICAL", "EQUIVALENT")
    assert "(arithmetic, threads)" in vendor["verdict_reason"]
    assert "vendor has vendor arithmetic\n" in cli("status", job["id"]).stdout


def test_a_portable_job_takes_the_cores_of_its_slot(cli):
    cores = min(len(os.sched_getaffinity(0)), 2)
    cli.env["OMP_NUM_THREADS"] = str(cores)
    for changes, line in (
        ({}, f"portable arithmetic on {cores} thread"),
        ({"mesh": {"shard": 2}}, "portable arithmetic on 1 thread"),
        ({"arithmetic": "vendor"}, "vendor arithmetic on 1 thread"),
    ):
        assert line in cli("logs", cli.run(tiny_job(**changes))["id"]).stdout


@pytest.mark.parametrize("text", ["", "1.5", "two"])
def test_a_count_of_threads_that_is_no_number_is_refused(cli, text):
    cli.env["OMP_NUM_THREADS"] = text
    error = cli("run", cli.write(tiny_job()), code=3, timeout=120).stderr
    assert f'OMP_NUM_THREADS is "{text}"; set it to a whole number' in error


def test_a_portable_job_spans_two_kinds_of_host_and_survives_the_loss_of_one(cli):
    cli.start_coordinator()
    native = cli.start_worker("native", 1)
    cli.start_worker("plain", 1, variables=PLAIN)
    assert len({worker["numerics"] for worker in cli.workers().values()}) == 2

    bound = cli.submit(tiny_job(arithmetic="vendor", mesh={"shard": 2}))
    cli.await_run(bound, lambda run: "numerics differ" in run.get("waiting_reason", ""))
    cli("cancel", bound)

    job = cli.submit(endless_job(mesh={"shard": 2}))
    run = cli.await_run(job, lambda run: run.get("checkpoint_step", 0) > 0)
    assert sorted(run["rank_workers"]) == ["native", "plain"]
    native.kill()
    assert cli.await_training(job, attempt=2)["rank_workers"] == ["plain"]
    finish(cli, job, "--mesh", "shard=1")


@pytest.mark.parametrize(("job", "arithmetic"), [(tiny_job(), "PORTABLE"), (REGNET, "VENDOR")])
def test_the_ranks_choose_for_a_job_that_no_one_has_checked(cli, forked_ranks, job, arithmetic):
    cli.start_coordinator()
    cli.start_worker("one", 1)
    checked = cli.run(job)
    request = {"spec": checked["spec"], "inputs": checked.get("inputs", []), "is_checked": True}
    created = RawApi(cli).method("JobService.CreateJob")(request)
    run = cli.await_run(created["id"], lambda run: run["state"] == "SUCCEEDED")
    assert run["spec"]["arithmetic"] == arithmetic
    for field in ("numerics", "fingerprint"):
        assert run[field] == checked["runs"][0][field]


def test_a_fork_keeps_its_parents_arithmetic_unless_it_names_another(cli, shared_cluster):
    def arithmetic_of_fork(parent, *changes):
        fork = cli.json("fork", parent["id"], "--set=steps=4", *(f"--set={x}" for x in changes))
        return fork["runs"][0]["spec"]["arithmetic"]

    portable, vendor = cli.run(tiny_job()), cli.run(tiny_job(arithmetic="vendor"))
    assert arithmetic_of_fork(portable) == "PORTABLE"
    assert arithmetic_of_fork(vendor) == "VENDOR"
    assert arithmetic_of_fork(vendor, "arithmetic=portable") == "PORTABLE"
