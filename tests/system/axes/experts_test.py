"""Mixtures of experts against Transformers, and along the expert axis."""

import math

import answers
import peft
import pytest
import torch
from class_jobs import MODEL, class_job, tensor_split, warm, write_rows
from harness import assert_same_exports, on_meshes, read_metrics, sweep, tiny_job
from mixtures import QWEN, assert_matches_in_fp64, own_loss, qwen_job
from safetensors.torch import load_file, save_file
from small_models import load_eager, save_small

pytestmark = pytest.mark.usefixtures("shared_cluster")
full = pytest.mark.full

BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.3}
ROUTERS = {
    "mixtral": BALANCED,
    "gpt_oss": BALANCED,
    "deepseek_v3": {},
    "qwen2_moe": BALANCED,
    "ernie4_5_moe": BALANCED,
    "glm4_moe": {},
}


def rows_of(cli):
    return load_file(cli.folder / "rows.safetensors")


@pytest.mark.parametrize("model_type", sweep(ROUTERS, quick=["gpt_oss", "deepseek_v3"]))
def test_a_router_and_its_loss_match_transformers_on_a_cut_model(cli, model_type):
    model = save_small(model_type, cli.folder / "model", **ROUTERS[model_type])
    data = write_rows(cli.folder)
    job = class_job(
        model=tensor_split(model_type),
        precision="FP64",
        cut={"data": 5, "tensor": 2, "context": 2},
        mesh={"expert": 4},
    )

    done = cli.run(warm(cli, job))

    assert not done.get("warnings")
    assert_matches_in_fp64(cli.folder / "out", model, data, job)
    if model_type == "ernie4_5_moe":
        # The tensor axis has no rule for its interleaved rotary embedding.
        job["cut"]["tensor"] = 1
    assert not cli.json("plan", cli.write(job))["runs"][0].get("fallbacks")


@pytest.mark.parametrize("tiles", [2, 5])
def test_the_balancing_loss_is_that_of_the_whole_packed_batch(cli, tiles):
    job = qwen_job(cli.folder, precision="FP64", cut={"data": tiles}, mesh={"expert": 2})
    job["optimizer"] = {"sgd": {"lr": 0.5}, "clip_norm": 0.1}

    cli.run(warm(cli, job))

    assert_matches_in_fp64(cli.folder / "out", load_eager(cli.folder / "model"), rows_of(cli), job)
    # With one micro-batch on each rank, the ranks add up their loads within the forward.
    assert ("each forward runs twice" in cli("plan", cli.write(job)).stdout) == (tiles > 2)


MESHES = [
    {"expert": 2, "context": 2},
    {"expert": 3, "pipeline": 2},
    {"expert": 2, "shard": 3},
    {"expert": 3, "replicate": 2},
    {"expert": 2, "tensor": 2},
    {"expert": 5},
    {"context": 2, "tensor": 2},
    {"replicate": 2, "shard": 2, "expert": 2},
    {"pipeline": 2, "context": 2, "shard": 2},
    {"expert": 2, "tensor": 2, "context": 2},
]
CUT = {"data": 9, "tensor": 2, "context": 2}


@pytest.mark.parametrize(
    ("meshes", "steps"), [(MESHES[:4], 3), pytest.param(MESHES, 100, marks=full)]
)
def test_every_mesh_exports_the_same_bytes(cli, meshes, steps):
    job = qwen_job(cli.folder, {"attention_dropout": 0.1}, steps=steps, batch_size=10, cut=CUT)
    job["validation"] = {"data": {"tensors": "rows.safetensors"}, "every": 2}

    assert_same_exports(cli, cli.run(warm(cli, on_meshes(job, *meshes))))

    all_metrics = [read_metrics(folder) for folder in (cli.folder / "out").iterdir()]
    for name in ("val_loss", "expert_imbalance"):
        assert len({str(metrics[name]) for metrics in all_metrics}) == 1
    assert min(all_metrics[0]["grad_norm"]) > 0.1


