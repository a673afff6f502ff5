"""The job files of examples/, with `device: cuda`."""

import shutil

import pytest
import torch
import transformers
import yaml
from harness import ROOT, run_python

pytestmark = pytest.mark.full
PRETRAINED = ("chat", "classify-images", "classify-text", "distilgpt2", "smollm2", "vit")
# bench/gpu_costs.py runs this shape on fewer ranks.
ONLY_PLANNED = "llama-70b"
NAMES = sorted(
    path.stem for path in (ROOT / "examples").glob("*.yaml") if path.stem != ONLY_PLANNED
)


def example(cli, name):
    """The job, with what it reads beside it."""
    text = (ROOT / f"examples/{name}.yaml").read_text().replace("../docs", str(ROOT / "docs"))
    for file in (*(ROOT / "examples").glob("*.py"), ROOT / "examples/quickstart.txt"):
        shutil.copy(file, cli.folder)
    shutil.copytree(ROOT / "examples/qwen3-moe", cli.folder / "qwen3-moe")
    if name in PRETRAINED:
        run_python(cli.folder / "prepare.py", name)
    if name == "swav":
        run_python(cli.folder / "draw_patterns.py")
    return yaml.safe_load(text)


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=pytest.mark.hub) if name in PRETRAINED else name for name in NAMES],
)
def test_example(cli, name):
    done = cli.train(example(cli, name))
    assert done["state"] == "SUCCEEDED"
    assert done.get("verdict", "IDENTICAL") == "IDENTICAL"


@pytest.mark.hub
def test_distilgpt2_in_bf16(cli):
    done = cli.train(example(cli, "distilgpt2") | {"precision": "bf16"})
    assert done["verdict"] == "IDENTICAL"
    assert [run["step"] for run in done["runs"]] == [20, 20]


@pytest.mark.two_ranks
def test_distilgpt2s_config_learns_with_the_same_bits_on_one_rank_and_on_two(cli):
    # Where oneDNN has no bf16 kernels, LibTorch's matrix product is about 100 times slower in bf16
    # than in fp32, and a rehearsal of this job on CPU ranks would take hours.
    has_bf16 = cli.device == "cuda" or torch.ops.mkldnn._is_mkldnn_bf16_supported()
    transformers.GPT2Config(n_layer=6).save_pretrained(cli.folder / "config")
    job = yaml.safe_load((ROOT / "examples/distilgpt2.yaml").read_text()) | {
        "model": {"hugging_face": "config", "init": "random"},
        "data": {"tokens": "tokens.npy", "sequence_length": 64},
        "precision": "bf16" if has_bf16 else "fp32",
    }
    done = cli.train(job)
    assert done["verdict"] == "IDENTICAL"
    losses = cli.metrics(done, 1)["loss"]
    assert len(losses) == 20
    if cli.has_values:
        assert max(losses[-5:]) < min(losses[:5])
