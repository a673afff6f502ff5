"""The flags, the output and the errors of `lockstep check`."""

import os
import re
import signal
import subprocess
import sys

import pytest
from check_cases import check, command_of, write_script
from harness import BIN, QUIET, sweep, wait_for
from lockstep.testing import assert_equivalent

RECIPE = {
    "batch_size": 18,
    "steps": 100,
    "optimizer": {"adamw": {"lr": 1e-2}, "schedule": {"decay": "linear"}},
}
# The words for loop.py and the changes of the job's optimizer; the step, and the explanation.
OTHER_RECIPES = {
    "scales_rate": ({}, 1, "`lr` for this tensor is 0.02, and the job's is 0.01"),
    "schedules_each": ({}, 2, "how often the scheduler steps"),
    "leaves_out": ({}, 1, "no optimizer of the script has it"),
    "frozen": ({}, 1, "The job trains this tensor"),
    "same_samples": ({}, 1, "9 different samples"),
    "sgd": ({}, 1, "optimizer is SGD, and the job's is AdamW"),
    "clip": ({"clip_norm": 1}, 1, "clips to a norm of 0.05, and the job clips to 1"),
    "unclipped": ({"clip_norm": 0.05}, 1, "does not clip"),
    "decays_all": ({"groups": [{"match": ["*.bias"], "weight_decay": 0}]}, 1, "`weight_decay`"),
}
SAVING = """
    import os, shutil, sys, torch, safetensors.torch
    net = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Dropout(0.5), torch.nn.Linear(3, 1))
    if os.path.exists("out/last.pt"):
        sys.exit("the lifted run would resume from the first run's checkpoint")
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for step in range(1000):
        for rows in (2, 3):
            with torch.autocast("cpu"):
                loss = net(torch.randn(rows, 3)).float().square().mean() / 2
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print("<b>step", step + 1)
        torch.save(net.state_dict(), "out/best.pt")
        torch.save(net.state_dict(), "out/last.pt")
        safetensors.torch.save_file(net.state_dict(), "out/model.safetensors")
        assert torch.load("out/best.pt").keys() == net.state_dict().keys()
        shutil.rmtree("out/checkpoint-9", ignore_errors=True)
"""


def test_a_lifted_run_leaves_the_checkpoints_and_gives_text_and_a_report(cli):
    files = [cli.folder / "out" / n for n in ("best.pt", "model.safetensors", "checkpoint-9/a")]
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("a week of training")
    command = [*write_script(cli, SAVING), "<b>"]
    done = cli("check", "--steps=3", "--report=report.html", "--", *command, code=1)

    assert "script is DIVERGED" in done.stdout
    assert "judged with bf16 and dropout lifted" in done.stdout
    assert "first differs at step 1, GRADIENT, in 2.bias" in done.stdout
    assert done.stderr.count("<b>step 2") == 2
    assert "step 4" not in done.stderr
    assert [file.read_text() for file in files] == ["a week of training"] * 3
    assert not (cli.folder / "out/last.pt").exists()
    page = (cli.folder / "report.html").read_text()
    assert "The loss is a mean of means" in page
    assert "train.py &lt;b&gt;" in page
    assert not re.search("seed|Mesh|Step time", page)
    assert len(re.findall("<polyline|<path", page.split(">Loss<")[1].split("</svg>")[0])) >= 2


@pytest.mark.full
def test_writers_in_native_code_leave_the_users_files(cli):
    source = """
        import sqlite3, torch
        net, x = torch.nn.Linear(2, 1), torch.ones(3, 2)
        torch.jit.script(net).save("scripted.pt")
        torch.jit.save(torch.jit.trace(net, x), "traced.pt")
        torch.export.save(torch.export.export(net, (x,)), "exported.pt2")
        assert torch.jit.load("traced.pt")(x).equal(torch.export.load("exported.pt2").module()(x))
        databases = [sqlite3.connect(name) for name in ("old.db", "new.db", ":memory:")]
        for database in databases:
            database.executescript("PRAGMA journal_mode = WAL; CREATE TABLE runs (loss)")
        optimizer = torch.optim.SGD(net.parameters())
        net(x).mean().backward()
        optimizer.step()
    """
    command = write_script(cli, source)
    files = [cli.folder / name for name in ("scripted.pt", "traced.pt", "exported.pt2", "old.db")]
    for file in files:
        file.touch()
    assert check(cli, command, "--steps=1")["verdict"] == "EQUIVALENT"
    assert [file.stat().st_size for file in files] == [0] * 4
    assert list(cli.folder.glob("*.db*")) == [cli.folder / "old.db"]


@pytest.mark.parametrize("word", sweep(list(OTHER_RECIPES), []))
def test_a_script_is_held_to_the_jobs_recipe(cli, word):
    changes, step, explanation = OTHER_RECIPES[word]
    job = cli.write(RECIPE | {"optimizer": RECIPE["optimizer"] | changes})
    result = check(cli, command_of(f"2 loop mlp ddp even {word}"), f"--job={job}", code=1)
    found = result["runs"][1]["first_difference"]
    assert (result["verdict"], found["step"]) == ("DIVERGED", step)
    assert explanation in found["explanation"]


