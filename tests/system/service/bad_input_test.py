"""A wrong job is refused before it queues, with exit code 2 and the cause.

The mistakes that can be found without the engine have their cases in tests/client and tests/common.
"""

import ast
import importlib.util
import itertools
import re
from pathlib import Path

import numpy as np
import pytest
from harness import TINY_LLAMA, tiny_job
from safetensors.numpy import save_file

pytestmark = pytest.mark.usefixtures("shared_cluster")


def test_a_wrong_job_file_is_refused_with_its_line(cli):
    (cli.folder / "job.yaml").write_text("seed: 7\nstpes: 2\n")
    error = cli("run", "job.yaml", code=2).stderr
    assert "line 2: stpes is an unknown key; did you mean steps?" in error


def test_every_setting_of_a_trainer_gets_advice(cli):
    ours = {"seed"}
    source = Path(importlib.util.find_spec("transformers").origin).with_name("training_args.py")
    arguments = next(
        node
        for node in ast.parse(source.read_text()).body
        if getattr(node, "name", "") == "TrainingArguments"
    )
    names = [node.target.id for node in arguments.body if isinstance(node, ast.AnnAssign)]
    names = [name for name in names if name not in ours and not name.startswith("_")]
    assert "gradient_accumulation_steps" in names
    # One refusal has room for about 50 errors.
    for some in itertools.batched(names, 40):
        error = cli.refusal(tiny_job() | dict.fromkeys(some, 1))
        advised = re.findall(r"(\w+) is an unknown key; (?!did you mean|the keys here)", error)
        assert advised == list(some)


def with_optimizer(**fields):
    return {"optimizer": {"adamw": {}} | fields}


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"steps": None}, "steps is missing"),
        (
            with_optimizer(groups=[{"match": ["*.bais"]}]),
            "groups[0].match: *.bais matches no parameter",
        ),
        (
            with_optimizer(groups=[{"match": ["*"]}, {"match": ["lm_head.*"]}]),
            "groups[1] has no effect",
        ),
        (
            with_optimizer(groups=[{"match": ["*"], "frozen": True}]),
            "no parameter that is not frozen",
        ),
        (
            {"compare": {"candidates": [{"model": {"llama": TINY_LLAMA | {"vocab_size": 9}}}]}},
            "run candidate-1",
        ),
        ({"model": {"llama": TINY_LLAMA | {"hiden_size": 8}}}, "did you mean hidden_size?"),
        ({"model": {"llama": TINY_LLAMA | {"num_key_value_heads": 3}}}, "num_key_value_heads is 3"),
        (
            {"model": {"llama": TINY_LLAMA | {"vocab_size": 100}}},
            "holds 100, but the model takes 0 to 99",
        ),
        ({"model": {"gpt2": {"n_positions": 8}}}, "sequence_length, the model takes at most 8"),
        ({"data": {"tokens": "tokens.npy", "sequence_length": 5000}}, "fewer than one sample"),
        ({"data": {"tokens": "job.yaml", "sequence_length": 9}}, "job.yaml: it is not a .npy file"),
        (
            {"validation": {"data": {"tensors": "tokens.npy"}}},
            "validation.data.tensors: tokens.npy",
        ),
    ],
)
def test_a_wrong_job_is_refused_by_field(cli, changes, named):
    assert named in cli.refusal(tiny_job(**changes))
    assert cli.json("list") == {}


@pytest.mark.parametrize(
    ("tokens", "cut", "named"),
    [
        (np.arange(90), 3, "it is truncated"),
        (np.arange(90.0), 0, "its dtype is '<f8'"),
        (np.arange(90).astype(">i4"), 0, "little-endian"),
        (np.arange(90).reshape(10, 9), 0, "1-D"),
        (np.arange(90) - 1, 0, "sample 0 holds -1"),
    ],
)
def test_a_wrong_tokens_file_is_refused(cli, tokens, cut, named):
    path = cli.folder / "tokens.npy"
    np.save(path, tokens)
    path.write_bytes(path.read_bytes()[: -cut or None])
    error = cli.refusal(tiny_job())
    assert "data.tokens: tokens.npy" in error
    assert named in error


def test_tokens_of_any_integer_dtype_train_alike(cli):
    tokens = np.load(cli.folder / "tokens.npy")
    candidates = []
    for dtype in ("u1", "i2", "u2", "i4", "u4", "u8"):
        np.save(cli.folder / f"{dtype}.npy", tokens.astype(dtype))
        candidates.append({"data": {"tokens": f"{dtype}.npy", "sequence_length": 9}})
    assert cli.run(tiny_job(steps=1, compare={"candidates": candidates}))["verdict"] == "IDENTICAL"


IDS = np.ones((8, 5), np.int64)


@pytest.mark.parametrize(
    ("tensors", "named"),
    [
        ({"input_ids": IDS}, "has no labels"),
        ({"input_ids": IDS, "labels": IDS, "mask": IDS}, "has a tensor mask"),
        ({"input_ids": IDS, "labels": IDS[:7]}, "labels has the shape [7, 5]"),
        ({"input_ids": IDS, "labels": IDS[:, :4].copy()}, "labels has the shape [8, 4]"),
        ({"input_ids": IDS, "labels": -IDS}, "or -100"),
        ({"input_ids": IDS, "labels": IDS, "attention_mask": 2 * IDS}, "takes 0 to 1"),
    ],
)
def test_a_wrong_tensors_file_is_refused(cli, tensors, named):
    save_file(tensors, cli.folder / "rows.safetensors")
    assert named in cli.refusal(tiny_job(data={"tensors": "rows.safetensors"}))


def test_a_wrong_model_folder_is_refused(cli):
    cli.run(tiny_job(steps=1))
    job = tiny_job(steps=1, model={"hugging_face": "out"})
    weights = cli.folder / "out/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4])
    assert "out/model.safetensors" in cli.refusal(job)
    weights.unlink()
    assert "`init: random`" in cli.refusal(job)
    cli("run", "job.yaml", "--set", "model.init=random")
    (cli.folder / "out/config.json").write_text("{")
    assert "out/config.json: not valid JSON" in cli.refusal(job)


def test_cuda_never_falls_back_to_the_cpu(cli):
    del cli.env["LOCKSTEP_COORDINATOR"]
    cli.env["CUDA_VISIBLE_DEVICES"] = ""
    assert "the device is cuda, but" in cli.refusal(tiny_job(device="cuda"))