# Without a context cut, an expert's rank adds up several micro-batches' gradients by itself.
@pytest.mark.parametrize(
    "settings",
    [
        {"precision": "BF16"},
        {"arithmetic": "VENDOR", "threads": 2},
        pytest.param({"precision": "FP16"}, marks=full),
        pytest.param({"precision": "BF16", "arithmetic": "VENDOR"}, marks=full),
        pytest.param({"precision": "FP64", "arithmetic": "VENDOR"}, marks=full),
    ],
    ids=str,
)
@pytest.mark.parametrize("model_type", sweep(["gpt_oss", "qwen3_moe"], quick=["gpt_oss"]))
def test_memory_settings_and_audits_keep_the_bits(cli, model_type, settings):
    save_small(model_type, cli.folder / "model", **BALANCED)
    write_rows(cli.folder, length=23)
    candidates = [
        {"mesh": {"expert": 3}, "recompute": True, "audit": {"every": 2}},
        {"mesh": {"expert": 2, "shard": 2}, "sharding": "OPTIMIZER", "bucket_size": 3000},
    ]
    job = class_job(
        cut={"data": 7},
        optimizer={"adamw": {}, "clip_norm": 0.1},
        compare={"candidates": candidates},
        **settings,
    )

    assert_same_exports(cli, cli.run(warm(cli, job)))


def test_an_expert_and_a_rank_may_get_no_token(cli):
    model = save_small("gpt_oss", cli.folder / "model")
    with torch.no_grad():
        for layer in model.model.layers:
            layer.mlp.router.bias[[0, 1, 3]] = -100
    model.save_pretrained(cli.folder / "model")
    data = write_rows(cli.folder)
    job = class_job(precision="FP64", cut={"data": 3})

    done = cli.run(warm(cli, on_meshes(job, {"expert": 3})))

    assert_same_exports(cli, done)
    assert_matches_in_fp64(cli.folder / "out/reference", model, data, job)
    for layer in done["runs"][1]["latest"]["expert_loads"]:
        assert [int(load) > 0 for load in layer["tokens"]] == [0, 0, 1, 0, 1, 1]


def test_the_metrics_and_the_report_show_each_layers_loads(cli):
    job = qwen_job(cli.folder, steps=1, cut={"data": 3, "context": 2}, recompute=True)
    job["mesh"] = {"expert": 2, "pipeline": 2}
    model = load_eager(cli.folder / "model").double()
    batch = {name: column[:7] for name, column in rows_of(cli).items()}
    wanted = {}
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            module.register_forward_pre_hook(
                lambda _, args, name=name: wanted.update(
                    {name: args[1][batch["attention_mask"].flatten() == 1].flatten()}
                )
            )
    own_loss(model, **batch)
    wanted = {name: chosen.bincount(minlength=5).tolist() for name, chosen in wanted.items()}

    done = cli.run(warm(cli, job))

    (row,) = cli.json("metrics", done["id"])["metrics"]
    assert {one["module"]: list(map(int, one["tokens"])) for one in row["expert_loads"]} == wanted
    assert row["targets"] == (batch["labels"][:, 1:] != -100).sum()
    worst = max(5 * max(loads) / sum(loads) for loads in wanted.values())
    assert read_metrics(cli.folder / "out")["expert_imbalance"] == [pytest.approx(worst)]
    cli("report", done["id"], "--out", "report.html")
    page = (cli.folder / "report.html").read_text()
    for name, loads in wanted.items():
        assert name in page
        assert all(f"expert {n}: {load} tokens" in page for n, load in enumerate(loads))


@full
def test_many_experts_have_their_loads_stored_in_some_steps_only(cli):
    job = qwen_job(cli.folder, {"num_local_experts": 300}, steps=7, mesh={"expert": 2})
    rows = cli.json("metrics", cli.run(warm(cli, job))["id"])["metrics"]
    assert [row["step"] for row in rows if row.get("expert_loads")] == [3, 6, 7]
    assert all(row["expert_imbalance"] > 1 for row in rows)


