"""Users' own PyTorch scripts, judged by their traces."""

import json
import shutil
from pathlib import Path

import lockstep
import pytest
import torch
import transformers
from harness import TINY_LLAMA, run_python, sweep

pytestmark = pytest.mark.usefixtures("shared_cluster")

LAST = "lm_head.weight"
# For each fault of script.py: the model's wrapper, and the step, phase, tensor and pattern of the
# first difference.
FAULTS = {
    "mean_of_means": ("fsdp", 1, "GRADIENT", LAST, None),
    "local_norm": ("fsdp", 1, "GRADIENT", LAST, None),
    "own_seeds": ("ddp", 0, "INITIAL_STATE", "model.embed_tokens.weight", "ONE_SHARD"),
    "sum_in_bf16": ("ddp", 1, "GRADIENT", LAST, None),
    "divided_twice": ("fsdp", 1, "GRADIENT", LAST, "CONSTANT_RATIO"),
    "last_micro_batch_only": ("ddp", 1, "GRADIENT", LAST, None),
    "never_syncs": ("ddp", 1, "GRADIENT", LAST, "ONE_SHARD"),
    "never_clears": ("fsdp", 2, "GRADIENT", LAST, None),
    "scaled_rate": ("ddp", 1, "PARAMETER", "model.embed_tokens.weight", None),
    "left_out": ("fsdp", 1, "PARAMETER", "model.layers.0.mlp.down_proj.weight", None),
}
SOUND = [
    "ddp-fp64-clipped",
    "fsdp-fp64-recompute",
    "fsdp-fp64-evaluates",
    "ddp-fp32-compiled",
    "fsdp-fp32-clipped",
    "ddp-bf16-sound",
]
QUICK_SOUND = [SOUND[0], "fsdp-fp32-clipped"]
QUICK = [("mean_of_means", "fp32"), ("never_syncs", "fp32")]
CASES = [
    pytest.param(fault, dtype, marks=[] if (fault, dtype) in QUICK else [pytest.mark.full])
    for fault in FAULTS
    for dtype in ("fp64", "fp32", "bf16")
    if dtype != "bf16" or fault == "divided_twice"
]


@pytest.fixture(scope="module")
def traces(tmp_path_factory, request):
    folder = tmp_path_factory.mktemp("traces")
    transformers.LlamaConfig(**TINY_LLAMA).save_pretrained(folder / "model")
    is_quick = "not full" in request.config.option.markexpr
    cases = QUICK if is_quick else [case.values for case in CASES]
    variants = [f"{FAULTS[fault][0]}-{dtype}-{fault}" for fault, dtype in cases]
    variants += QUICK_SOUND if is_quick else [*SOUND, "ddp-fp64-dropout"]
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    script = Path(__file__).with_name("script.py")
    run_python(*launcher, "--nproc-per-node=2", script, folder, *variants, timeout=900)
    return folder


def job_for(traces, variant, **changes):
    clips = variant.endswith(("clipped", "local_norm"))
    return {
        "model": {"hugging_face": str(traces / "model")},
        "steps": 4,
        "batch_size": 8,
        "device": "cpu",
        "precision": "bf16" if "-bf16-" in variant else "fp32",
        "optimizer": {"adamw": {"lr": 1e-3}, "clip_norm": 0.5 if clips else 1e3},
        "compare": {"candidates": [{"name": "script", "recorded": str(traces / variant)}]},
    } | changes


