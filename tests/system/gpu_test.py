"""The CUDA and NCCL path. Each case is skipped where the build or the host has too few GPUs."""

import json
import shutil
import subprocess

import pytest
from harness import TINY_LLAMA, read_metrics, tiny_job, wait_for

MODEL = {
    "llama": TINY_LLAMA | {"hidden_size": 32, "attention_dropout": 0.1, "tie_word_embeddings": True}
}
JOB = tiny_job(model=MODEL, steps=10, cut={"data": 3}, optimizer={"adamw": {}, "clip_norm": 0.1})


def need_gpus(cli, count):
    cli.start_coordinator()
    options = [
        "--coordinator",
        cli.address,
        "--state-dir",
        "gpu",
        "--device",
        "cuda",
        "--slots",
        count,
    ]
    worker = cli.start("lockstep-worker", *options, stderr=subprocess.PIPE)
    wait_for(lambda: worker.poll() is not None or cli.json("workers"))
    if worker.poll() is not None:
        assert worker.returncode == 2
        pytest.skip(worker.stderr.read().strip().split("] ")[-1])


def test_one_gpu_repeats_itself_and_follows_the_cpu(cli):
    need_gpus(cli, 1)
    cli.start_worker("cpu", 1)
    job = cli.run(JOB | {"device": "cuda", "compare": {"candidates": [{}, {"device": "cpu"}]}})
    assert [run["verdict"] for run in job["runs"][1:]] == ["IDENTICAL", "EQUIVALENT"]
    gpu, cpu = (
        read_metrics(cli.folder / "out" / name)["loss"] for name in ("reference", "candidate-2")
    )
    assert gpu == pytest.approx(cpu, rel=1e-4)


def test_two_gpus_give_the_bits_of_one(cli):
    need_gpus(cli, 2)
    candidates = [
        {"mesh": {"shard": 2}, "sharding": name}
        for name in ("optimizer", "gradients", "parameters")
    ]
    job = cli.run(
        JOB
        | {"device": "cuda", "compare": {"candidates": [*candidates, {"mesh": {"replicate": 2}}]}}
    )
    assert job["verdict"] == "IDENTICAL"


@pytest.mark.parametrize("gpus", [1, 2])
def test_cuda_graphs_change_no_bit_and_the_host_waits_once_a_step(cli, gpus):
    need_gpus(cli, gpus)
    job = JOB | {"model": {"llama": TINY_LLAMA}, "device": "cuda", "mesh": {"shard": gpus}}
    job |= {"profile": {"steps": [5, 5]}}
    fingerprints = []
    for replays in (False, True):
        fingerprints.append(cli.run(job | {"cuda_graphs": replays})["runs"][0]["fingerprint"])
        events = json.loads((cli.folder / "out/profile.json").read_text())["traceEvents"]
        names = [event["name"] for event in events]
        assert names.count("wait for the device") == gpus
        assert ("aten::mm" in names) != replays
        shutil.rmtree(cli.folder / "out")
    assert fingerprints[0] == fingerprints[1]


def test_cuda_graphs_are_refused_where_a_step_cannot_be_replayed(cli):
    job = JOB | {"cuda_graphs": True, "device": "cuda"}
    assert "lockstep::attention in model.layers.0.self_attn draws" in cli.refusal(job)
    for change in ({"device": "cpu"}, {"mesh": {"pipeline": 2}}):
        assert "cuda_graphs needs" in cli.refusal(job | change)
    cli("plan", cli.write(job | {"model": {"llama": TINY_LLAMA}}))


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_two_gpus_synchronise_batch_norm_with_the_bits_of_one(cli, precision):
    need_gpus(cli, 2)
    trunk = {"depth": 4, "w_0": 8, "w_a": 8, "w_m": 2, "group_width": 8}
    job = JOB | {
        "model": {"regnet": trunk, "head": {"swav": {"widths": [16, 8], "prototypes": [10]}}},
        "data": {"synthetic": {"samples": 20}, "crops": [{"size": 32, "count": 2}]},
        "loss": "swav",
        "batch_norm": {"sync": True},
        "precision": precision,
        "device": "cuda",
        "compare": {"candidates": [{"mesh": {"shard": 2}, "recompute": True}]},
    }
    assert cli.run(job)["verdict"] == "IDENTICAL"
