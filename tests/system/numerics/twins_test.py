"""Correct runs that round differently are EQUIVALENT, and never DIVERGED."""

import collections
import sqlite3

import lockstep
import pytest
import torch
import zoo
from harness import BIN, QUIET, TINY_LLAMA, tiny_job
from safetensors.torch import save_file

pytestmark = pytest.mark.usefixtures("shared_cluster")

GPT2 = {"vocab_size": 101, "n_embd": 24, "n_layer": 2, "n_head": 4, "n_positions": 16}
REGNET = {
    "model": {
        "regnet": {"depth": 2, "w_0": 8, "w_a": 8, "w_m": 2, "group_width": 4},
        "head": {"classifier": {"classes": 5}},
    },
    "data": {"synthetic": {"samples": 40, "shape": [3, 32, 32]}},
    "loss": "cross_entropy",
    "batch_norm": {"sync": True},
}
BUILT_IN = {"llama": {}, "gpt2": {"model": {"gpt2": GPT2}}, "regnet": REGNET}
ARCHIVES = ["bert", "vit", "convnext", "unet"]
# The reference of these candidates has two micro-batches.
SAME_ARITHMETIC = [{"mesh": {"shard": 2}}, {"mesh": {"replicate": 2}}, {"recompute": True}]
OTHER_SUMS = [
    *({"cut": {"data": count}} for count in (1, 3, 4, 5, 6)),
    *({"cut": {"data": count}, "mesh": {"shard": 3}} for count in (3, 5)),
    {"cut": {"data": 4}, "mesh": {"replicate": 2}},
    {"cut": {"data": 6}, "mesh": {"shard": 2}, "reduction": "native"},
    {"cut": {"data": 3}, "mesh": {"replicate": 3}, "reduction": "native"},
    {"cut": {"data": 4}, "mesh": {"shard": 2}, "reduction": "native", "sharding": "optimizer"},
]
OTHER_PRECISIONS = [{"precision": "bf16"}, {"precision": "fp64"}]


def job_of(cli, name):
    changes = BUILT_IN.get(name)
    if changes is None:
        torch.manual_seed(0)
        model, data, loss = zoo.MODELS[name]()
        lockstep.export(model, data, cli.folder / "model.pt2", loss=loss)
        save_file(data, cli.folder / "data.safetensors")
        changes = {"model": {"exported": "model.pt2"}, "data": {"tensors": "data.safetensors"}}
    optimizer = {"adamw": {"lr": 1e-3}, "clip_norm": 1}
    return tiny_job(steps=20, batch_size=12, cut={"data": 2}, optimizer=optimizer, **changes)


@pytest.mark.full
@pytest.mark.parametrize("name", [*BUILT_IN, *ARCHIVES])
def test_no_correct_comparison_diverges(cli, name):
    candidates = SAME_ARITHMETIC + OTHER_SUMS + OTHER_PRECISIONS
    job = cli.json("run", cli.write(job_of(cli, name) | {"compare": {"candidates": candidates}}))
    verdicts = [run["verdict"] for run in job["runs"][1:]]
    assert verdicts == ["IDENTICAL"] * len(SAME_ARITHMETIC) + ["EQUIVALENT"] * 13
    twins = [run["twin"] for run in job["runs"] if "twin" in run]
    assert {twin["steps"] for twin in twins} == {20}
    print(
        name, collections.Counter(verdicts), f"{max(twin['worst_distance'] for twin in twins):.0e}"
    )


def test_a_twin_names_the_steps_that_it_covered(cli):
    job = job_of(cli, "llama") | {"steps": 30}
    job["optimizer"]["schedule"] = {"warmup_steps": 3, "decay": "cosine"}
    candidates = [{"cut": {"data": 3, "tensor": 2}, "mesh": {"tensor": 2}}, {"precision": "fp16"}]
    done = cli("run", cli.write(job | {"compare": {"candidates": candidates}}))
    assert done.stdout.count("over steps 1 to 20.") == 2
    job = cli.json("list")["jobs"][0]
    assert (job["verdict"], len(job["runs"])) == ("EQUIVALENT", 3)
    assert {probe["name"] for probe in job["probes"]} == {
        run["name"] + kind for run in job["runs"] for kind in ("/twin", "/late twin")
    }
    sliced, narrow = job["runs"][1:]
    assert 0 < sliced["twin"]["worst_distance"] < 1e-11 < 1e-8 < sliced["drift"] < narrow["drift"]
    assert sliced["first_difference"]["step"] == 1
    assert sliced["twin"]["single_steps"] == [21, 22, 23, 25, 26, 27, 28, 30]
    assert sliced["smallest_visible_fault"] == 1e-8
    assert "could have shown is a relative error of 1.0e-08" in sliced["verdict_reason"]
    assert cli.json("resume", job["id"], "--steps", 32)["verdict"] == "EQUIVALENT"


@pytest.mark.full
def test_a_resume_under_other_numerics_is_judged_by_twins(cli):
    cli.programs = BIN
    job = cli.run(tiny_job(arithmetic="vendor", compare={"candidates": [{"mesh": {"shard": 2}}]}))
    # Only the candidate is computed again, as only its checkpoint is lost.
    for shard in max(
        (cli.folder / "state/coordinator/shards").iterdir(), key=lambda p: len(list(p.iterdir()))
    ).iterdir():
        shard.unlink()
    cli.env["ATEN_CPU_CAPABILITY"] = "default"
    run = cli.json("resume", job["id"], "--steps", 3, "--allow-other-numerics")["runs"][1]
    assert run["verdict"] == "EQUIVALENT"
    assert "(numerics)" in run["verdict_reason"]