@pytest.mark.parametrize("variant", sweep(SOUND, QUICK_SOUND))
def test_a_correct_script_is_equivalent_unless_it_computes_in_16_bits(cli, traces, variant):
    job = cli.run(job_for(traces, variant), code=1 if "bf16" in variant else 0)
    reference, run = job["runs"]
    assert run["first_difference"]["step"] == 1
    assert "warnings" not in job
    assert run["latest"]["loss"] == pytest.approx(reference["latest"]["loss"], rel=1e-3)
    if "bf16" in variant:
        assert run["verdict"] == "INCONCLUSIVE"
        assert "no gross fault" in run["verdict_reason"]
        assert "in fp64" in run["verdict_reason"]
        return
    assert (run["verdict"], run["twin"]["steps"]) == ("EQUIVALENT", 4)
    assert run["twin"]["worst_distance"] < (1e-10 if "fp64" in variant else 1e-6)
    assert run["twin"]["worst_distance"] < run["smallest_visible_fault"] < 3e-5
    print(variant, run["verdict_reason"])
    cli("report", job["id"], "--out", "report.html")
    page = (cli.folder / "report.html").read_text()
    assert page[page.index("<h2>Training") :].split("</svg>")[0].count('class="line"') == 2


@pytest.mark.full
@pytest.mark.parametrize("axis", ["shard", "replicate", "tensor", "pipeline"])
def test_the_reference_of_a_script_may_be_on_any_mesh_of_a_cluster(cli, traces, axis):
    cli.start_coordinator()
    cli.start_worker("one", 1)
    cli.start_worker("two", 1)
    for variant, code in [("fsdp-fp32-clipped", 0), ("ddp-fp32-sum_in_bf16", 1)]:
        job = job_for(traces, variant)
        job["compare"]["reference"] = {"mesh": {axis: 2}}
        done = cli.run(job, code=code)
        assert done["verdict"] == ("DIVERGED" if code else "EQUIVALENT")
        assert {probe["mesh"][axis] for probe in done["probes"]} == {2}


@pytest.mark.full
def test_a_trace_of_version_1_in_fp32_shows_only_gross_faults(cli, traces):
    for variant, verdict, step in [
        ("fsdp-fp32-clipped", "INCONCLUSIVE", 1),
        ("ddp-fp32-sum_in_bf16", "INCONCLUSIVE", 1),
        ("fsdp-fp32-mean_of_means", "DIVERGED", 1),
        ("ddp-fp32-scaled_rate", "DIVERGED", 2),
    ]:
        old = cli.folder / variant
        shutil.copytree(traces / variant, old, ignore=shutil.ignore_patterns("step-*"))
        trace = json.loads((old / "trace.json").read_text()) | {"format_version": 1}
        del trace["steps_with_weights"]
        (old / "trace.json").write_text(json.dumps(trace))
        job = job_for(traces, variant, compare={"candidates": [{"recorded": variant}]})
        run = cli.run(job, code=1)["runs"][1]
        assert (run["verdict"], run["first_difference"]["step"]) == (verdict, step)


@pytest.mark.parametrize(("fault", "dtype"), CASES)
def test_a_fault_in_a_script_is_found(cli, traces, fault, dtype):
    wrapper, step, phase, tensor, pattern = FAULTS[fault]
    run = cli.run(job_for(traces, f"{wrapper}-{dtype}-{fault}"), code=1)["runs"][1]
    found = run["first_difference"]
    assert run["verdict"] == "DIVERGED"
    assert (found["step"], found["phase"], found["tensor"]) == (step, phase, tensor)
    is_by_samples = (dtype, phase) == ("fp32", "PARAMETER")
    assert found.get("pattern") == ("WRONG_UPDATE" if is_by_samples else pattern)
    assert fault != "mean_of_means" or "may be a mean of means" in found["explanation"]
    assert ("rate is 2 times the job's" in found["explanation"]) == (fault == "scaled_rate")


@pytest.mark.full
def test_dropout_allows_no_verdict(cli, traces):
    run = cli.run(job_for(traces, "ddp-fp64-dropout"), code=1)["runs"][1]
    assert run["verdict"] == "INCONCLUSIVE"
    assert "the script draws random numbers" in run["verdict_reason"]
    job = job_for(traces, SOUND[0])
    job["model"]["config"] = {"attention_dropout": 0.1}
    assert "the job's model draws" in cli.run(job, code=1)["runs"][1]["verdict_reason"]


