"""The tests that read docs/: the examples that train on a page of it, and the list of commands."""

import re
import shutil

import numpy as np
import pytest
from completion import all_commands
from harness import ROOT, assert_same_exports, read_metrics


def test_quickstart(cli):
    result = cli("run", ROOT / "examples/quickstart.yaml", "--out", "out", "--set", "device=cpu")
    assert result.stdout.count("IDENTICAL") == 3
    (promised,) = re.findall(r"fingerprint `(\w{16})`", (ROOT / "README.md").read_text())
    assert result.stdout.count(promised) == 3
    assert "tokens/s" in result.stderr
    assert "\r" not in result.stderr
    losses = read_metrics(cli.folder / "out/reference")["loss"]
    assert losses[-1] < 0.7 * losses[0]
    assert cli.processes() == []


@pytest.mark.usefixtures("forked_ranks")
@pytest.mark.parametrize("name", ["tensor", "pipeline", "spatial", "context", "experts"])
def test_the_example_of_each_axis(cli, name):
    job = cli.json("run", ROOT / f"examples/{name}.yaml", "--set", "device=cpu", "--out", "out")
    assert job["runs"][1]["spec"]["mesh"][name.removesuffix("s")] > 1
    assert_same_exports(cli, job)
    losses = read_metrics(cli.folder / "out" / name)["loss"]
    assert losses[-1] < losses[0]


def test_the_plan_of_1024_ranks(cli):
    plan = cli.json("plan", ROOT / "examples/llama-70b.yaml")["runs"][0]
    assert int(plan["parameters"]) == 70_553_706_496
    assert (len(plan["ranks"]), len(plan["stages"])) == (1024, 8)
    assert set(plan["ranks"][0]["sent_bytes_by_axis"]) == {"pipeline", "shard", "tensor"}
    # Eight even stages of 64 micro-batches would idle for 7 / 71 of the time.
    assert 7 / 71 <= plan["idle_share"] < 0.2


def test_the_plan_of_long_rows(cli):
    np.save(cli.folder / "tokens.npy", np.zeros(512_000, np.int32))
    shutil.copy(ROOT / "examples/large/llama-8b-long.yaml", cli.folder)
    plan = cli.json("plan", "llama-8b-long.yaml")["runs"][0]
    assert (int(plan["parameters"]), len(plan["ranks"])) == (8_030_261_248, 16)
    assert set(plan["ranks"][0]["sent_bytes_by_axis"]) == {"shard", "context"}
    assert int(plan["ranks"][0]["peak_tensor_bytes"]) < 70 << 30


@pytest.mark.full
def test_the_plan_of_a_large_mixture(cli):
    plan = cli.json("plan", ROOT / "examples/large/qwen3-235b.yaml")["runs"][0]
    assert (int(plan["parameters"]), len(plan["ranks"])) == (235_093_634_560, 256)
    sent = plan["ranks"][64]["sent_bytes_by_axis"]
    assert set(sent) == {"pipeline", "shard", "expert"}
    # The 24 layers of a stage take 16 micro-batches through three forwards and a backward. Each
    # sends 8 rows of bf16 for each token out, and as many back.
    routed = 24 * 16 * 4 * 2 * 4096 * 8 * 4096 * 2 * 31 / 32
    assert routed < int(sent["expert"]) < 1.1 * routed
    assert (
        "routing is assumed to be even"
        in cli("plan", ROOT / "examples/large/qwen3-235b.yaml").stdout
    )


def test_every_command_is_documented():
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    commands = all_commands()
    assert "token revoke" in commands
    assert [name for name in commands if not re.search(f"(`|lockstep ){name}\\b", manual)] == []
