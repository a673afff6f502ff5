"""The examples, on real pretrained models from the Hugging Face hub."""

import shutil

import lockstep
import oracle
import pytest
import torch
import transformers
import yaml
from harness import ROOT, read_metrics, run_python
from safetensors.torch import load_file, save_file

pytestmark = pytest.mark.full


@pytest.fixture
def prepare(cli):
    def run(example):
        for name in ("prepare.py", f"{example}.yaml"):
            shutil.copy(ROOT / "examples" / name, cli.folder)
        run_python(cli.folder / "prepare.py", example)

    yield run
    # The checkpoints take gigabytes.
    cli.stop()
    shutil.rmtree(cli.folder)


def on_host(name, folder):
    """Runs a command in a namespace where an empty file system of its own covers `folder`."""
    return [
        "ip",
        "netns",
        "exec",
        name,
        "sh",
        "-c",
        'mount -t tmpfs none "$0" && cd "$0" && exec "$@"',
        folder,
    ]


def test_distilgpt2_on_two_hosts_with_no_shared_folder(cli, hosts, prepare):
    prepare("distilgpt2")
    cli.prefix = ["ip", "netns", "exec", hosts[0]]
    cli.start_coordinator("10.77.0.1", flags=["--insecure"], prefix=on_host(hosts[0], cli.folder))
    cli.start_worker("one", 1, prefix=on_host(hosts[1], cli.folder))
    cli.start_worker("two", 1, prefix=on_host(hosts[2], cli.folder))
    job = cli.json("run", "distilgpt2.yaml", "--out", "out")
    print(cli("status", job["id"]).stdout, cli("workers").stdout)
    assert job["verdict"] == "IDENTICAL"
    assert sorted(job["runs"][1]["rank_workers"]) == ["one", "two"]
    assert not (cli.folder / "one").exists()

    tokenizer = transformers.AutoTokenizer.from_pretrained(cli.folder / "out/fsdp")
    ids = tokenizer(
        'The "try" statement specifies exception handlers for a suite.', return_tensors="pt"
    ).input_ids
    before, after = (
        transformers.AutoModelForCausalLM.from_pretrained(cli.folder / folder)(
            ids, labels=ids
        ).loss.item()
        for folder in ("data/distilgpt2", "out/fsdp")
    )
    losses = read_metrics(cli.folder / "out/fsdp")["loss"]
    print(f"mean loss of 5 steps {sum(losses[:5]) / 5:.3f} to {sum(losses[-5:]) / 5:.3f}")
    print(f"loss of a sentence {before:.3f} to {after:.3f}")
    assert sum(losses[-5:]) < sum(losses[:5])
    assert after < before