def test_a_job_that_does_not_fit_the_trace_is_refused(cli, traces):
    job = job_for(traces, SOUND[0])
    assert "step 1 has 8 samples over all ranks" in cli.refusal(job | {"batch_size": 4})
    assert "it has 4 steps, but steps is 9" in cli.refusal(job | {"steps": 9})
    assert "has no trace.json" in cli.refusal(job_for(traces, "model"))
    mesh = {"candidates": [{"recorded": "x", "mesh": {"shard": 2}}]}
    assert "a folder and a name, and nothing else" in cli.refusal(job | {"compare": mesh})
    shutil.copytree(traces / SOUND[0], cli.folder / "copy")
    trace = json.loads((cli.folder / "copy/trace.json").read_text())
    for changes, cause in [
        ({"format_version": 3}, "upgrade Lockstep"),
        ({"steps": [1] * 4}, "is not as"),
    ]:
        (cli.folder / "copy/trace.json").write_text(json.dumps(trace | changes))
        assert cause in cli.refusal(job | {"compare": {"candidates": [{"recorded": "copy/"}]}})
    lost = shutil.ignore_patterns("step-2-weights*")
    shutil.copytree(traces / QUICK_SOUND[1], cli.folder / "part", ignore=lost)
    assert "step-2-weights" in cli.refusal(
        job | {"compare": {"candidates": [{"recorded": "part"}]}}
    )


@pytest.mark.parametrize("fused", [False, True])
def test_the_steps_that_a_scaler_skips_are_left_out(cli, fused):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 2))
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22)
    recorder = lockstep.Recorder(cli.folder / "trace", model, optimizer, steps=2, scaler=scaler)
    for x, y in zip(torch.randn(16, 4, 3), torch.randn(16, 4, 2), strict=True):
        recorder.batch(input=x, target=y)
        with torch.autocast("cpu", torch.float16):
            scaler.scale(torch.nn.functional.mse_loss(model(x), y)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert scaler.get_scale() < 2**20
    layers = [
        {"linear": {"in_features": 3, "out_features": 4}},
        "tanh",
        {"linear": {"in_features": 4, "out_features": 2}},
    ]
    job = {
        "model": {"layers": layers},
        "loss": "mse",
        "steps": 2,
        "batch_size": 4,
        "precision": "fp16",
    }
    job |= {"optimizer": {"adamw": {}}, "compare": {"candidates": [{"recorded": "trace"}]}}
    done = cli.run(job, code=1)
    assert done["verdict"] == "INCONCLUSIVE"


def test_a_script_with_its_own_model_and_batch_norm(cli):
    def loss(model, x, y):
        return torch.nn.functional.cross_entropy(model(x), y)

    nn = torch.nn
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(36, 3)
    )
    x, y = torch.randn(3, 2, 4, 2, 5, 5), torch.randint(3, (3, 2, 4))
    lockstep.export(model, {"x": x[0, 0], "y": y[0, 0]}, cli.folder / "net.pt2", loss=loss)
    optimizer = torch.optim.SGD(model.double().parameters(), lr=0.1, momentum=0.9)
    recorder = lockstep.Recorder(cli.folder / "trace", model, optimizer)
    for step in range(3):
        for images, classes in zip(x[step].double(), y[step], strict=True):
            recorder.batch(x=images, y=classes)
            (loss(model, images, classes) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
    job = {
        "model": {"exported": "net.pt2"},
        "steps": 3,
        "batch_size": 8,
        "optimizer": {"sgd": {"lr": 0.1, "momentum": 0.9}},
        "compare": {"candidates": [{"recorded": "trace"}]},
    }
    assert "give the job `cut: {data: 2}`" in cli.refusal(job)
    assert cli.run(job | {"cut": {"data": 2}})["verdict"] == "EQUIVALENT"
    with pytest.raises(RuntimeError, match=r"call recorder\.batch"):
        optimizer.step()
