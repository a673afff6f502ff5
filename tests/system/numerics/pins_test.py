"""A job's bits stay what they were when they were pinned, for each numerics identity in pins.json.

A change that must alter them raises kNumericsVersion, which makes new identities.
"""

import hashlib
import json
from pathlib import Path

import pytest
from harness import Cli, read_metrics
from pinned_jobs import JOBS

PINS = Path(__file__).with_name("pins.json")
HOW_TO_RECORD = (
    "./bazelw build //:dist && "
    "./bazelw exec python -m pytest tests/system/numerics/pins_test.py --record-pins"
)
# These variables make a processor use the kernels of an older one, and so give other identities.
AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}
KERNELS = [
    pytest.param({}, id="native"),
    pytest.param(AVX2, id="avx2", marks=pytest.mark.full),
    pytest.param({"ATEN_CPU_CAPABILITY": "default"}, id="scalar", marks=pytest.mark.full),
]


@pytest.fixture(scope="module", params=KERNELS)
def cluster(request, tmp_path_factory):
    with Cli(tmp_path_factory.mktemp("pins")) as client:
        client.env |= request.param
        client.start_coordinator()
        client.start_worker("one", 2)
        yield client


def bits_of(cli, job):
    """The fingerprint covers parameters, buffers and optimizer state. The digest of the exported
    weights does not rest on the code that takes fingerprints."""
    bits = {"fingerprint": cli.run(job)["runs"][0]["fingerprint"]}
    (weights,) = cli.folder.glob("out/*.safetensors")
    bits["export"] = hashlib.sha256(weights.read_bytes()).hexdigest()[:16]
    metrics = read_metrics(cli.folder / "out")
    for name in ("loss", "grad_norm", "val_loss"):
        if values := [repr(value) for value in metrics[name] if value is not None]:
            bits[name] = " ".join(values)
    return bits


@pytest.mark.parametrize("name", JOBS)
def test_a_job_has_its_pinned_bits(cli, cluster, name, pytestconfig):
    identity = cluster.workers()["one"]["numerics"]
    pins = json.loads(PINS.read_text())
    pinned = pins.setdefault(identity, {})
    records = name not in pinned and pytestconfig.getoption("record_pins")
    if name not in pinned and not records:
        pytest.skip(f'no bits are pinned for "{identity}"; record them with: {HOW_TO_RECORD}')

    cli.env["LOCKSTEP_COORDINATOR"] = cluster.address
    job = JOBS[name](cli.folder)
    if records:
        pinned[name] = bits_of(cli, job)
    # After a recording, this second run shows that the job repeats its bits.
    assert bits_of(cli, job) == pinned[name]
    if records:
        PINS.write_text(json.dumps(pins, indent=1, sort_keys=True) + "\n")
