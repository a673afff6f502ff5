"""The recorder in scripts of one process: with other libraries, optimizers and models."""

import json
import subprocess
import sys

import lockstep
import pytest
import torch
import transformers
from harness import QUIET, TINY_LLAMA

pytestmark = pytest.mark.usefixtures("shared_cluster")

COMPARE = {"candidates": [{"recorded": "trace"}]}
IDS = torch.randint(101, (8, 4, 7), generator=torch.Generator().manual_seed(0))
LLAMA_JOB = {
    "model": {"hugging_face": "model"},
    "steps": 3,
    "batch_size": 4,
    "optimizer": {"adamw": {"lr": 1e-3}},
    "compare": COMPARE,
}


def llama(cli, dtype=torch.float32):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**TINY_LLAMA)
    transformers.LlamaForCausalLM(config).save_pretrained(cli.folder / "model")
    return transformers.AutoModelForCausalLM.from_pretrained(cli.folder / "model", dtype=dtype)


def record(cli, model, optimizer=None, steps=3):
    optimizer = optimizer or torch.optim.AdamW(model.parameters())
    recorder = lockstep.Recorder(cli.folder / "trace", model.train(), optimizer, steps=steps)
    for ids in IDS[:steps]:
        recorder.batch(input_ids=ids, labels=ids)
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def test_a_model_that_is_loaded_in_fp64(cli):
    model = llama(cli, torch.float64)
    record(cli, model)
    assert model.model.rotary_emb.inv_freq.dtype == torch.float32
    job = cli.run(LLAMA_JOB)
    assert (job["verdict"], job.get("warnings")) == ("EQUIVALENT", None)


@pytest.mark.full
def test_the_python_client_uploads_the_files_of_single_steps(cli, stubs, monkeypatch):
    record(cli, llama(cli))
    cli.start_coordinator()
    cli.start_worker("one", 1)
    monkeypatch.chdir(cli.folder)
    with lockstep.Client(cli.address) as client:
        job_id = client.submit(LLAMA_JOB).id
    assert cli.json("watch", job_id)["verdict"] == "EQUIVALENT"


@pytest.mark.full
def test_a_fault_after_the_steps_with_weights_is_no_agreement(cli):
    model = llama(cli)
    optimizer = torch.optim.AdamW(model.parameters())
    recorder = lockstep.Recorder(cli.folder / "trace", model.train(), optimizer, steps=12)
    for step in range(1, 13):
        ids = IDS[step % 8]
        recorder.batch(input_ids=ids, labels=ids)
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        if step < 10:
            optimizer.zero_grad()
    run = cli.run(LLAMA_JOB | {"steps": 12}, code=1)["runs"][1]
    assert (run["verdict"], run["first_difference"]["step"]) == ("INCONCLUSIVE", 11)


@pytest.mark.full
def test_the_optimizer_of_trainer(cli):
    class Recorded(transformers.Trainer):
        recorder = None

        def training_step(self, model, inputs, *rest):
            if self.recorder is None:
                self.recorder = lockstep.Recorder(cli.folder / "trace", model, self.optimizer)
            self.recorder.batch(inputs)
            return super().training_step(model, inputs, *rest)

    settings = transformers.TrainingArguments(
        cli.folder / "trainer",
        max_steps=3,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=1e-3,
        lr_scheduler_type="constant",
        save_strategy="no",
        use_cpu=True,
    )
    rows = [{"input_ids": ids, "labels": ids} for ids in IDS.flatten(0, 1)]
    Recorded(llama(cli), settings, train_dataset=rows).train()
    recipe = {"adamw": {"lr": 1e-3, "weight_decay": 0}, "clip_norm": 1}
    reference, run = cli.run(LLAMA_JOB | {"optimizer": recipe})["runs"]
    assert run["verdict"] == "EQUIVALENT"
    assert run["latest"]["loss"] == pytest.approx(reference["latest"]["loss"], rel=1e-5)