def test_the_helper_for_pytest_with_a_job(cli, monkeypatch):
    for name, value in (cli.env | {"PATH": f"{BIN}:{os.environ['PATH']}"}).items():
        monkeypatch.setenv(name, value)
    groups = [{"match": ["*.bias"], "weight_decay": 0}]
    optimizer = RECIPE["optimizer"] | {"groups": groups, "clip_norm": 0.05}
    job = cli.folder / cli.write(RECIPE | {"batch_size": 7, "seed": 1, "optimizer": optimizer})
    result = assert_equivalent(command_of("1 loop mlp groups clip"), steps=3, job=job)
    assert "by the recipe of the job" in result["runs"][1]["verdict_reason"]
    assert "not to the job's seed" in result["warnings"][0]


@pytest.mark.full
def test_the_helper_for_pytest_says_what_is_wrong(cli, monkeypatch):
    for name, value in (cli.env | {"PATH": f"{BIN}:{os.environ['PATH']}"}).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(AssertionError, match=r"(?s)DIVERGED.*step 2, GRADIENT.*zero_grad"):
        assert_equivalent(command_of("1 loop mlp never_clears"))
    with pytest.raises(RuntimeError, match="exited with code 1"):
        assert_equivalent(["false"])


@pytest.mark.full
def test_an_optimizer_written_by_hand_is_judged_only_against_a_job(cli):
    source = """
        import sys, torch
        class Mine(torch.optim.Optimizer):
            @torch.no_grad()
            def step(self):
                for p in self.param_groups[0]["params"]:
                    velocity = self.state[p].setdefault("velocity", torch.zeros_like(p))
                    p -= 0.1 * velocity.mul_(float(sys.argv[1])).add_(p.grad)
        net = torch.nn.Linear(3, 2)
        optimizer = Mine(net.parameters(), {})
        while True:
            net.zero_grad()
            net(torch.randn(4, 3)).square().mean().backward()
            optimizer.step()
    """
    command = write_script(cli, source)
    assert "Mine is taken to be right" in check(cli, [*command, "0.8"])["runs"][1]["verdict_reason"]
    job = "--job=" + cli.write({"optimizer": {"sgd": {"lr": 0.1, "momentum": 0.9}}})
    assert check(cli, [*command, "0.9"], job)["verdict"] == "EQUIVALENT"
    found = check(cli, [*command, "0.8"], job, code=1)["runs"][1]["first_difference"]
    assert (found["step"], found["pattern"]) == (2, "WRONG_UPDATE")


def test_bad_arguments_are_refused_before_the_script_starts(cli):
    def refusal(*flags):
        return cli("check", *flags, "--", "touch", "started", code=2).stderr

    assert "command is required" in cli("check", code=2).stderr
    assert "1 - 200" in refusal("--steps=0").replace(" to ", " - ")
    assert "absent.yaml" in refusal("--job=absent.yaml")
    assert "--report" in refusal("--report=absent/report.html")
    for job, cause in [
        ({"steps": 5}, "optimizer is missing"),
        ({"optimizer": {"adamw": {"lr": -1}}}, "optimizer.adamw.lr"),
        ({"optimizer": RECIPE["optimizer"]}, "give steps"),
        ({"optimizer": {"sgd": {}, "larc": {}}}, "larc"),
    ]:
        assert cause in refusal("--job", cli.write(job))
    assert not (cli.folder / "started").exists()


@pytest.mark.full
def test_a_command_that_does_not_train(cli):
    assert "cannot start trian.py" in cli("check", "--", "trian.py", code=2).stderr
    assert "no step of a torch.optim" in cli("check", "--", "true", code=2).stderr
    failed = cli("check", "--", sys.executable, "-c", "raise KeyError('rows')", code=3).stderr
    assert "KeyError: 'rows'" in failed
    assert "exited with code 1, after 0 steps" in failed
    hung = cli("check", "--timeout=1s", "--", "sh", "-c", "setsid sleep 600", code=3)
    assert "did not finish step 1 in 1 s" in hung.stderr
    assert "--dir" in cli("check", "--dir=absent", "--", "true", code=2).stderr
    assert not cli.processes("")


@pytest.mark.full
def test_ctrl_c_stops_the_script_and_removes_its_files(cli):
    command = write_script(cli, "import time; open('new', 'w').close(); time.sleep(600)")
    process = cli.start("lockstep", "check", "--", *command, **QUIET)
    wait_for((cli.folder / "new").exists)
    process.send_signal(signal.SIGINT)
    assert process.wait(30) == 3
    assert not (cli.folder / "new").exists()
    assert not cli.processes("")


@pytest.mark.full
def test_the_scripts_python_needs_only_pytorch_and_keeps_its_start(cli):
    (cli.folder / "site").mkdir()
    blocked = ("numpy", "safetensors", "grpc", "yaml")
    (cli.folder / "site/sitecustomize.py").write_text(
        f"import sys\nif 'train.py' in sys.orig_argv: sys.modules.update(dict.fromkeys({blocked}))"
    )
    (cli.folder / "beside.py").write_text("ROWS = 4")
    source = """
        import beside, sys, torch
        assert sys.modules["numpy"] is None
        net = torch.nn.Linear(3, 2)
        optimizer = torch.optim.Adam(net.parameters())
        for _ in range(3):
            net.zero_grad()
            net(torch.randn(beside.ROWS, 3)).square().mean().backward()
            optimizer.step()
    """
    command = write_script(cli, source)
    cli.env["PYTHONPATH"] += f":{cli.folder}/site"
    subprocess.run(command, cwd=cli.folder, env=cli.env, check=True)
    job = check(cli, command)
    assert (job["verdict"], job["warnings"]) == ("EQUIVALENT", ["the script ended after 3 steps"])
