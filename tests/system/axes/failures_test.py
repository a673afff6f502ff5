"""The expert and the context axis through planted faults, failures and NCCL's rules."""

import os
import signal

import pytest
from class_jobs import warm
from fork_server import with_forked_ranks
from harness import BIN, BUILT, ENDLESS, TINY_LLAMA, tiny_job
from mixtures import qwen_job

full = pytest.mark.full

EXPERTS, CONTEXT = {"mesh": {"expert": 2}}, {"mesh": {"context": 2}}
LAYER = "model.layers.{}.{}".format
# For each fault of tests/planted: its run's settings; the step, phase and tensor of its first
# difference; and the name, pass and module of the operator, if one is at fault.
FAULTS = {
    "token_is_dropped": (
        EXPERTS,
        (1, "LOSS", "loss"),
        ("lockstep::experts", "FORWARD", LAYER(0, "mlp.experts")),
    ),
    "gradient_does_not_return": (
        EXPERTS,
        (1, "GRADIENT", LAYER(1, "post_attention_layernorm.weight")),
        ("lockstep::experts", "BACKWARD", LAYER(1, "mlp.experts")),
    ),
    "expert_gradients_averaged": (
        EXPERTS,
        (1, "GRADIENT", LAYER(1, "mlp.experts.down_proj")),
        None,
    ),
    "loads_of_one_micro_batch": (
        EXPERTS,
        (1, "LOSS", "loss"),
        ("lockstep::batch_loads", "FORWARD", ""),
    ),
    "near_tie_flips": (
        EXPERTS,
        (2, "LOSS", "loss"),
        ("aten::topk", "FORWARD", LAYER(1, "mlp.gate")),
    ),
    "positions_start_again": (
        CONTEXT,
        (1, "LOSS", "loss"),
        ("split into slices", "FORWARD", LAYER(0, "self_attn")),
    ),
    "slices_out_of_order": (
        CONTEXT,
        (1, "LOSS", "loss"),
        ("exchange of tokens for heads", "FORWARD", LAYER(0, "self_attn")),
    ),
    "slice_gradients_not_summed": (
        CONTEXT,
        (1, "GRADIENT", "lm_head.weight"),
        ("copy to the slices", "BACKWARD", "lm_head"),
    ),
}
QUICK = ["token_is_dropped", "near_tie_flips", "slices_out_of_order"]


def find(cli, job, faults):
    cli.programs = with_forked_ranks(BUILT / "tests/planted/dist/bin")
    candidates = [{"name": name, "labels": {"fault": name}} | faults[name][0] for name in faults]
    done = cli.json("run", cli.write(job | {"compare": {"candidates": candidates}}), code=1)
    found = {run["name"]: run["first_difference"] for run in done["runs"][1:]}
    said = {
        name: (
            faults[name][0],
            (at["step"], at["phase"], at["tensor"]),
            (op := at.get("operator")) and (op["name"], op["pass"], op.get("module", "")),
        )
        for name, at in found.items()
    }
    assert said == faults
    return found


@pytest.mark.parametrize(
    "names", [QUICK, pytest.param(list(FAULTS), marks=full)], ids=["some", "all"]
)
def test_each_planted_fault_is_named(cli, names):
    job = warm(cli, qwen_job(cli.folder, cut={"data": 2, "context": 2}))

    found = find(cli, job, {name: FAULTS[name] for name in names})

    assert found["near_tie_flips"]["pattern"] == "DIFFERENT_ROUTING"
    assert (
        "choose other experts in model.layers.1.mlp.experts"
        in found["near_tie_flips"]["explanation"]
    )
    assert found["slices_out_of_order"]["pattern"] == "ONE_SHARD"
    assert "differs too, as a result" in found["slices_out_of_order"]["explanation"]


@full
def test_slices_that_draw_the_same_dropout_mask_are_named(cli):
    gpt2 = {"vocab_size": 101, "n_positions": 16, "n_embd": 24, "n_layer": 2, "n_head": 2}
    dropout = ("lockstep::dropout", "FORWARD", "transformer.wte")
    faults = {"slices_draw_alike": (CONTEXT, (1, "LOSS", "loss"), dropout)}
    find(cli, tiny_job(model={"gpt2": gpt2}, cut={"context": 2}), faults)


