"""`lockstep.Client` reads a job and reaches the coordinator as the command line does."""

import re
import socket
import threading

import grpc
import lockstep
import numpy as np
import pytest
import transformers
import yaml
from google.protobuf import json_format
from harness import ROOT, Cli, tiny_job

JOB = """\
seed: 7
device: cpu
model:
  llama: {vocab_size: 101, hidden_size: 8, intermediate_size: 8, num_hidden_layers: 1,
          num_attention_heads: 2, rms_norm_eps: 0.00001}
data: {tokens: tokens.npy, sequence_length: 9}
steps: 2
batch_size: 7
optimizer:
  adamw: {lr: 0.0001}
"""


pytestmark = pytest.mark.usefixtures("stubs")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A coordinator with no worker, so that its jobs stay queued."""
    with Cli(tmp_path_factory.mktemp("cluster")) as cli:
        cli.start_coordinator()
        yield cli


@pytest.fixture(scope="module")
def client(cluster):
    with lockstep.Client(cluster.address) as connected:
        yield connected


def changed(old, new):
    assert old in JOB
    return JOB.replace(old, new)


# PyYAML loads these without losing what the command line reads.
LOADABLE = [
    JOB + "name: 2024\nlabels: {keep: true, 3: 0.5, day: 2026-01-02, owner: Zoë}",
    JOB + "precision: BF16\nsharding: optimizer\nrecompute: 'yes'\nprefetch: n",
    JOB + "step_timeout: 1h 30m",
    JOB + "step_timeout: 1e2",
    JOB + "step_timeout: 90000000.5us",
    JOB + "compare:\n  candidates:\n  - &a {name: a, threads: 2}\n"
    "  - &b {<<: *a, name: b}\n  - {<<: [*b, *a], name: c, threads: 3}",
    changed("seed: 7", "seed: 18446744073709551615"),
    changed("steps: 2", "steps: 1e3"),
    changed("steps: 2", "steps: '1_000'"),
    changed("0.0001}", "1e-4, betas: [.8, 0.95]}"),
    changed("0.00001", "1e-5"),
    changed("adamw: {lr: 0.0001}", "sgd:\n  larc:"),
    "model: {layers: [{linear: {in_features: 2, out_features: 2}}, relu, {tanh: }]}\nloss: mse\n"
    "data: {synthetic: {samples: 4, shape: [2]}}\nsteps: 1\nbatch_size: 2\noptimizer: {sgd: }",
]
# PyYAML would change or refuse these, so they must be submitted by their path.
UNLOADABLE = [
    changed("seed: 7", "seed: 010") + "name: no\nlabels: {version: 1.10, at: 1:30, on: Off}",
    changed("0.00001", "1e-5, hidden_act: 'silu', tie_word_embeddings: y"),
    "\ufeff---\r\n" + changed("\n", "\r\n") + "---\r\n",
    '{\n\t"model": {"llama": {}},\n\t"steps":1e3,\n\t"batch_size": 2,\n'
    '\t"data": {"tokens": "tokens.npy", "sequence_length": 9},\n\t"optimizer": {"sgd": {}}\n}',
]


@pytest.mark.parametrize("text", LOADABLE + UNLOADABLE, ids=range(len(LOADABLE + UNLOADABLE)))
def test_a_job_is_the_same_as_from_the_command_line(cluster, client, text):
    path = cluster.folder / "job.yaml"
    path.write_text(text)
    want = client.get(cluster("submit", path).stdout.strip()).spec
    assert client.submit(path).spec == want
    if text in LOADABLE:
        assert client.submit(yaml.safe_load(text), cluster.folder).spec == want
        assert client.submit(json_format.MessageToDict(want), cluster.folder).spec == want


def test_a_models_settings_keep_their_yaml_types(cluster, client):
    path = cluster.folder / "job.yaml"
    path.write_text(changed("0.00001", "1e-5, a: '1e5', b: 'n', c: ~, d: [1, x], e: {0: off}"))
    settings = json_format.MessageToDict(client.submit(path).spec.model.llama)
    want = {"rms_norm_eps": 1e-5, "a": "1e5", "b": "n", "c": None, "d": [1, "x"], "e": {"0": False}}
    assert {key: settings[key] for key in want} == want


def test_a_job_may_hold_pythons_own_values(cluster, client):
    job = tiny_job(
        data={"tokens": cluster.folder / "tokens.npy", "sequence_length": np.int64(9)},
        optimizer={"adamw": {"lr": np.float64(0.5), "betas": (0.5, 0.75)}},
        labels={"keep": True},
    )
    spec = client.submit(job).spec
    assert (spec.data.tokens, spec.data.sequence_length) == (str(job["data"]["tokens"]), 9)
    assert (spec.optimizer.adamw.lr, spec.optimizer.adamw.betas) == (0.5, [0.5, 0.75])
    assert spec.labels == {"keep": "true"}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (changed("steps: 2", "steps: 2.5"), 'steps is "2.5"; it must be a whole number'),
        (changed("seed: 7", "seed: -1"), 'seed is "-1"; it must be .*at least 0 and at most'),
        (changed("lr: 0.0001", "lr: "), "optimizer.adamw.lr has no value"),
        (changed("0.0001}", "inf}"), 'optimizer.adamw.lr is "inf"; it must be a number'),
        (changed("0.0001}", "1, betas: 1}"), "optimizer.adamw.betas must be a list"),
        (changed("cpu", "gpu"), 'device is "gpu"; this release has cpu, cuda'),
        (
            changed("batch_size", "batchsize"),
            "batchsize is an unknown key; did you mean batch_size",
        ),
        (JOB + "steps: 3", "line 11: steps is given twice"),
        (JOB + "epochs: 3", "epochs cannot be given with steps"),
        (JOB + "recompute: 1", 'recompute is "1"; it must be true or false'),
        (JOB + "labels: {a: [b]}", "labels.a must be a single value"),
        (JOB + "mesh: 2", "mesh must be a mapping"),
        (JOB + "step_timeout: 1:30", 'step_timeout is "1:30"; give seconds'),
        (JOB + "name: [", "not valid YAML"),
        (JOB + "gradient_accumulation_steps: 4", "unknown key; give the samples of a whole update"),
        (
            JOB + "lora_alpha: 4\nmesh: {shard: x}",
            r"(?s)2 errors:.*use model.lora.alpha.*mesh.shard is",
        ),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_a_bad_job_is_refused_in_the_command_lines_words(cluster, client, text, words):
    path = cluster.folder / "job.yaml"
    path.write_text(text)
    assert re.search(words, cluster("submit", path, code=2).stderr)
    with pytest.raises(ValueError, match=words):
        client.submit(path)


@pytest.mark.parametrize("init", ["weights", "random"])
def test_the_same_files_of_a_folder_are_uploaded(cluster, client, init):
    folder = cluster.folder / init
    config = transformers.LlamaConfig(**yaml.safe_load(JOB)["model"]["llama"])
    transformers.LlamaForCausalLM(config).save_pretrained(folder, max_shard_size="3KB")
    # Each kind of file that the command line knows, and some that it leaves out.
    source = (ROOT / "common/formats/model_folder.cc").read_text()
    globs = re.findall(r'"([^"]+)"', source[source.index("kLoadedCompanions") : source.index("//")])
    names = [glob.replace("*", "x").replace("[CS]", "C") for glob in globs]
    assert {"vocab.txt", "LICENCEx"} < set(names)
    names += [
        "additional_chat_templates/tools.jinja",
        "README.md",
        "._x.model",
        "trainer_state.json",
    ]
    for name in [*names, "model-old.safetensors", "tokenizer.model.stale"]:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("{}")
    model = {"hugging_face": f"{init}/"} | ({"init": "random"} if init == "random" else {})
    path = cluster.folder / cluster.write(yaml.safe_load(JOB) | {"model": model})

    def files(job):
        return sorted((one.path, one.member, one.digest) for one in client.get(job).inputs)

    wanted = files(cluster("submit", path).stdout.strip())
    assert len(wanted) > len(globs)
    assert files(client.submit(path).id) == wanted


@pytest.mark.parametrize("variable", ["https_proxy", "http_proxy", "grpc_proxy"])
def test_a_proxy_is_not_used(cluster, monkeypatch, variable):
    for name in ("no_proxy", "no_grpc_proxy"):
        monkeypatch.delenv(name, raising=False)
    # The port is taken, and refuses every connection.
    with socket.socket() as proxy:
        proxy.bind(("127.0.0.1", 0))
        monkeypatch.setenv(variable, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        monkeypatch.setenv("LOCKSTEP_COORDINATOR", cluster.address)
        with lockstep.Client() as client:
            assert client.workers() == []


@pytest.mark.parametrize(
    ("options", "variables", "words"),
    [
        ({"address": "localhost"}, {}, "address is localhost; give HOST:PORT"),
        ({"address": "http://127.0.0.1:1"}, {}, "; give HOST:PORT"),
        ({"address": None}, {"LOCKSTEP_COORDINATOR": ""}, "set LOCKSTEP_COORDINATOR"),
        ({}, {"LOCKSTEP_TOKEN": "Bearer " + "a" * 40}, "LOCKSTEP_TOKEN holds no token"),
        ({}, {"LOCKSTEP_TLS": "required"}, "LOCKSTEP_TLS is 'required'"),
        ({"tls_ca": ROOT / "python/setup.py"}, {}, "holds no certificate in PEM form"),
    ],
)
def test_a_wrong_setting_is_named(cluster, monkeypatch, options, variables, words):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=words):
        lockstep.Client(**{"address": cluster.address} | options)


def test_tls_is_switched_on_by_the_same_words_and_its_failure_is_explained(cluster, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_TLS", "enable")
    with lockstep.Client(cluster.address) as client, pytest.raises(grpc.RpcError) as caught:
        client.workers()
    assert caught.value.code() == grpc.StatusCode.UNAVAILABLE
    assert "it seems to have no TLS" in caught.value.__notes__[0]


def test_a_call_outlasts_a_restart_of_the_coordinator(cli):
    coordinator = cli.start_coordinator()
    with lockstep.Client(cli.address) as client:
        job = client.submit(tiny_job(), cli.folder)
        coordinator.kill()
        coordinator.wait()
        restart = threading.Timer(0.5, cli.restart_coordinator)
        restart.start()
        try:
            assert client.get(job.id).spec == job.spec
        finally:
            restart.join()
