"""A wrong job is refused before it queues, with exit code 2 and the cause."""

import numpy as np
import pytest
from harness import TINY_LLAMA, tiny_job
from safetensors.numpy import save_file

pytestmark = pytest.mark.usefixtures("shared_cluster")

CLEAN = """\
seed: 7
device: cpu
model:
  llama: {vocab_size: 101, hidden_size: 8, intermediate_size: 8, num_hidden_layers: 1,
          num_attention_heads: 2, rms_norm_eps: 0.00001}
data: {tokens: tokens.npy, sequence_length: 9}
steps: 2
batch_size: 4
optimizer:
  adamw: {lr: 0.0001}
"""


def run_text(cli, content, *arguments, code=0):
    (cli.folder / "job.yaml").write_bytes(
        content if isinstance(content, bytes) else content.encode()
    )
    return cli("run", "job.yaml", *arguments, code=code)


def test_a_file_as_people_save_it_reads_as_a_clean_one(cli):
    def fingerprint(content, *arguments):
        return run_text(cli, content, *arguments).stdout.splitlines()[1].split()[-1]

    want = fingerprint(CLEAN)
    assert fingerprint("\ufeff" + CLEAN.replace("\n", "\r\n")) == want
    assert fingerprint(CLEAN.replace("\n", "\r")) == want
    assert (
        fingerprint("---\n" + CLEAN.replace("0.0001", "1e-4").replace("0.00001", "1e-5").strip())
        == want
    )
    assert fingerprint(CLEAN.replace("0.0001", "0.5"), "--set", "optimizer.adamw.lr=1E-4") == want
    assert fingerprint(CLEAN.replace("0.0001", "0.5")) != want


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (CLEAN.replace("steps", "stpes"), "line 7: stpes is an unknown key; did you mean steps?"),
        (CLEAN + "steps: 3\n", "line 11: steps is given twice"),
        (CLEAN + "epochs: 3\n", "epochs cannot be given with steps"),
        (CLEAN + "attention: fused\n", "attention is not available in this release"),
        (CLEAN + "precision: fp8\n", "this release has fp32, fp64, bf16, fp16"),
        (CLEAN.replace("steps: 2", "steps: 2.5"), "whole number"),
        (CLEAN.replace("  adamw", "\tadamw"), "tabs"),
        (CLEAN.replace("steps: ", "steps:\u00a0"), "no-break spaces"),
        (CLEAN.encode("utf-16"), "save the file as UTF-8"),
        (CLEAN + "labels: " + "[" * 5000, "line 11"),
        ("", "empty"),
    ],
)
def test_a_wrong_job_file_is_refused_with_its_line(cli, content, named):
    assert named in run_text(cli, content, code=2).stderr


def with_optimizer(**fields):
    return {"optimizer": {"adamw": {}} | fields}


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"steps": None}, "steps is missing"),
        ({"cut": {"data": 8}}, "use a cut.data from 1 to 7"),
        ({"cut": {"data": 2}, "mesh": {"shard": 3}}, "mesh.shard is 3"),
        ({"cut": {"data": 2}, "micro_batch_size": 2}, "disagree"),
        ({"mesh": {"tensor": 2}, "cut": {"tensor": 1}}, "mesh.tensor is 2, but cut.tensor 1"),
        ({"optimizer": {"adamw": {"lr": -1}}}, "optimizer.adamw.lr is -1"),
        (with_optimizer(schedule={"min_lr_ratio": 0.1}), "no effect without a decay"),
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
        ({"compare": {"candidates": [{"name": "../up"}]}}, "cannot name a folder"),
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
        ({"model": {"hugging_face": "nowhere"}}, "model.hugging_face"),
        ({"data": {"tokens": "nowhere.npy", "sequence_length": 9}}, "data.tokens"),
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