@pytest.mark.usefixtures("forked_ranks")
def test_routing_that_rounding_flips_is_named_and_is_no_fault(cli):
    job = qwen_job(cli.folder, {"num_local_experts": 32, "num_experts_per_tok": 6})
    candidates = [{"name": "narrow", "precision": "BF16"} | EXPERTS, {"cut": {"data": 1}}]

    narrow, whole = cli.run(warm(cli, job | {"compare": {"candidates": candidates}}))["runs"][1:]

    assert narrow["verdict"] == whole["verdict"] == "EQUIVALENT"
    assert "the routing differs by step 1, in model.layers." in narrow["verdict_reason"]
    assert "routing" not in whole["verdict_reason"]


@pytest.mark.parametrize("least_steps", [0, pytest.param(100, marks=full)])
def test_a_killed_rank_and_a_recovery_on_fewer_ranks_change_no_bit(cli, least_steps):
    job = qwen_job(
        cli.folder,
        {"attention_dropout": 0.1},
        cut={"data": 3, "context": 2},
        checkpoint={"every": 2},
    )
    job["optimizer"]["muon"] = {}
    cli.programs = BIN
    cli.start_coordinator()
    cli.start_worker("stays", 2)
    leaves = cli.start_worker("leaves", 2)
    wanted = {"mesh": {"expert": 2, "context": 2}, "min_mesh": {"expert": 2}}
    job_id = cli.submit(warm(cli, job | wanted | {"steps": ENDLESS}))
    cli.await_run(job_id, lambda run: run.get("checkpoint_step", 0) > 0)
    os.kill(cli.pid_of_rank(job_id, 1), signal.SIGKILL)
    cli.await_training(job_id, attempt=2)
    leaves.terminate()
    run = cli.await_training(job_id, attempt=3)
    assert (run["mesh"]["expert"], run["mesh"].get("context")) == (2, None)
    steps = max(cli.json("cancel", job_id)["runs"][0]["checkpoint_step"] + 2, least_steps)
    cli("resume", job_id, "--steps", steps, "--mesh", "context=2", "--out", "disturbed")

    cli.run(job | {"steps": steps})

    weights = [
        (cli.folder / name / "model.safetensors").read_bytes() for name in ("out", "disturbed")
    ]
    assert weights[0] == weights[1]


@pytest.mark.usefixtures("forked_ranks")
def test_a_fork_keeps_its_parents_context_cut(cli):
    parent = cli.json("run", cli.write(tiny_job(model={"llama": TINY_LLAMA})))["id"]
    refused = cli("fork", parent, "--set", "steps=5", "--set", "mesh.context=2", code=2)
    assert "mesh.context is 2, but cut.context 1" in refused.stderr
    changes = ["--set", "steps=5", "--set", "mesh.context=2", "--set", "cut.context=2"]
    assert cli.json("fork", parent, *changes)["runs"][0]["step"] == 5


@pytest.mark.usefixtures("forked_ranks")
@pytest.mark.parametrize(
    "meshes",
    [
        [{"expert": 3, "context": 2}, {"pipeline": 2, "expert": 2}],
        pytest.param(
            [
                {"expert": 2, "shard": 3},
                {"expert": 5},
                {"replicate": 3, "expert": 2},
                {"expert": 3, "tensor": 2},
                {"pipeline": 3, "context": 2},
                {"tensor": 2, "context": 2},
            ],
            marks=full,
        ),
    ],
    ids=["some", "more"],
)
def test_nccls_rules_and_two_hosts_give_the_bits_of_one_usual_rank(cli, meshes):
    job = qwen_job(cli.folder, cut={"data": 7, "tensor": 2, "context": 2}, audit={"every": 2})
    job["optimizer"]["muon"] = {}
    job["validation"] = {"data": {"tensors": "rows.safetensors"}}
    usual = cli.json("run", cli.write(warm(cli, job)))["runs"][0]["fingerprint"]
    cli.programs = with_forked_ranks(BUILT / "tests/nccl_rules/dist/bin")
    cli.start_coordinator()
    cli.start_worker("four", 4)
    cli.start_worker("two", 2)

    candidates = [{"mesh": mesh, "recompute": number == 0} for number, mesh in enumerate(meshes)]
    runs = cli.json("run", cli.write(job | {"compare": {"candidates": candidates}}))["runs"]

    assert {run["fingerprint"] for run in runs} == {usual}