def test_a_job_that_requires_identical_bits_gets_no_twin(cli):
    compare = {"require": "identical", "candidates": [{"cut": {"data": 3}}, {"mesh": {"shard": 2}}]}
    job = cli.run(tiny_job(compare=compare), code=1)
    assert [run["verdict"] for run in job["runs"][1:]] == ["DIVERGED", "IDENTICAL"]
    assert "probes" not in job


def test_unsynchronised_batch_norm_under_two_cuts_is_warned_of_and_still_runs(cli):
    job = job_of(cli, "regnet") | {"steps": 2, "batch_norm": {}}
    done = cli("run", cli.write(job | {"compare": {"candidates": [{"cut": {"data": 3}}]}}), code=1)
    warning = "candidate-1 differs from the reference by construction (cut.data, as batch norm"
    assert done.stderr.index(warning) < done.stderr.index("job j-")
    found = cli.json("list")["jobs"][0]["runs"][1]["first_difference"]
    assert (found["pattern"], found["operator"]["name"]) == ("BY_CONSTRUCTION", "aten::batch_norm")


@pytest.mark.full
@pytest.mark.parametrize(("depth", "rate"), [(6, 3), (24, 0.1)])
def test_rounding_that_training_amplifies_is_not_taken_for_a_fault(cli, depth, rate):
    job = job_of(cli, "regnet") | {"optimizer": {"sgd": {"lr": rate}}, "batch_size": 4, "steps": 6}
    job["model"] = job["model"] | {"regnet": job["model"]["regnet"] | {"depth": depth}}
    job["compare"] = {"candidates": [{"cut": {"data": 1}}]}
    cli.start("lockstep", "run", cli.write(job), **QUIET).communicate()
    run = cli.json("list")["jobs"][0]["runs"][1]
    has_steps = run["twin"]["steps"] > 0 or "single_steps" in run["twin"]
    assert run["verdict"] == ("EQUIVALENT" if has_steps else "INCONCLUSIVE")
    print(run["verdict_reason"])
    assert "amplifies" in run["verdict_reason"]


@pytest.mark.full
@pytest.mark.parametrize("name", ["llama", "lora", "regnet", "bert"])
def test_late_twins_run_on_every_axis_and_across_cuts(cli, name):
    job = job_of(cli, "llama" if name == "lora" else name) | {"steps": 23}
    if name == "lora":
        job["model"] = job["model"] | {"lora": {"rank": 2}}
    meshes = [{"shard": 3}, {"replicate": 2}, {"pipeline": 2}]
    meshes += {"regnet": [{"spatial": 2}], "bert": []}.get(name, [{"tensor": 2}])
    job["compare"] = {"candidates": [{"cut": {"data": 3}, "mesh": mesh} for mesh in meshes]}
    for run in cli.json("run", cli.write(job))["runs"][1:]:
        assert (run["verdict"], run["twin"]["single_steps"]) == ("EQUIVALENT", [21, 22, 23])


def test_the_plan_prices_twins(cli):
    def activations(length, device):
        model = {"llama": TINY_LLAMA | {"max_position_embeddings": 1024}}
        data = {"tokens": "tokens.npy", "sequence_length": length}
        job = tiny_job(model=model, data=data, device=device, batch_size=2, cut={"data": 1})
        job["compare"] = {"candidates": [{"cut": {"data": 2}}, {"recompute": True}]}
        reference, other_cut, same_cut = cli.json("plan", cli.write(job))["runs"]
        assert "twin_ranks" in other_cut
        assert "twin_ranks" not in same_cut
        return [int(reference[key][0]["activation_bytes"]) for key in ("ranks", "twin_ranks")]

    own, twin = activations(900, "cpu")
    assert twin == pytest.approx(2 * own, rel=0.1)
    assert activations(900, "cuda")[1] > 3.5 * activations(450, "cuda")[1]
    assert "its twin in fp64, if a verdict needs one, peaks at" in cli("plan", "job.yaml").stdout


@pytest.mark.full
def test_a_twin_that_cannot_run_leaves_the_verdict_open(cli):
    cli.programs = BIN
    cli.start_coordinator()
    # The weights, their gradients and their moments fit in fp32, but not in fp64.
    cli.start_worker("one", 1, prefix=["prlimit", f"--data={1800 << 20}"])
    job = tiny_job(
        model={"llama": TINY_LLAMA | {"intermediate_size": 400_000}}, steps=1, batch_size=2
    )
    job = cli.json(
        "run", cli.write(job | {"compare": {"candidates": [{"cut": {"data": 2}}]}}), code=1
    )
    assert (job["state"], job["verdict"]) == ("SUCCEEDED", "INCONCLUSIVE")
    assert "out of memory" in job["runs"][1]["verdict_reason"]


@pytest.mark.full
def test_the_traffic_of_a_comparison_does_not_grow_with_the_tensors(cli):
    sizes = []
    for width in (24, 96):
        model = {"llama": TINY_LLAMA | {"hidden_size": width, "intermediate_size": 4 * width}}
        job = cli.run(tiny_job(model=model, compare={"candidates": [{"cut": {"data": 3}}]}))
        database = sqlite3.connect(cli.folder / "state/coordinator/jobs.sqlite")
        sizes += database.execute(
            "SELECT sum(length(message)) FROM observations WHERE job = ?", [job["id"]]
        ).fetchone()
        database.close()
    assert sizes[0] == sizes[1] > 0
