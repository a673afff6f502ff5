import gc
import os
import shutil
import subprocess
import sys

import pytest
from firefox import open_browser
from fork_server import with_forked_ranks
from harness import ROOT, Cli
from secured import SecuredCluster

os.environ["OMP_NUM_THREADS"] = "1"


def pytest_addoption(parser):
    parser.addoption(
        "--record-pins",
        action="store_true",
        help="add the bits that the pins in numerics/ lack; a pin is never replaced",
    )


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the garbage collector off the million objects that PyTorch and Transformers import."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture
def cli(tmp_path):
    with Cli(tmp_path) as client:
        yield client


@pytest.fixture
def forked_ranks(cli):
    """Spares each rank of `cli` the loading of LibTorch."""
    cli.programs = with_forked_ranks()


@pytest.fixture(scope="session")
def lasting_cluster(tmp_path_factory):
    with Cli(tmp_path_factory.mktemp("cluster")) as client:
        client.programs = with_forked_ranks()
        client.start_coordinator()
        client.start_worker("shared", 8)
        yield client


@pytest.fixture
def shared_cluster(cli, forked_ranks, request):
    """Sends the jobs of `cli` to a cluster that many tests share, and removes them afterwards.

    Otherwise each command starts a local cluster. Tests marked `full` do keep that, as it has just
    the slots for their largest run.
    """
    if request.node.get_closest_marker("full"):
        yield
        return
    cluster = request.getfixturevalue("lasting_cluster")
    cli.env["LOCKSTEP_COORDINATOR"] = cluster.address
    yield
    for job in cluster.json("list").get("jobs", []):
        if job["state"] in ("QUEUED", "RUNNING"):
            cluster("cancel", job["id"])
        cluster("delete", job["id"])


@pytest.fixture(scope="session")
def stubs(tmp_path_factory):
    """Lets the checkout's package import `lockstep.v1`, which only a build generates.

    It is the folder of the built package, for the PYTHONPATH of another process.
    """
    import lockstep

    folder = tmp_path_factory.mktemp("stubs")
    source = shutil.copytree(ROOT / "python", folder / "source")
    build = [sys.executable, "setup.py", "--quiet", "build_py", "--build-lib", folder]
    subprocess.run(build, cwd=source, check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lockstep, "__path__", [*lockstep.__path__, str(folder / "lockstep")])
        yield folder


@pytest.fixture
def secured(cli):
    """A coordinator with TLS, tokens and pages. `cli` is its admin."""
    return SecuredCluster(cli)


@pytest.fixture(scope="session")
def browser(tmp_path_factory):
    with open_browser(tmp_path_factory.mktemp("browser")) as opened:
        yield opened


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)


@pytest.fixture
def hosts():
    """The names of three new network namespaces on one bridge; host i is at 10.77.0.(i + 1)."""
    names = [f"lockstep-{os.getpid()}-{number}" for number in range(3)]
    try:
        for name in names:
            ip("netns", "add", name)
            ip("-n", name, "link", "set", "lo", "up")
        ip("-n", names[0], "link", "add", "wire", "type", "bridge")
        for number, name in enumerate(names):
            if number > 0:
                ip(
                    "-n",
                    names[0],
                    "link",
                    "add",
                    f"port{number}",
                    "type",
                    "veth",
                    "peer",
                    "wire",
                    "netns",
                    name,
                )
                ip("-n", names[0], "link", "set", f"port{number}", "master", "wire", "up")
            ip("-n", name, "address", "add", f"10.77.0.{number + 1}/24", "dev", "wire")
            ip("-n", name, "link", "set", "wire", "up")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], check=False)
