"""`sweep`: one job with a run for each combination of some settings."""

import json
import re
import shutil

import lockstep
import pytest
from harness import read_metrics, tiny_job
from small_models import save_small, save_tokenizer
from steering_rigs import HELD_OUT, bits, fork, refused_fork

pytestmark = pytest.mark.usefixtures("shared_cluster")


def test_each_run_has_the_bits_of_a_job_of_its_own(cli):
    sweep = {"optimizer.adamw.lr": [1e-3, 1e-2], "mesh.shard": [1, 2]}
    job = cli.run(tiny_job(seed=None, sweep=sweep, validation=HELD_OUT, steps=4))
    names = ["shard=1,lr=0.001", "shard=1,lr=0.01", "shard=2,lr=0.001", "shard=2,lr=0.01"]
    assert [run["name"] for run in job["runs"]] == names
    assert not {"verdict", "warnings", "probes"} & job.keys()
    assert [run["spec"]["cut"]["data"] for run in job["runs"]] == [1, 1, 2, 2]
    assert {run["spec"]["seed"] for run in job["runs"]} == {job["seed"]}
    assert [read_metrics(cli.folder / "out" / name)["lr"][0] for name in names] == [1e-3, 1e-2] * 2
    assert all(name in cli("status", job["id"]).stdout for name in names[::3])

    alone = cli.json(
        "run", cli.write(tiny_job(seed=job["seed"], steps=4, mesh={"shard": 2})), "--out", "alone"
    )
    assert bits(alone) == bits(job, 3)
    cli("export", job["id"], "chosen", "--run", names[3])
    weights = [
        (cli.folder / name / "model.safetensors").read_bytes() for name in ("alone", "chosen")
    ]
    assert weights[0] == weights[1]

    page = cli("report", job["id"]).stdout
    first_chart = re.search("<figure.*?</figure>", page)[0]
    assert page.index(first_chart) < page.index("<table")
    assert re.findall("<title>(.*?)</title>", first_chart) == names
    assert len(set(re.findall('stroke="(.*?)"', first_chart))) == 4

    for command in (["export", job["id"], "any"], ["metrics", job["id"]]):
        assert f"which of its runs you mean: {names[0]}" in cli(*command, code=2).stderr
    assert "say with --run" in refused_fork(cli, job, {"steps": 5})
    forked = fork(
        cli, job, {"steps": 5, "sweep": {"optimizer.adamw.lr": [1e-2, 0]}}, "--run", names[1]
    )
    resumed = cli.json("resume", job["id"], "--steps", 5)
    assert bits(forked, 0) == bits(resumed, 1) != bits(forked, 1)


def test_a_run_that_blows_up_does_not_end_the_others(cli):
    job = tiny_job(optimizer={"sgd": {}}, sweep={"optimizer.sgd.lr": [1e30, 0.1]}, steps=40)
    result = cli("run", cli.write(job), "--out", "out", code=3)
    assert "lr=1e+30: failed: " in result.stderr
    assert "is not finite" in result.stdout
    assert "FAILED: 1 of 2 runs failed: lr=1e+30" in result.stdout
    assert [path.name for path in (cli.folder / "out").iterdir()] == ["lr=0.1"]
    assert len(read_metrics(cli.folder / "out/lr=0.1")["loss"]) == 40
    (job,) = cli.json("list")["jobs"]
    assert "is not finite" in cli("report", job["id"]).stdout
    again = cli.json("resume", job["id"], "--steps", 41, code=3)
    assert [(run["state"], run["step"] == 41) for run in again["runs"]] == [
        ("FAILED", False),
        ("SUCCEEDED", True),
    ]


def test_a_path_within_another_is_refused(cli):
    sweep = {"optimizer.adamw": [{"lr": 0.1}, {"lr": 0.2}], "optimizer.adamw.lr": [0.3]}
    assert "optimizer.adamw.lr, which is part of it" in cli.refusal(tiny_job(sweep=sweep))


def test_a_run_that_fits_does_not_wait_for_one_that_does_not(cli):
    job = cli.submit(tiny_job(batch_size=9, sweep={"mesh.shard": [1, 9]}))
    cli.await_run(job, lambda run: run["state"] == "SUCCEEDED")
    assert "9 CPU slots" in cli.json("status", job)["runs"][1]["waiting_reason"]


@pytest.mark.usefixtures("stubs")
def test_both_clients_read_a_sweep_alike_and_upload_its_files(cli):
    (cli.folder / "sub").mkdir()
    shutil.copy(cli.folder / "tokens.npy", cli.folder / "sub/<b> Å.npy")
    job = json.dumps(tiny_job(data={"sequence_length": 9}, steps=1))
    (cli.folder / "job.yaml").write_text(
        job[:-1] + ', sweep: {data.tokens: [tokens.npy, "sub/<b> Å.npy"], precision: [BF16], '
        "seed: ['18446744073709551615'], optimizer.adamw.lr: [3e-5]}}"
    )
    theirs = cli.json("run", "job.yaml")
    assert (
        theirs["runs"][1]["name"]
        == "tokens=_b____.npy,lr=3e-05,precision=BF16,seed=18446744073709551615"
    )
    with lockstep.Client(cli.env["LOCKSTEP_COORDINATOR"]) as client:
        job_id = client.wait(client.submit(cli.folder / "job.yaml").id).id
        assert client.status(job_id).runs[0].settings["data.tokens"] == "tokens.npy"
        for call in (client.history, lambda job: client.export(job, cli.folder / "any")):
            with pytest.raises(ValueError, match="is a sweep"):
                call(job_id)
        with pytest.raises(lockstep.JobError, match="under a dotted path"):
            client.submit(tiny_job(sweep={"optimizer": {"adamw": {"lr": [1]}}}))
    ours = cli.json("status", job_id)
    assert [run["spec"] for run in ours["runs"]] == [run["spec"] for run in theirs["runs"]]
    assert bits(ours, 1) == bits(theirs, 0)


@pytest.mark.full
def test_a_sweep_over_what_the_client_prepares_is_refused_by_name(cli):
    save_small("llama", cli.folder / "model")
    save_tokenizer(cli.folder / "model")
    (cli.folder / "rows.jsonl").write_text(json.dumps({"text": "the thing " * 40}))
    data = {"dataset": "rows.jsonl", "sequence_length": 9}
    job = tiny_job(model={"hugging_face": "model"}, data=data, steps=1)
    for path, values in (
        ("data.dataset", ["rows.jsonl", "more.jsonl"]),
        ("model.hugging_face", ["model", "hf://some/model"]),
        ("data.columns.text", ["text", "body"]),
    ):
        assert f"sweep: {path} " in cli.refusal(job | {"sweep": {path: values}})
    done = cli.run(job | {"sweep": {"data.sequence_length": [5, 9]}})
    assert [int(run["latest"]["tokens"]) for run in done["runs"]] == [35, 63]
