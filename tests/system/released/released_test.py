"""What release 0.2 wrote, and what was written against it, works with the programs of today.

release-0.2.tar.xz was made by the programs of commit 96dced1, and holds:

    state/         a coordinator's folder, with jobs in every final state, a queued one, and tokens
    backup/        a backup of that coordinator
    trace/         what `lockstep.Recorder` wrote of a training script in fp64
    python/        the source of the Python package, with the .proto files
    expected.json  what those programs printed of all this, their flags, and the tokens' secrets
"""

import ast
import csv
import hashlib
import json
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from google.protobuf import descriptor_pb2, json_format
from harness import QUIET, ROOT, read_metrics

HERE = Path(__file__).parent
TOKENS = ["--admin-token-file", "admin.token"]


@pytest.fixture
def expected(cli):
    """Unpacks the release's files into the client's folder."""
    with tarfile.open(HERE / "release-0.2.tar.xz") as archive:
        archive.extractall(cli.folder, filter="data")
    return json.loads((cli.folder / "expected.json").read_text())


def start_worker_with_token(cli, name, slots):
    secret = cli("token", "create", name, "--role", "worker").stdout.strip()
    as_worker = ["env", f"LOCKSTEP_TOKEN={secret}"]
    return cli.start_worker(name, slots, prefix=as_worker)


def assert_includes(now, then, where=""):
    """A later release may add keys to a JSON object, and may change nothing else."""
    if isinstance(then, dict):
        for key, value in then.items():
            assert key in now, f"{where}.{key} is gone"
            assert_includes(now[key], value, f"{where}.{key}")
    elif isinstance(then, list):
        assert len(now) == len(then), where
        for index, pair in enumerate(zip(now, then, strict=True)):
            assert_includes(*pair, f"{where}[{index}]")
    else:
        assert now == then, where


@pytest.mark.parametrize("source", ["state", "backup"])
def test_a_coordinator_has_all_that_the_release_stored_and_trains_on(cli, expected, source):
    if source == "state":
        (cli.folder / "state").rename(cli.folder / "coordinator")
    else:
        cli("restore", "backup", "coordinator")
    secrets, ids = expected["secrets"], expected["ids"]
    (cli.folder / "admin.token").write_text(secrets["admin"])
    cli.env["LOCKSTEP_TOKEN"] = secrets["admin"]
    cli.start_coordinator(flags=TOKENS)

    for command, answer in expected["answers"].items():
        assert_includes(cli.json(*command.split()), answer, command)
    for command, rows in expected["tables"].items():
        assert_includes(
            list(csv.DictReader(cli(*command.split()).stdout.splitlines())), rows, command
        )
    for number, (arguments, digest) in enumerate(expected["exports"].items()):
        cli("export", *arguments.split(), folder := cli.folder / f"export-{number}")
        assert hashlib.sha256((folder / "model.safetensors").read_bytes()).hexdigest() == digest
    assert "DIVERGED" in cli("report", ids["comparison"]).stdout
    cli("profile", ids["finished"])
    assert '"step 2"' in (cli.folder / f"{ids['finished']}.json").read_text()

    start_worker_with_token(cli, "two", 3)
    assert cli.json("watch", ids["queued"])["state"] == "SUCCEEDED"
    for name, losses in expected["uninterrupted_losses"].items():
        flags = ["--steps", len(losses), "--mesh", "replicate=2", "--allow-other-numerics"]
        cli("resume", ids[name], *flags, "--out", name)
        assert read_metrics(cli.folder / name)["loss"] == pytest.approx(losses, rel=1e-4)
        assert not cli.events(ids[name], "ATTEMPT_STARTED")[-1].startswith("from step 0")

    cli.env["LOCKSTEP_TOKEN"] = secrets["ann"]
    assert [job["id"] for job in cli.json("list")["jobs"]] == [ids["finished"]]
    cli.env["LOCKSTEP_TOKEN"] = secrets["revoked"]
    cli("list", code=3)


