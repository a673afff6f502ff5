"""`lockstep fork`: a new job that goes on from another's checkpoint."""

import json
import shutil

import grpc
import lockstep
import numpy as np
import pytest
from chats import TEMPLATE, save_chat_tokenizer, write_chats
from harness import ENDLESS, flip_bit, read_metrics, sweep, tiny_job, wait_for
from object_store import ObjectStore
from raw_api import RawApi
from seaweed import running_seaweed
from small_models import save_small, save_tokenizer
from steering_rigs import HELD_OUT, STILL, bits, column, flags, fork, refused_fork

shared = pytest.mark.usefixtures("shared_cluster")


def scheduled(**schedule):
    return {"adamw": {"lr": 1e-2}, "schedule": {"warmup_steps": 2, **schedule}}


@shared
@pytest.mark.parametrize("precision", sweep(["fp32", "bf16", "fp16"], quick=["fp32"]))
def test_a_fork_that_cools_down_has_the_bits_of_a_run_planned_so(cli, precision):
    usual = {"cut": {"data": 2}, "precision": precision}
    parent = cli.run(
        tiny_job(steps=12, optimizer=scheduled(), checkpoint={"every": 6, "keep": 3}, **usual)
    )
    planned = cli.run(
        tiny_job(steps=10, optimizer=scheduled(decay="linear", decay_steps=4), **usual)
    )
    (cli.folder / "tokens.npy").unlink()
    cool = {"steps": 10, "optimizer.schedule.decay": "linear", "optimizer.schedule.decay_steps": 4}
    for mesh in ({}, {"shard": 2}):
        job = fork(cli, parent, cool | {"mesh": mesh}, "--step", 6, "--out", "cooled")
        assert job["origin"] == {"job": parent["id"], "run": "main", "step": 6}
        assert "warnings" not in job
        assert bits(job) == bits(planned) != bits(parent)
        weights = [
            (cli.folder / name / "model.safetensors").read_bytes() for name in ("out", "cooled")
        ]
        assert weights[0] == weights[1]
        ours, theirs = read_metrics(cli.folder / "cooled"), read_metrics(cli.folder / "out")
        for name in ("step", "loss", "lr"):
            assert ours[name] == theirs[name][6:]
    assert ours["lr"] == pytest.approx([1e-2, 7.5e-3, 5e-3, 2.5e-3])

    origin = f"a fork of {parent['id']} (run main) after step 6"
    assert origin in cli("metrics", job["id"]).stderr
    assert origin in cli("status", job["id"]).stdout
    page = cli("report", job["id"]).stdout
    assert origin in page
    assert f"the parent, {parent['id']}" in page
    cli("delete", parent["id"])
    assert origin in cli("report", job["id"]).stdout


@shared
def test_a_fork_keeps_its_place_in_the_data_and_new_data_starts_at_its_beginning(cli):
    each = list(
        column(cli, cli.run(tiny_job(steps=30, batch_size=1, optimizer=STILL)), "loss").values()
    )

    def assert_takes(job, starts, size):
        wanted = [np.mean(each[start : start + size]) for start in starts]
        assert list(column(cli, job, "loss").values()) == pytest.approx(wanted, rel=1e-6)

    parent = cli.run(tiny_job(steps=3, batch_size=4, micro_batch_size=2, optimizer=STILL))
    larger = fork(cli, parent, {"steps": 5, "batch_size": 6})
    assert larger["runs"][0]["spec"]["cut"]["data"] == 3
    assert_takes(larger, [12, 18], 6)
    smaller = fork(cli, larger, {"steps": 7, "batch_size": 2, "cut.data": 1})
    assert_takes(smaller, [24, 26], 2)

    # The same content under another name is the same data.
    shutil.copy(cli.folder / "tokens.npy", cli.folder / "copy.npy")
    assert_takes(fork(cli, parent, {"steps": 4, "data.tokens": "copy.npy"}), [12], 4)
    np.save(cli.folder / "tokens.npy", np.load(cli.folder / "copy.npy").astype(np.int32))
    change = {"steps": 5, "data.tokens": "tokens.npy"}
    assert "as in ./tokens.npy" in refused_fork(cli, parent, change)
    fresh = fork(cli, parent, change | {"data.tokens": "./tokens.npy"})
    assert "starts at their beginning" in fresh["warnings"][0]
    assert_takes(fresh, [0, 4], 4)

    # The data has 222 samples, of which the parent has had 12.
    by_epochs = fork(cli, parent, {"epochs": 0.2, "batch_size": 10, "cut.data": 1})
    assert by_epochs["runs"][0]["step"] == 3 + 4