@pytest.mark.parametrize("kind", sweep(["lora", "dpo", "lora and dpo"], quick=["lora and dpo"]))
def test_tuning_works_along_both_axes(cli, kind):
    save_small("qwen2_moe", cli.folder / "model").bfloat16().save_pretrained(cli.folder / "model")
    model = MODEL | ({"lora": {"rank": 3, "dropout": 0.1}} if "lora" in kind else {})
    if "dpo" in kind:
        answers.write_answers(cli.folder / "pairs", kind="pairs")
        job = answers.pairs_job(model=model, batch_size=3)
    else:
        answers.write_answers(cli.folder / "answers")
        job = answers.answers_job(model=model)
    job |= {"cut": {"data": 3, "context": 2}, "steps": 3, "optimizer": {"adamw": {"lr": 1e-2}}}
    job["validation"] = {"data": job["data"]}

    done = cli.run(warm(cli, on_meshes(job, {"expert": 2, "context": 2})))

    assert done["verdict"] == "IDENTICAL"
    losses = read_metrics(cli.folder / "out/reference")["loss"]
    cli.run(job | {"cut": {"data": 1}})
    assert losses == pytest.approx(read_metrics(cli.folder / "out")["loss"], rel=1e-4)
    assert "dpo" not in kind or losses[0] == pytest.approx(math.log(2), rel=1e-5)


def test_a_rank_holds_its_own_experts_and_gathers_none(cli):
    wide = {"num_local_experts": 16, "moe_intermediate_size": 512, "output_router_logits": False}
    job = warm(cli, qwen_job(cli.folder, wide, batch_size=4, cut={"data": 4}))
    experts = 2 * 16 * 3 * 512 * 32 * 4

    done = cli.run(job | {"mesh": {"expert": 4}})

    records = cli.json("memory", done["id"])["records"]
    assert sum(int(record.get("gathered_bytes", 0)) for record in records) < 0.03 * experts
    # Weights, gradients and two moments, and the gradient of one layer in transit.
    peak = int(done["runs"][0]["peak_tensor_bytes"])
    assert 4 * experts / 4 < peak < 5 * experts / 4
    planned = cli.json("plan", cli.write(job | {"mesh": {"expert": 4}}))["runs"][0]["ranks"][0]
    assert int(planned["optimizer_bytes"]) == pytest.approx(2 * experts / 4, rel=0.03)
    assert int(planned["peak_tensor_bytes"]) == pytest.approx(peak, rel=0.15)


def test_a_mesh_that_cannot_divide_the_experts_is_refused(cli):
    job = warm(cli, qwen_job(cli.folder))
    assert "5 experts; use 1 to 5" in cli.refusal(
        job | {"mesh": {"expert": QWEN["num_local_experts"] + 1}}
    )
    assert "mesh.expert is 2, but the model has no experts" in cli.refusal(
        tiny_job(mesh={"expert": 2})
    )
    too_few = cli.refusal(job | {"mesh": {"expert": 2, "shard": 2}, "cut": {"data": 3}})
    assert "mesh.replicate × mesh.shard × mesh.expert is 4" in too_few


def test_the_balancing_loss_makes_no_update_in_a_step_without_targets(cli):
    job = qwen_job(cli.folder, mesh={"expert": 2}, optimizer={"sgd": {"lr": 0.1, "momentum": 0.9}})
    rows = load_file(cli.folder / "rows.safetensors")
    rows["labels"][7:] = -100
    save_file(rows, cli.folder / "rows.safetensors")

    runs = [cli.run(warm(cli, job | {"steps": steps}))["runs"][0] for steps in (1, 2)]

    assert runs[0]["fingerprint"] == runs[1]["fingerprint"]
    metrics = read_metrics(cli.folder / "out")
    assert [metrics[name][1] for name in ("loss", "targets", "expert_imbalance")] == [0, 0, None]


@pytest.mark.filterwarnings("error:Found missing adapter keys")
@pytest.mark.parametrize("also_train", [[], ["experts"]], ids=str)
def test_peft_loads_the_adapter_of_a_model_with_shared_experts(cli, also_train):
    save_small("qwen2_moe", cli.folder / "model")
    ids = write_rows(cli.folder)["input_ids"]
    model = MODEL | {"lora": {"rank": 3, "also_train": also_train}}
    done = cli.run(warm(cli, class_job(model=model, mesh={"expert": 2})))
    cli("export", done["id"], "merged", "--merge")

    adapted = peft.PeftModel.from_pretrained(load_eager(cli.folder / "model"), cli.folder / "out")

    assert not adapted.peft_config["default"].target_parameters
    wanted = load_eager(cli.folder / "merged")(ids).logits
    torch.testing.assert_close(adapted(ids).logits, wanted, rtol=1e-4, atol=1e-5)