def test_smollm2_follows_pytorch_and_generates(cli, prepare):
    prepare("smollm2")
    plan = cli.json("plan", "smollm2.yaml")["runs"][0]
    run = cli.json("run", "smollm2.yaml", "--set", "data.shuffle=false", "--out", "out")["runs"][0]
    ratio = int(plan["ranks"][0]["peak_tensor_bytes"]) / int(run["peak_tensor_bytes"])
    assert ratio == pytest.approx(1, abs=0.2)

    job = yaml.safe_load((cli.folder / "smollm2.yaml").read_text())
    model = transformers.AutoModelForCausalLM.from_pretrained(
        cli.folder / "data/smollm2", dtype=torch.float32
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(cli.folder / "out")
    data, held_out = (
        oracle.samples_of(tokenizer((cli.folder / "data" / name).read_text()).input_ids, 64)
        for name in ("english.txt", "held-out.txt")
    )
    norms, others = ([p for p in model.parameters() if p.dim() == dims] for dims in (1, 2))
    stock = oracle.optimizer_of(job, [{"params": others}, {"params": norms, "weight_decay": 0}])
    schedule = transformers.get_scheduler("cosine_with_min_lr", stock, 3, 12, {"min_lr_rate": 0.1})
    losses = []

    @torch.no_grad()
    def after(step):
        schedule.step()
        losses.append(model.eval()(**held_out).loss.item() if step % 4 == 0 else None)

    curves = oracle.train(model, data, job, stock, after=after) | {"val_loss": losses}
    ours = read_metrics(cli.folder / "out")
    worst = max(
        abs(one / other - 1) for one, other in zip(ours["loss"], curves["loss"], strict=True)
    )
    print(f"largest relative gap in loss {worst:.1e}; plan / measured {ratio:.3f}")
    print("val_loss", ours["val_loss"][3::4])
    oracle.assert_agrees(cli.folder / "out", curves, model, 2e-4)

    prompt = [{"role": "user", "content": "What is the capital of France?"}]
    inputs = tokenizer.apply_chat_template(
        prompt, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    tuned = transformers.AutoModelForCausalLM.from_pretrained(cli.folder / "out")
    answer = tokenizer.decode(tuned.generate(**inputs, max_new_tokens=12)[0])
    assert "Paris" in answer


def test_vit_is_identical_on_two_ranks_and_loads_back(cli, prepare):
    prepare("vit")
    plan = cli.json("plan", "vit.yaml")["runs"][1]
    job = cli.json("run", "vit.yaml", "--out", "out")
    ratio = int(plan["ranks"][0]["peak_tensor_bytes"]) / int(job["runs"][1]["peak_tensor_bytes"])
    assert job["verdict"] == "IDENTICAL"
    assert ratio == pytest.approx(1, abs=0.2)

    model = transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    batch = oracle.batch_of(load_file(cli.folder / "data/stripes.safetensors"), 0, 4)
    before = model(**batch).loss.item()
    model.load_state_dict(load_file(cli.folder / "out/fsdp/model.safetensors"))
    after = model(**batch).loss.item()
    print(f"loss {before:.3f} to {after:.3f}; plan / measured {ratio:.3f}")
    assert after < 0.5 * before


def judge_other_cuts(cli, job, *others):
    done = cli.json("run", cli.write(job | {"compare": {"candidates": list(others)}}), code=1)
    *sound, wrong = done["runs"][1:]
    for run in sound:
        print(f"{run['twin']}, drift {run['drift']:.0e}")
        assert run["verdict"] == "EQUIVALENT"
    print(wrong["first_difference"])
    assert wrong["verdict"] == "DIVERGED"
    return wrong["first_difference"]


def test_the_threshold_of_twins_holds_on_distilgpt2(cli, prepare):
    prepare("distilgpt2")
    job = yaml.safe_load((cli.folder / "distilgpt2.yaml").read_text())
    job |= {"steps": 6, "cut": {"data": 1}, "data": job["data"] | {"sequence_length": 32}}
    optimizer = job["optimizer"] | {"adamw": job["optimizer"]["adamw"] | {"eps": 2e-8}}
    judge_other_cuts(
        cli,
        job,
        {"cut": {"data": 2, "tensor": 2}, "mesh": {"tensor": 2}},
        {"cut": {"data": 2}, "optimizer": optimizer, "steps": 1},
    )


def test_the_threshold_of_twins_holds_on_resnet_50(cli):
    model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    torch.manual_seed(0)
    images = torch.nn.functional.interpolate(torch.randn(16, 3, 12, 12), 96, mode="bilinear")
    data = {"pixel_values": images, "labels": torch.randint(1000, (16,))}
    save_file(data, cli.folder / "images.safetensors")
    lockstep.export(model, {name: rows[:2] for name, rows in data.items()}, cli.folder / "net.pt2")
    job = {
        "model": {"exported": "net.pt2"},
        "data": {"tensors": "images.safetensors"},
        "seed": 7,
        "steps": 10,
        "batch_size": 8,
        "batch_norm": {"sync": True},
        "cut": {"data": 1},
        "optimizer": {"sgd": {"lr": 1e-3, "momentum": 0.9}},
    }
    found = judge_other_cuts(
        cli,
        job,
        {"cut": {"data": 3}, "mesh": {"shard": 2}},
        {"cut": {"data": 2}, "batch_norm": {}, "steps": 1},
    )
    assert found["operator"]["name"] == "aten::batch_norm"
