"""hf:// names, against a hub on loopback."""

import hashlib
import http.server
import json
import threading
from urllib.parse import urlsplit

import pytest
from class_jobs import class_job, write_rows
from small_models import save_small, save_tokenizer

pytestmark = pytest.mark.usefixtures("shared_cluster")

COMMIT = "0123456789abcdef0123456789abcdef01234567"


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves the server's `folder` as org/tiny. org/gated is gated, and all else is missing."""

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def do_GET(self):
        parts = urlsplit(self.path).path.strip("/").split("/")
        is_api = parts[0] == "api"
        _, name, action, revision, *rest = [*parts[2 if is_api else 0 :], "main", "main"]
        files = {path.name: path.read_bytes() for path in self.server.folder.iterdir()}
        digests = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        if name != "tiny":
            self.reply(
                403 if name == "gated" else 404,
                X_Error_Code="GatedRepo" if name == "gated" else "RepoNotFound",
            )
        elif revision not in ("main", "v1", COMMIT):
            self.reply(404, X_Error_Code="RevisionNotFound")
        elif action == "tree":
            tree = [
                {"type": "file", "path": name, "size": len(files[name]), "oid": digests[name]}
                for name in files
            ]
            self.reply(200, json.dumps(tree).encode())
        elif is_api:
            siblings = [{"rfilename": name} for name in files]
            self.reply(
                200, json.dumps({"id": "org/tiny", "sha": COMMIT, "siblings": siblings}).encode()
            )
        elif rest[0] in files:
            self.server.asked.add(rest[0])
            self.reply(200, files[rest[0]], X_Repo_Commit=COMMIT, ETag=digests[rest[0]])
        else:
            self.reply(404, X_Error_Code="EntryNotFound", X_Repo_Commit=COMMIT)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(cli):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.asked = cli.folder / "model", set()
        save_small("llama", server.folder).save_pretrained(server.folder, max_shard_size="50KB")
        (server.folder / "model.safetensors").unlink(missing_ok=True)
        for name in ("pytorch_model.bin", "modeling_own.py", "LICENSE"):
            (server.folder / name).write_text(name)
        write_rows(cli.folder)
        cli.env = {key: value for key, value in cli.env.items() if not key.startswith("HF_")}
        cli.env |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "no_proxy": "*"}
        cli.env |= {"HF_HOME": str(cli.folder / "hub"), "HF_HUB_DISABLE_TELEMETRY": "1"}
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def hub_job(name):
    return class_job(model={"hugging_face": name})


def test_a_job_records_the_commit_and_then_runs_offline(cli, hub):
    cli("plan", cli.write(hub_job("hf://org/tiny@v1")))
    assert not any(name.endswith(".safetensors") for name in hub.asked)

    online = cli.run(hub_job("hf://org/tiny@v1"))["runs"][0]
    cli.env["HF_HUB_OFFLINE"] = "1"
    offline = cli.run(hub_job("hf://org/tiny@v1"))["runs"][0]

    assert online["spec"]["model"]["hugging_face"] == f"hf://org/tiny@{COMMIT}"
    assert (cli.folder / "out/LICENSE").exists()
    assert not hub.asked & {"pytorch_model.bin", "modeling_own.py"}
    local = cli.run(hub_job("model"))["runs"][0]
    assert online["fingerprint"] == offline["fingerprint"] == local["fingerprint"]


@pytest.mark.full
def test_each_failure_of_a_download_says_what_to_do(cli, hub):
    assert "org/gated is gated; accept its terms" in cli.refusal(hub_job("hf://org/gated"))
    assert "the hub has no model org/other" in cli.refusal(hub_job("hf://org/other"))
    assert "has no branch, tag or commit v2" in cli.refusal(hub_job("hf://org/tiny@v2"))
    assert "write it as hf://ORG/NAME" in cli.refusal(hub_job("hf://org/tiny/model.safetensors"))
    (hub.folder / "model.safetensors.index.json").unlink()
    assert "has no safetensors weights" in cli.refusal(hub_job("hf://org/tiny"))
    cli.env["HF_HUB_OFFLINE"] = "1"
    refusal = cli.refusal(hub_job("hf://org/other"))
    assert "not in this host's cache, and HF_HUB_OFFLINE is set" in refusal


@pytest.mark.full
def test_a_tokenizer_and_an_adapter_are_pinned_and_come_without_the_weights(cli, hub):
    import peft

    model = save_small("llama", cli.folder / "base")
    peft.get_peft_model(model, peft.LoraConfig()).save_pretrained(hub.folder)
    save_tokenizer(hub.folder)
    (hub.folder / "config.json").unlink()
    (cli.folder / "a.txt").write_text("the sky is blue. " * 9)
    job = class_job(
        model={"hugging_face": "base", "lora": {"from": "hf://org/tiny@v1"}},
        data={"dataset": "a.txt", "tokenizer": "hf://org/tiny", "sequence_length": 9},
    )
    spec = cli.run(job)["runs"][0]["spec"]
    assert spec["model"]["lora"]["from"] == f"hf://org/tiny@{COMMIT}"
    assert spec["data"]["tokenizer_folder"] == f"hf://org/tiny@{COMMIT}"
    assert [name for name in hub.asked if "safetensors" in name] == ["adapter_model.safetensors"]
