"""A job's bits stay what they were when they were pinned.

pins.json has one list for portable arithmetic, which holds on every machine. vendor_pins.json has a
list for each numerics identity. A change that must alter any bits raises kNumericsVersion.
"""

import hashlib
import json
import shlex
import shutil
from pathlib import Path

import pytest
from class_jobs import warm
from harness import BIN, Cli, read_metrics
from pinned_jobs import PORTABLE_JOBS, VENDOR_JOBS

HOW_TO_RECORD = (
    "./bazelw build //:dist && "
    "./bazelw exec python -m pytest tests/system/numerics/pins_test.py -k native --record-pins"
)
# Each entry has the variables of the programs, the processor that QEMU plays, and the threads. The
# variables make a processor use the kernels of an older one.
AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}
HOSTS = {
    "native": ({}, None, 1),
    "avx2": (AVX2, None, 2),
    "five_threads": ({}, None, 5),
    "plain": ({"ATEN_CPU_CAPABILITY": "default"}, None, 2),
    "haswell": ({}, "Haswell-v4", 2),
    "nehalem": ({}, "Nehalem-v2", 1),
}


def with_emulated_ranks(folder, processor):
    """Returns a folder of programs whose ranks run under qemu-user."""
    (folder / "lib").symlink_to((BIN / "lockstep").resolve().parents[1] / "lib")
    programs = shutil.copytree(BIN, folder / "bin", ignore=shutil.ignore_patterns("*-rank"))
    programs.chmod(0o755)
    command = shlex.join(["qemu-x86_64", "-cpu", f"{processor},-check", str(BIN / "lockstep-rank")])
    (programs / "lockstep-rank").write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    (programs / "lockstep-rank").chmod(0o755)
    return programs


@pytest.fixture(
    scope="module",
    params=[pytest.param(host, marks=[pytest.mark.full] * (host != "native")) for host in HOSTS],
)
def cluster(request, tmp_path_factory):
    with Cli(tmp_path_factory.mktemp("pins")) as client:
        client.variables, client.processor, client.threads = HOSTS[request.param]
        client.env |= client.variables
        if client.processor:
            client.programs = with_emulated_ranks(client.folder, client.processor)
        client.start_coordinator()
        client.start_worker("one", 2)
        if client.processor:
            # The identity's vendor comes from /proc, which QEMU leaves as it is.
            has_avx2 = " AVX2" in client.workers()["one"]["numerics"]
            assert has_avx2 == (request.param == "haswell")
        yield client


def bits_of(cli, job, identity):
    """The fingerprint covers parameters, buffers and optimizer state. The digest of the exported
    weights does not rest on the code that takes fingerprints."""
    run = cli.run(job)["runs"][0]
    assert run["numerics"] == identity
    (weights,) = cli.folder.glob("out/*.safetensors")
    bits = {"fingerprint": run["fingerprint"]}
    bits["export"] = hashlib.sha256(weights.read_bytes()).hexdigest()[:16]
    metrics = read_metrics(cli.folder / "out")
    for name in ("loss", "grad_norm", "val_loss"):
        if values := [repr(value) for value in metrics[name] if value is not None]:
            bits[name] = " ".join(values)
    return bits


def check_pin(cli, file, identity, name, job, may_record):
    """Returns whether the job has a pin."""
    path = Path(__file__).with_name(file)
    pins = json.loads(path.read_text())
    pinned = pins.setdefault(identity, {})
    records = name not in pinned and may_record
    if records:
        pinned[name] = bits_of(cli, job, identity)
    if name not in pinned:
        return False
    # After a recording, this second run shows that the job repeats its bits.
    assert bits_of(cli, job, identity) == pinned[name]
    if records:
        path.write_text(json.dumps(pins, indent=1, sort_keys=True) + "\n")
    return True


@pytest.mark.parametrize("name", PORTABLE_JOBS)
def test_a_portable_job_has_its_pinned_bits(cli, cluster, name, pytestconfig):
    cli.env |= cluster.variables | {"LOCKSTEP_COORDINATOR": cluster.address}
    job = PORTABLE_JOBS[name](cli.folder) | {"threads": cluster.threads}
    # With other variables, the client's own process must make a class's constants.
    if not cluster.variables:
        warm(cli, job)
    identity = cluster.workers()["one"]["portable_numerics"]
    assert check_pin(
        cli, "pins.json", identity, name, job, pytestconfig.getoption("record_pins")
    ), f'no bits are pinned for "{identity}"; record them with: {HOW_TO_RECORD}'


@pytest.mark.parametrize("name", VENDOR_JOBS)
def test_a_vendor_job_has_the_bits_of_its_processor(cli, cluster, name, pytestconfig):
    cli.env["LOCKSTEP_COORDINATOR"] = cluster.address
    job, identity = VENDOR_JOBS[name](cli.folder), cluster.workers()["one"]["numerics"]
    records = pytestconfig.getoption("record_pins")
    if not check_pin(cli, "vendor_pins.json", identity, name, job, records):
        pytest.skip(f'no bits are pinned for "{identity}"; record them with: {HOW_TO_RECORD}')