@shared
def test_what_a_fork_cannot_change_is_refused_by_name(cli):
    parent = cli.run(tiny_job())
    for settings, words in (
        ({"model.llama.hidden_size": 32}, "model.llama cannot change"),
        ({"model.lora": {"rank": 2}}, "model.lora cannot change"),
        ({"optimizer.sgd": {}}, "optimizer.adamw or optimizer.sgd cannot change"),
        ({"optimizer.adamw.amsgrad": True}, "optimizer.adamw.amsgrad cannot change"),
        ({"optimizer.groups": [{"match": ["*norm*"], "frozen": True}]}, "`frozen` cannot change"),
        ({"precision": "fp64"}, "fp64 cannot change"),
        ({"precision": "fp16"}, "no loss scale"),
        ({"steps": 3}, "give a larger total"),
        ({"epochs": 0.01}, "is past that"),
        ({"data.offset": -22}, "before the first sample; give at least -21"),
        ({"data.tokens": "absent.npy"}, "absent.npy"),
        ({"compare.candidates": [{}]}, "cannot have compare"),
        ({"stepz": 3}, "did you mean steps"),
    ):
        assert words in refused_fork(cli, parent, {"steps": 5} | settings)
    assert "no checkpoint of step 2" in refused_fork(cli, parent, {"steps": 5}, "--step", 2)
    assert "has no run b" in refused_fork(cli, parent, {"steps": 5}, "--run", "b")
    assert len(cli.json("list")["jobs"]) == 1
    data = tiny_job()["data"] | {"offset": -1}
    assert "data.offset is -1, so step 1 would start before" in cli.refusal(tiny_job(data=data))


@shared
def test_a_cut_on_which_the_buffers_depend_cannot_change(cli):
    layers = [
        {"linear": {"in_features": 4, "out_features": 3}},
        {"batch_norm": {"num_features": 3}},
    ]
    data = {"synthetic": {"samples": 32, "shape": [4]}}
    parent = cli.run(tiny_job(model={"layers": layers}, data=data, loss="mse", batch_size=8))
    assert "cut.data cannot change from 1 to 2" in refused_fork(
        cli, parent, {"steps": 4, "cut.data": 2}
    )
    assert fork(cli, parent, {"steps": 4, "batch_size": 4})["state"] == "SUCCEEDED"


@shared
def test_extending_a_run_says_by_how_much_its_rate_jumps(cli):
    parent = cli.run(tiny_job(steps=6, optimizer=scheduled(decay="linear")))
    jump = "after step 6 the learning rate of run main jumps from 0.0025 to 0.005, by a factor of 2"
    job = fork(cli, parent, {"steps": 10})
    assert job["warnings"] == [jump]
    assert column(cli, job, "lr")[7] == pytest.approx(0.005)
    ended = fork(cli, parent, {"steps": 8, "optimizer.schedule.total_steps": 6})
    assert "learning rate of run main is 0" in ended["warnings"][0]
    assert jump in cli("resume", parent["id"], "--steps", 10).stderr
    assert "learning rate" not in cli("resume", cli.run(tiny_job())["id"], "--steps", 5).stderr
    # The parent's schedule now has another rate at step 6 than the checkpoint had.
    assert fork(cli, parent, {"steps": 10}, "--step", 6)["warnings"] == [jump]

    long = cli.run(tiny_job(optimizer=scheduled(decay="linear", decay_steps=2, total_steps=50)))
    assert "its decay only at step 50" in fork(cli, long, {"steps": 5})["warnings"][0]


