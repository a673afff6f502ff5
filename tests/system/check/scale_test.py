"""`lockstep check` on a model that no rank holds, on several launchers, and on a deep ReLU net."""

import re
import shlex
import subprocess
import sys

import pytest
from check_cases import SCRIPTS, check, launcher, write_script
from harness import free_port

pytestmark = pytest.mark.full

MODEL_MIB = 192
LARGE = """
    import resource, torch
    from torch.distributed.fsdp import fully_shard
    torch.distributed.init_process_group("gloo")
    with torch.device("meta"):
        net = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024, bias=False) for _ in range(48)))
    for module in (*net, net):
        fully_shard(module)
    net.to_empty(device="cpu")
    for weight in net.parameters():
        torch.nn.init.normal_(weight.to_local(), std=1 / 32)
    optimizer = torch.optim.SGD(net.parameters(), 1e-3)
    for step in range(2):
        print("peak", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10, flush=True)
        net(torch.randn(2, 1024)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.distributed.barrier()
    import os; os._exit(0)
"""
RESNET = """
    import sys, torch, torchvision
    torch.manual_seed(0)
    net = torchvision.models.resnet18(num_classes=10)
    optimizer = torch.optim.SGD(net.parameters(), 0.01, momentum=0.9)
    net = torch.compile(net, disable=sys.argv[1] == "eager")
    while True:
        for rows in (8, 8):
            scores = net(torch.randn(rows, 3, 64, 64))
            loss = torch.nn.functional.cross_entropy(scores, torch.randint(10, (rows,)))
            (loss / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
"""


def test_no_rank_holds_the_whole_model(cli):
    def peak_mib(output):
        return max(map(int, re.findall(r"peak (\d+)", output)))

    write_script(cli, LARGE)
    command = [*launcher(4), "train.py"]
    # The allocator then gives freed tensors back, so that resident memory follows the live ones.
    cli.env["MALLOC_MMAP_THRESHOLD_"] = "65536"
    alone = subprocess.run(command, cwd=cli.folder, env=cli.env, capture_output=True, text=True)
    checked = cli("check", "--steps=2", "--", *command)
    assert peak_mib(checked.stderr) - peak_mib(alone.stdout) < MODEL_MIB / 2


def test_two_launchers_that_share_a_folder(cli):
    flags = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", *flags]
    script = [str(SCRIPTS / "loop.py"), "mlp", "fsdp2", "counts_own_rank"]
    nodes = (shlex.join([*torchrun, f"--node-rank={node}", *script]) for node in range(2))
    (cli.folder / "shared").mkdir()
    job = check(cli, ["sh", "-c", " & ".join(nodes) + "; touch after"], "--dir=shared", code=1)
    assert job["runs"][1]["first_difference"]["pattern"] == "MEAN_OF_MEANS"
    assert not [*(cli.folder / "shared").iterdir(), *cli.folder.glob("after"), *cli.processes("")]


@pytest.mark.parametrize("mode", ["eager", "compiled"])
def test_the_kinks_of_a_resnet_are_told_from_a_fault(cli, mode):
    command = write_script(cli, RESNET)
    assert check(cli, [*command, mode])["verdict"] == "EQUIVALENT"
    faulty = write_script(cli, RESNET.replace("optimizer.zero_grad()", "pass"))
    found = check(cli, [*faulty, mode], "--steps=4", code=1)["runs"][1]["first_difference"]
    assert (found["step"], found["pattern"]) == (2, "NOT_CLEARED")
    faulty = write_script(cli, RESNET.replace("(loss / 2)", "loss"))
    found = check(cli, [*faulty, mode], "--steps=4", code=1)["runs"][1]["first_difference"]
    assert (found["step"], found["pattern"]) == (1, "CONSTANT_RATIO")
