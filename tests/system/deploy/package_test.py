"""The Python package, as pip installs it."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from harness import ROOT, SMALL_REGNET, tiny_job
from PIL import Image

SCRIPT = """
import json, sys, lockstep
with lockstep.Client(sys.argv[1]) as client:
    job = client.wait(client.submit(json.load(open("job.yaml"))).id)
    waiting = client.submit(json.load(open("job.yaml")) | {"mesh": {"shard": 3}})
    client.delete(client.cancel(waiting.id).id)
    print(json.dumps({
        "fingerprint": job.runs[0].fingerprint,
        "steps": [row.step for row in client.metrics(job.id)],
        "ranks": sorted({line.rank for line in client.logs(job.id)}),
        "jobs": len(client.jobs()),
        "workers": [worker.name for worker in client.workers()],
        "needs_torch": "torch" in sys.modules,
    }))
"""

UPLOADS = """
import json
from google.protobuf import text_format
from lockstep import _fields
from lockstep.v1.job_spec_pb2 import FieldRole, JobSpec
spec = text_format.Parse('''
    name: "no" labels { key: "no" value: "no" } gather_groups: "no"
    model { hugging_face: "m" weights { from: "w" allow_missing: "no" } }
    data { text: "a.jsonl" field: "no" }
    validation { data { images: "val" } }
    compare {
        reference { data { tokens: "root://r/t.npy" } }
        candidates { recorded: "trace/" }
        candidates { model { exported: "m.pt2" } data { tensors: "rows" } }
    }''', JobSpec())
print(json.dumps({path: FieldRole.Input.Name(k) for path, k in _fields.uploads(spec).items()}))
"""


def call(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def assert_inputs_are_found(python, environment):
    files = ["a.jsonl", "m.pt2", "rows", "trace/trace.json"]
    files += [f"trace/{name}.safetensors" for name in ("initial", "batches", "sketches")]
    want = {"m": "MODEL_FOLDER", "w": "WEIGHTS", "val": "IMAGE_FOLDER"}
    want |= dict.fromkeys(files, "SINGLE_FILE")
    assert json.loads(call(python, "-c", UPLOADS, env=environment)) == want


def assert_client_works(cli, python, environment):
    assert_inputs_are_found(python, environment)
    cli.start_coordinator()
    cli.start_worker("one", 2)
    for shade, name in enumerate(
        ["a/1.png", "a/deep/2.JPG", "a-b/é.png", "b/.hidden.png", "b/1.png"]
    ):
        (path := cli.folder / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (9, 9), 50 * shade).save(path)
    job = tiny_job(
        model={"regnet": SMALL_REGNET, "head": {"classifier": {"classes": 3}}},
        loss="cross_entropy",
        data={"images": "photos", "crops": [{"size": 8}]},
        mesh={"shard": 2},
        sharding="gradients",
    )
    cli.write(job)
    found = json.loads(call(python, "-c", SCRIPT, cli.address, cwd=cli.folder, env=environment))
    fingerprint = cli.run(job)["runs"][0]["fingerprint"]
    assert found == {"fingerprint": fingerprint, "steps": [1, 2, 3], "ranks": [0, 1], "jobs": 1,
                     "workers": ["one"], "needs_torch": False}  # fmt: skip


def test_the_wheel_installs_and_its_client_runs_a_job(cli):
    source = shutil.copytree(ROOT / "python", cli.folder / "source")
    call(sys.executable, "-m", "build", "--no-isolation", "--skip-dependency-check", source)
    (wheel,) = source.glob("dist/*.whl")
    call(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--target",
        cli.folder / "site",
        wheel,
    )
    assert (cli.folder / "site/lockstep/py.typed").exists()
    assert_client_works(cli, sys.executable, os.environ | {"PYTHONPATH": str(cli.folder / "site")})


@pytest.mark.full
def test_it_installs_from_a_git_url(cli):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    call(sys.executable, "-m", "venv", cli.folder / "venv")
    python = cli.folder / "venv/bin/python"
    call(python, "-m", "pip", "install", f"git+file://{ROOT}#subdirectory=python", env=environment)
    assert_client_works(cli, python, environment)
