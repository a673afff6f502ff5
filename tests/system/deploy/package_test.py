"""The Python package, as pip installs it."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import tomllib
from harness import ROOT, SMALL_REGNET, read_metrics, tiny_job
from PIL import Image
from small_models import save_small, save_tokenizer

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

# Writes a chat file and an archive, and prints the labels of the one and the loss of the other.
PREPARATION = """
import json, lockstep, safetensors.numpy, tokenizers, torch, transformers
words = {"pad": 0, "user": 1, "assistant": 2, "end": 3, "ask": 4, "answer": 5}
core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words))
core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
template = "{% for m in messages %}{{ m.role }} {{ m.content }} end {% endfor %}"
tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template)
turns = [{"role": "user", "content": "ask"}, {"role": "assistant", "content": "answer"}]
with open("chat.jsonl", "w") as file:
    json.dump({"messages": turns}, file)
lockstep.write_chat("chat.jsonl", tokenizer, "chat.safetensors", sequence_length=6)

def loss(model, x, y):
    return torch.nn.functional.cross_entropy(model(x), y)

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.GELU(), torch.nn.Linear(8, 3))
rows = {"x": torch.randn(7, 4), "y": torch.randint(3, (7,))}
safetensors.numpy.save_file({key: rows[key].numpy() for key in rows}, "rows.safetensors")
lockstep.export(model, rows, "model.pt2", loss=loss)
optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.5), []
for _ in range(3):
    optimizer.zero_grad()
    (value := loss(model, **rows)).backward()
    optimizer.step()
    losses.append(value.item())
labels = safetensors.numpy.load_file("chat.safetensors")["labels"].tolist()
print(json.dumps({"labels": labels, "losses": losses}))
"""

SETTINGS = tomllib.loads((ROOT / "python/pyproject.toml").read_text())
EXTRAS = SETTINGS["project"]["optional-dependencies"]
REQUIREMENTS = [*SETTINGS["project"]["dependencies"], *EXTRAS["chat"], *EXTRAS["export"]]


def call(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def assert_inputs_are_found(python, environment):
    files = ["a.jsonl", "m.pt2", "rows", "trace/trace.json"]
    files += [f"trace/{name}.safetensors" for name in ("initial", "batches", "sketches")]
    want = {"m": "MODEL_FOLDER", "w": "WEIGHTS", "val": "IMAGE_FOLDER", "trace/": "TRACE_FOLDER"}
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


def assert_client_prepares(cli):
    """The command line must find in the cache what the client has made, and train alike."""
    save_small("olmo2", cli.folder / "model")
    save_tokenizer(cli.folder / "model")
    (cli.folder / "rows.txt").write_text("the cat is singing at the door. " * 9)
    data = {"dataset": "rows.txt", "sequence_length": 9}
    path = cli.write(tiny_job(model={"hugging_face": "model"}, data=data))
    found = json.loads(call(sys.executable, "-c", SCRIPT, cli.address, cwd=cli.folder, env=cli.env))
    result = cli("run", path, "--json")
    assert "exporting" not in result.stderr
    assert json.loads(result.stdout)["runs"][0]["fingerprint"] == found["fingerprint"]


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
    cli.env["PYTHONPATH"] = str(cli.folder / "site")
    assert_client_works(cli, sys.executable, cli.env)
    assert_client_prepares(cli)


@pytest.mark.full
def test_it_installs_from_a_git_url(cli):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    call(sys.executable, "-m", "venv", cli.folder / "venv")
    python = cli.folder / "venv/bin/python"
    call(python, "-m", "pip", "install", f"git+file://{ROOT}#subdirectory=python", env=environment)
    assert_client_works(cli, python, environment)


def test_the_least_grpcio_is_that_of_the_generator_of_the_stubs():
    (generator,) = (one for one in SETTINGS["build-system"]["requires"] if "grpcio-tools" in one)
    assert generator.replace("grpcio-tools==", "grpcio>=") in REQUIREMENTS


@pytest.mark.full
@pytest.mark.parametrize("versions", ["oldest", "pinned", "newest"])
def test_it_works_beside_any_allowed_versions_and_replaces_none(cli, versions):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    # The project's own environment has the oldest PyTorch, which saves a download of gigabytes.
    flags = [] if versions == "newest" else ["--system-site-packages"]
    call(sys.executable, "-m", "venv", *flags, cli.folder / "venv")
    python = cli.folder / "venv/bin/python"

    def pip(*arguments):
        return call(python, "-m", "pip", *arguments, env=environment)

    if versions == "oldest":
        pip("install", "--no-compile", *(one.replace(">=", "==") for one in REQUIREMENTS))
    elif versions == "newest":
        pip("install", "--no-compile", *(one.partition(">=")[0] for one in REQUIREMENTS))
    before = set(pip("list", "--format=freeze").split())
    source = shutil.copytree(ROOT / "python", cli.folder / "source")
    pip("install", f"{source}[chat,export]")
    changed = before ^ set(pip("list", "--format=freeze").split())
    assert changed == {f"lockstep=={SETTINGS['project']['version']}"}

    assert_client_works(cli, python, environment)
    found = json.loads(call(python, "-c", PREPARATION, cwd=cli.folder, env=environment))
    assert found["labels"] == [[-100] * 4 + [5, 3]]
    shutil.rmtree(cli.folder / "out")
    cli.run(
        tiny_job(
            model={"exported": "model.pt2"},
            data={"tensors": "rows.safetensors"},
            optimizer={"sgd": {"lr": 0.5}},
        )
    )
    assert read_metrics(cli.folder / "out")["loss"] == pytest.approx(found["losses"], rel=1e-5)