@pytest.mark.full
@pytest.mark.usefixtures("forked_ranks", "stubs")
def test_a_new_data_set_is_tokenised_with_the_parents_tokenizer(cli):
    cli.start_coordinator()
    cli.start_worker("one", 1)
    save_small("llama", cli.folder / "model")
    save_tokenizer(cli.folder / "model")
    for name, word in (("first", "the thing"), ("second", "other words"), ("third", "more")):
        rows = [json.dumps({"text": f"{word} " * count}) for count in range(1, 12)]
        (cli.folder / f"{name}.jsonl").write_text("\n".join(rows))

    def job_on(name):
        data = {"dataset": f"{name}.jsonl", "sequence_length": 9}
        return tiny_job(model={"hugging_face": "model"}, data=data, optimizer=STILL, steps=2)

    parent = cli.run(job_on("first"))
    wanted = list(column(cli, cli.run(job_on("second")), "loss").values())
    shutil.rmtree(cli.folder / "model")
    shutil.rmtree(cli.folder / "cache")
    settings = {"steps": 4, "data.dataset": "second.jsonl"}
    job = fork(cli, parent, settings, "--out", "forked")
    assert list(column(cli, job, "loss").values()) == wanted
    assert (cli.folder / "forked/tokenizer.json").exists()

    with (
        pytest.MonkeyPatch.context() as patch,
        lockstep.Client(cli.env["LOCKSTEP_COORDINATOR"]) as client,
    ):
        patch.setenv("LOCKSTEP_CACHE", str(cli.folder / "python-cache"))
        other = client.fork(parent["id"], settings, folder=cli.folder)
        assert [row["loss"] for row in client.follow_metrics(other.id)] == wanted


@pytest.mark.full
@pytest.mark.usefixtures("forked_ranks")
def test_a_new_data_set_gets_the_parents_chat_template(cli):
    save_small("llama", cli.folder / "model")
    save_chat_tokenizer(cli.folder / "model")
    write_chats(cli.folder / "first.jsonl", 3)
    write_chats(cli.folder / "second.jsonl", 7)

    def job_on(name):
        data = {"dataset": name, "sequence_length": 80, "chat_template_kwargs": {"start": "hi"}}
        data["chat_template"] = "{{ start }}" + TEMPLATE
        return tiny_job(model={"hugging_face": "model"}, data=data, optimizer=STILL, steps=1)

    job = fork(cli, cli.run(job_on("first.jsonl")), {"steps": 2, "data.dataset": "second.jsonl"})

    assert column(cli, job, "loss")[2] == column(cli, cli.run(job_on("second.jsonl")), "loss")[1]


@pytest.fixture(params=sweep(["folder", "bucket"], quick=["folder"]))
def storage(request, cli, tmp_path_factory):
    """The options with which to start a coordinator."""
    if request.param == "folder":
        yield {}
        return
    with (
        running_seaweed(tmp_path_factory.mktemp("seaweed")) as server,
        ObjectStore(cli, server) as store,
    ):
        yield store.options()


@pytest.mark.usefixtures("forked_ranks")
def test_a_fork_outlives_its_parent_a_restart_and_a_backup(cli, storage):
    coordinator = cli.start_coordinator(**storage)
    cli.start_worker("one", 1)
    planned = cli.run(tiny_job(steps=5, cut={"data": 2}))
    parent = cli.run(tiny_job(cut={"data": 2}))
    api = RawApi(cli)
    # With two ranks it has to wait, so it has only its parent's checkpoint.
    spec = parent["runs"][0]["spec"] | {"steps": 5, "mesh": {"shard": 2}}
    request = {"id": parent["id"], "spec": spec, "request_id": "once"}
    job = api.method("JobService.ForkJob")(request)
    cli("backup", "with-parent")
    cli("delete", planned["id"])
    cli("gc", "--older-than", "0s")
    assert [one["id"] for one in cli.json("list")["jobs"]] == [job["id"]]
    assert api.method("JobService.ForkJob")(request)["id"] == job["id"]
    with pytest.raises(grpc.RpcError, match="made a different job"):
        api.method("JobService.ForkJob")(request | {"step": 1})

    coordinator.kill()
    coordinator.wait()
    cli.restart_coordinator(**storage)
    cli("backup", "without-parent")
    cli.start_worker("two", 2)
    assert bits(cli.json("watch", job["id"])) == bits(planned)
    for backup in ("with-parent", "without-parent"):
        cli.stop()
        shutil.rmtree(cli.folder / "coordinator")
        cli("restore", backup, "coordinator")
        cli.start_coordinator()
        cli.start_worker(backup, 2)
        assert bits(cli.json("watch", job["id"])) == bits(planned)
    cli("delete", job["id"])
    wait_for(lambda: not list(cli.folder.glob("coordinator/shards/a-*/*")))