@pytest.mark.full
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_peft_model_against_a_job_with_lora(cli, dtype):
    import peft

    targets = ["q_proj", "down_proj"]
    config = peft.LoraConfig(r=2, lora_alpha=4, target_modules=targets, task_type="CAUSAL_LM")
    record(cli, peft.get_peft_model(llama(cli, dtype), config).to(dtype))
    assert "give the job the same one in model.lora" in cli.refusal(LLAMA_JOB)
    lora = {"rank": 2, "alpha": 4, "targets": targets}
    job = cli.run(LLAMA_JOB | {"model": {"hugging_face": "model", "lora": lora}})
    assert (job["verdict"], job.get("warnings")) == ("EQUIVALENT", None)
    wrong = {"hugging_face": "model", "lora": lora | {"alpha": 2}}
    found = cli.run(LLAMA_JOB | {"model": wrong}, code=1)["runs"][1]["first_difference"]
    assert (found["pattern"], found["ratio"]) == ("CONSTANT_RATIO", pytest.approx(2))


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "script", "job", "step"),
    [
        ("AdamW", {"amsgrad": True, "fused": True}, {"amsgrad": True}, None),
        ("AdamW", {"lr": 1e-6, "foreach": True}, {"lr": 1e-6}, None),
        ("AdamW", {"lr": 0.1, "weight_decay": 0.1}, {"lr": 0.1, "weight_decay": 0.1}, None),
        ("SGD", {"momentum": 0.9, "nesterov": True}, {"momentum": 0.9, "nesterov": True}, None),
        ("AdamW", {"eps": 1e-7}, {}, 1),
        ("AdamW", {"weight_decay": 0}, {}, 1),
        ("AdamW", {"betas": (0.9, 0.99)}, {}, 2),
        ("SGD", {"momentum": 0.9, "dampening": 0.1}, {"momentum": 0.9}, 2),
    ],
)
def test_updates_are_held_to_the_jobs_recipe(cli, name, script, job, step):
    model = llama(cli)
    record(cli, model, getattr(torch.optim, name)(model.parameters(), **script), steps=8)
    recipe = {name.lower(): {"lr": 1e-3} | job}
    run = cli.run(LLAMA_JOB | {"steps": 8, "optimizer": recipe}, code=1 if step else 0)["runs"][1]
    if step:
        found = run["first_difference"]
        assert (found["step"], found["pattern"]) == (step, "WRONG_UPDATE")


@pytest.mark.full
@pytest.mark.parametrize("width", [8, 24])
def test_the_kinks_of_relu_are_no_fault_and_hide_no_small_one(cli, monkeypatch, width):
    # Other kernels make the script round differently from the reference.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)

    def conv(channels):
        return {"conv2d": {"in_channels": channels, "out_channels": width, "kernel_size": 3}}

    nn, norm = torch.nn, {"batch_norm": {"num_features": width}}
    layers = [layer for size in (3, width, width, width) for layer in (conv(size), norm, "relu")]
    layers += ["global_avg_pool", {"linear": {"in_features": width, "out_features": 5}}]
    job = {"model": {"layers": layers}, "loss": "cross_entropy", "steps": 8, "batch_size": 16}
    job |= {"optimizer": {"sgd": {"lr": 0.05}}, "compare": COMPARE}
    verdicts = []
    for seed in range(13):
        torch.manual_seed(seed)
        blocks = [
            [nn.Conv2d(size, width, 3), nn.BatchNorm2d(width), nn.ReLU()]
            for size in (3, width, width, width)
        ]
        pool = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
        model = nn.Sequential(
            *(one for block in blocks for one in block), pool, nn.Linear(width, 5)
        )
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        recorder = lockstep.Recorder(cli.folder / "trace", model, optimizer, steps=8)
        for x, y in zip(torch.randn(8, 16, 3, 32, 32), torch.randint(5, (8, 16)), strict=True):
            recorder.batch(input=x, target=y)
            (nn.functional.cross_entropy(model(x), y) * (1.001 if seed == 12 else 1)).backward()
            optimizer.step()
            optimizer.zero_grad()
        client = cli.start("lockstep", "run", cli.write(job), "--json", **QUIET)
        done = json.loads(client.communicate()[0])
        run = done["runs"][1]
        verdicts.append(run["verdict"])
        print(width, len(done["probes"]), run["verdict"], run["verdict_reason"])
    assert verdicts.pop() == "DIVERGED"
    assert "DIVERGED" not in verdicts
    assert verdicts.count("EQUIVALENT") >= 11


def test_products_that_may_round_their_operands_get_a_warning_and_no_single_steps(cli, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn.matmul, "fp32_precision", "bf16")
    with pytest.warns(UserWarning, match="hides small faults"):
        record(cli, llama(cli))
    assert json.loads((cli.folder / "trace/trace.json").read_text())["steps_with_weights"] == 0


def test_batch_norm_in_channels_last_layout_gets_a_warning_and_no_single_steps(cli):
    model = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 3), torch.nn.BatchNorm2d(3))
    optimizer = torch.optim.SGD(model.parameters())
    recorder = lockstep.Recorder(cli.folder / "trace", model, optimizer)
    x = torch.randn(2, 2, 5, 5).to(memory_format=torch.channels_last)
    recorder.batch(x=x)
    model(x).square().mean().backward()
    with pytest.warns(UserWarning, match="no channels-last layout"):
        optimizer.step()
    assert json.loads((cli.folder / "trace/trace.json").read_text())["steps_with_weights"] == 0


MEASURED = """
import resource, sys, torch, lockstep
model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(100)))
optimizer = torch.optim.SGD(model.parameters(), lr=0)
def train(recorder):
    for x in torch.ones(2, 1, 1024):
        recorder and recorder.batch(x=x)
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
make = lockstep.Recorder
before = train(None)
print(train(make(sys.argv[1], model, optimizer, steps=2)) - before)
"""


@pytest.mark.full
def test_the_recorder_makes_no_copy_of_the_model(cli):
    command = [sys.executable, "-c", MEASURED, cli.folder / "trace"]
    added_mib = int(subprocess.check_output(command, env=cli.env))
    print(added_mib)
    assert (cli.folder / "trace/step-1-weights.safetensors").stat().st_size > 400 << 20
    assert added_mib < 100