def test_a_trace_of_the_release_is_judged(cli, expected):
    run = cli.run(expected["job_of_trace"])["runs"][1]
    assert (run["verdict"], run["twin"]["steps"]) == ("EQUIVALENT", 3)


@pytest.mark.parametrize("package", ["released", "current"])
def test_a_program_written_for_the_release_runs(cli, expected, package):
    """With the released package it tests the coordinator, and with the current one the package."""
    source = cli.folder / "python"
    if package == "current":
        source = shutil.copytree(ROOT / "python", cli.folder / "current")
    build = [sys.executable, "setup.py", "--quiet", "build_py", "--build-lib", cli.folder / "site"]
    subprocess.run(build, cwd=source, check=True)
    (cli.folder / "admin.token").write_text(expected["secrets"]["admin"])
    cli.env |= {"LOCKSTEP_TOKEN": expected["secrets"]["admin"], "PYTHONPATH": "site"}
    cli.start_coordinator(flags=TOKENS)
    start_worker_with_token(cli, "one", 2)
    program = [sys.executable, HERE / "client_program.py", cli.address]
    subprocess.run(program, cwd=cli.folder, env=cli.env, check=True, timeout=120)


def declarations(package, scratch):
    """Returns the fields, enum values and RPCs of the public API, each under its full name."""
    services = [f"lockstep/v1/{name}_service.proto" for name in ("admin", "file", "job")]
    flags = ["-Iproto", "--include_imports", f"--descriptor_set_out={scratch}"]
    subprocess.run(
        [sys.executable, "-m", "grpc_tools.protoc", *flags, *services], cwd=package, check=True
    )
    files = descriptor_pb2.FileDescriptorSet.FromString(scratch.read_bytes()).file
    found = {}

    def add(parent, prefix):
        for kind in (
            "messageType",
            "nestedType",
            "enumType",
            "service",
            "field",
            "value",
            "method",
        ):
            for child in parent.get(kind, []):
                name = f"{prefix}.{child['name']}"
                found[name] = {key: child.get(key) for key in kept}
                add(child, name)

    kept = ("number", "label", "type", "typeName", "proto3Optional", "inputType", "outputType")
    kept += ("clientStreaming", "serverStreaming")
    for file in files:
        if file.package == "lockstep.v1":
            add(json_format.MessageToDict(file), file.package)
    return found


def test_every_released_field_and_rpc_remains(cli, expected):
    then, now = (declarations(root / "python", cli.folder / "api") for root in (cli.folder, ROOT))
    assert then["lockstep.v1.JobSpec.steps"]["number"] == 5
    assert_includes(now, then)


def signatures(package):
    """Returns the position of each parameter of each public function, or None for a keyword."""
    found = {}
    for module in ("chat", "client", "exporter", "recorder"):
        nodes = ast.parse((package / f"lockstep/{module}.py").read_text()).body
        nodes += [
            member
            for node in nodes
            if isinstance(node, ast.ClassDef) and node.name[0] != "_"
            for member in node.body
        ]
        for node in nodes:
            if isinstance(node, ast.FunctionDef) and not re.match("_[a-z]", node.name):
                ordered = {one.arg: place for place, one in enumerate(node.args.args)}
                found[f"{module}.{node.name}"] = ordered | dict.fromkeys(
                    one.arg for one in node.args.kwonlyargs
                )
    return found


def test_every_released_python_function_keeps_its_parameters(cli, expected):
    then = signatures(cli.folder / "python")
    assert then["exporter.export"] == {"model": 0, "example": 1, "path": 2, "loss": None}
    assert_includes(signatures(ROOT / "python"), then)


def test_every_released_flag_remains(cli, expected):
    for command, flags in expected["flags"].items():
        text = cli.start(*command.split(), "--help", **QUIET).communicate()[0]
        assert set(flags) <= set(re.findall(r"--[a-z][a-z-]*", text)), command