@pytest.mark.usefixtures("forked_ranks")
def test_a_fork_of_a_damaged_checkpoint_fails_and_does_not_start_afresh(cli):
    parent = cli.run(tiny_job())
    assert bits(fork(cli, parent, {"steps": 4})) == bits(cli.run(tiny_job(steps=4)))
    for shard in cli.folder.glob("state/**/shards/*.3/*"):
        flip_bit(shard, shard.stat().st_size - 5)
    job = cli.json("fork", parent["id"], *flags({"steps": 5}), code=3)
    assert "a fork cannot start from step 0" in job["error"]
    assert "a fork cannot start from step 0" in cli("resume", job["id"], code=2).stderr


@shared
def test_a_running_job_that_keeps_one_checkpoint_can_be_forked(cli):
    parent = cli.submit(
        tiny_job(steps=ENDLESS, checkpoint={"every": 5, "keep": 1}, validation=HELD_OUT)
    )
    cli.await_run(parent, lambda run: run.get("checkpoint_step"))
    process = cli.start("lockstep", "fork", parent, "--set", "name=child")
    (job, _) = wait_for(lambda: len(jobs := cli.json("list")["jobs"]) == 2 and jobs)
    cli("cancel", parent)
    step = job["origin"]["step"]
    cli.await_run(job["id"], lambda run: run["step"] > step)
    cli("cancel", job["id"])
    assert process.wait(60) == 3
    first = column(cli, job, "loss")[step + 1]
    assert first == column(cli, {"id": parent}, "loss")[step + 1]


@pytest.mark.usefixtures("forked_ranks")
def test_a_fork_stays_within_its_parents_team(secured, cli):
    secured.start()
    secured.start_worker("one", 1)
    ann, bob = secured.user("ann", team="a"), secured.user("bob", team="b")
    parent = ann.run(tiny_job())
    assert "there is no job" in refused_fork(bob, parent, {"steps": 4})
    assert "viewer" in refused_fork(secured.user("eve", "viewer"), parent, {"steps": 4})
    jobs = [fork(user, parent, {"steps": 4}) for user in (ann, cli)]
    assert [job["team"] for job in jobs] == ["a", "a"]
    assert bits(jobs[0]) == bits(jobs[1])


@pytest.mark.full
@pytest.mark.usefixtures("forked_ranks")
@pytest.mark.parametrize("kind", ["llama", "gemma"])
def test_a_packed_lora_job_is_forked_and_swept(cli, kind):
    """Llama is built in, and Gemma runs from the graph of Transformers' class."""
    save_small(kind, cli.folder / "model")
    save_tokenizer(cli.folder / "model")
    rows = [
        {"prompt": "the " * count, "completion": "thing " * (count % 3 + 1)}
        for count in range(1, 9)
    ]
    (cli.folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    job = tiny_job(
        model={"hugging_face": "model", "lora": {"rank": 2, "dropout": 0.1}},
        data={"dataset": "rows.jsonl", "sequence_length": 32, "packing": True},
        batch_size=2,
        cut={"data": 2},
    )
    assert 'target   "' in cli("plan", cli.write(job)).stdout
    both = cli.run(job | {"sweep": {"steps": [3, 5]}})
    shutil.rmtree(cli.folder / "model")
    settings = {"steps": 5, "mesh.shard": 2}
    forked = fork(cli, both, settings, "--run", "steps=3", "--out", "merged", "--merge")
    assert bits(forked) == bits(both, 1)
    assert (cli.folder / "merged/model.safetensors").exists()
    assert (cli.folder / "out/steps=3/adapter_model.safetensors").exists()
    dpo = settings | {"loss.dpo": {}, "data.packing": False}
    assert "whether there is loss.dpo" in refused_fork(cli, both, dpo, "--run", "steps=3")
