"""`lockstep check` on correct and on faulty scripts of each framework."""

import sys

import pytest
from check_cases import CORRECT, FAULTY, check, command_of, write_script
from harness import ROOT, run_python, sweep

QUICK_CORRECT = ["2 loop decoder fsdp1 orig recompute frozen", "1 loop resnet sgd"]
QUICK_FAULTY = ["2 loop resnet fsdp2 mean_of_means late"]
LIFTED = {"autocast", "bf16", "dropout", "fp16", "policy", "pure"}
# These add up their gradients in 16 bits.
NARROW_SUMS = {"policy", "pure"}
# Transformers, and releases of its time for the libraries that its Trainer imports.
OLD_RELEASES = (
    "transformers==4.45.2 accelerate==0.34.2 datasets==3.0.2 huggingface_hub==0.26.5 peft==0.13.2 "
    "tokenizers==0.20.3"
)


@pytest.mark.parametrize("case", sweep(CORRECT, QUICK_CORRECT))
def test_a_correct_script_is_equivalent(cli, case):
    job = check(cli, command_of(case))
    script, words = job["runs"][1], set(case.split())
    assert (job["verdict"], script["step"]) == ("EQUIVALENT", 8)
    assert script["smallest_visible_fault"] < 3e-3
    assert ("It was judged with" in script["verdict_reason"]) == bool(words & LIFTED)
    assert ("more error than its precision" in str(job.get("warnings"))) == bool(
        words & NARROW_SUMS
    )
    assert not cli.processes("")


@pytest.mark.parametrize("case", sweep(list(FAULTY), QUICK_FAULTY))
def test_a_fault_is_found_with_its_step_and_cause(cli, case):
    job = check(cli, command_of(case), code=1)
    found = job["runs"][1]["first_difference"]
    assert job["verdict"] == "DIVERGED"
    assert (found["step"], found["phase"], found.get("pattern")) == FAULTY[case][:3]
    assert FAULTY[case][3] in found["explanation"]


@pytest.mark.full
def test_transformers_took_a_mean_of_means_before_4_46(cli):
    old = cli.folder / "old"
    install = ["-m", "pip", "install", "--target", old]
    run_python(*install, "--no-deps", *OLD_RELEASES.split())
    run_python(*install, "aiohttp", "requests")
    command = [sys.executable, ROOT / "examples/trainer_script.py"]
    assert check(cli, command)["verdict"] == "EQUIVALENT"
    cli.env["PYTHONPATH"] += f":{old}"
    found = check(cli, command, code=1)["runs"][1]["first_difference"]
    assert (found["step"], found["pattern"]) == (1, "MEAN_OF_MEANS")


@pytest.mark.full
def test_trainer_does_not_divide_the_loss_of_a_classifier(cli):
    """A fault of the pinned Transformers. The verdict's remedy must mend it."""
    source = """
        import torch, transformers
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
        config = transformers.BertConfig(vocab_size=9, num_hidden_layers=1, **sizes)
        rows = [{"input_ids": ids, "labels": ids[0] % 2} for ids in torch.randint(9, (99, 5))]
        settings = transformers.TrainingArguments(gradient_accumulation_steps=2, use_cpu=True)
        model = transformers.BertForSequenceClassification(config)
        trainer = transformers.Trainer(model, settings, train_dataset=rows)
    """
    job = check(cli, write_script(cli, source, "trainer.train()"), "--steps=3", code=1)
    found = job["runs"][1]["first_difference"]
    assert (found["pattern"], found["ratio"]) == ("CONSTANT_RATIO", pytest.approx(2))
    remedy = found["explanation"].split("`")[-2]
    mended = write_script(cli, source, remedy, "trainer.train()")
    assert check(cli, mended, "--steps=3")["verdict"] == "EQUIVALENT"
