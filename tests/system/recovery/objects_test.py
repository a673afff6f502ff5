"""Inputs and checkpoints in object storage, on SeaweedFS."""

import base64
import hashlib
import json
import shutil
import subprocess
import sys
import urllib.error
import urllib.request

import numpy as np
import pytest
from both_clients import export_from_python, files_of
from harness import QUIET, ROOT, TINY_LLAMA, tiny_job, wait_for
from object_store import FAULTS
from raw_api import RawApi
from secured import issue
from undisturbed import assert_undisturbed, endless_job, finish

pytestmark = pytest.mark.usefixtures("forked_ranks")

# A checkpoint of it has 75 MB, so that a shard takes several parts.
LARGE = {"llama": TINY_LLAMA | {"vocab_size": 131072}}


def on_coordinator(cli):
    return [
        path for name in ("files", "shards") for path in cli.folder.glob(f"coordinator/{name}/*")
    ]


def put(url, content, md5):
    """Returns the HTTP status and the ETag."""
    request = urllib.request.Request(url, content, {"Content-MD5": md5}, method="PUT")
    request.add_header("Content-Type", "application/octet-stream")
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
            return answer.status, answer.headers["ETag"]
    except urllib.error.HTTPError as error:
        return error.code, None


def md5_of(content):
    return base64.b64encode(hashlib.md5(content).digest()).decode()


class Uploader:
    """Uploads small files through the API, one call at a time."""

    def __init__(self, api, token=None):
        self.api, self.metadata = api, [("authorization", f"Bearer {token}")] if token else []

    def __call__(self, method, **request):
        return self.api.method(f"FileService.{method}")(request, 60, self.metadata)

    def begin(self, content, digest=None, **fields):
        file = {"digest": digest or hashlib.sha256(content).hexdigest(), "size_bytes": len(content)}
        upload = self("StartUpload", file=file, **fields)
        return upload, self("SignPart", upload=upload, number=1, content_md5=md5_of(content))["url"]

    def upload(self, content, digest=None):
        upload, url = self.begin(content, digest)
        self("FinishUpload", upload=upload, etags=[put(url, content, md5_of(content))[1]])
        return url


def test_bytes_go_directly_and_in_ranges_through_a_faulty_store(cli, store):
    np.save(cli.folder / "tokens.npy", np.arange(2_500_000) % 101)
    job = tiny_job(model=LARGE, batch_size=4, cut={"data": 4}, steps=3)
    cli.run(job)
    calm = (cli.folder / "out/model.safetensors").read_bytes()

    cli.start_coordinator(**store.options())
    cli.start_worker("one", 2)
    cli.start_worker("two", 2)
    done = cli.json("run", cli.write(job | {"steps": 1, "mesh": {"shard": 4}}))
    (saved,) = cli.json("checkpoints", done["id"])["checkpoints"]
    before = store.bytes["GET"]
    cli("resume", done["id"], "--steps", 2, "--mesh", "pipeline=2,shard=2")
    assert 1 <= (store.bytes["GET"] - before) / int(saved["size_bytes"]) < 1.2

    store.fault_rate = 0.3
    cli("resume", done["id"], "--steps", 3, "--mesh", "replicate=3", "--out", "out")
    assert (cli.folder / "out/model.safetensors").read_bytes() == calm
    assert all(store.injected[fault] for fault in FAULTS)
    assert cli.events(done["id"], "ATTEMPT_FAILED") == []
    assert store.bytes["coordinator"] < 1e6 < store.bytes["PUT"] / 100
    assert on_coordinator(cli) == []

    store.fault_rate = 0
    wait_for(lambda: len({key.split("/")[-2] for key in store.keys("/shards/")}) == 2)
    cli("delete", done["id"])
    wait_for(lambda: store.keys() == store.uploads() == [])


@pytest.mark.parametrize("outage", ["404", pytest.param("lost request", marks=pytest.mark.full)])
def test_a_run_waits_for_the_store_even_if_the_coordinator_restarts_meanwhile(cli, store, outage):
    coordinator = cli.start_coordinator(**store.options())
    cli.start_worker("one", 3)
    job_id = cli.submit(endless_job())
    cli.await_run(job_id, lambda run: run.get("checkpoint_step"))
    store.outage = outage
    wait_for(lambda: "the object store is out of reach" in cli("logs", job_id).stdout, pause=0.5)
    coordinator.kill()
    coordinator.wait()
    cli.restart_coordinator(**store.options())
    store.outage = None
    step = cli.first_run(job_id)["checkpoint_step"]
    assert cli.await_run(job_id, lambda run: run["checkpoint_step"] > step)["attempts"] == 1

    # A restore during an outage must not take the checkpoint for lost.
    step = cli.json("cancel", job_id)["runs"][0]["checkpoint_step"]
    store.outage, refused = outage, store.injected[outage]
    resume = cli.start("lockstep", "resume", job_id, "--steps", step + 3, "--json", **QUIET)
    wait_for(lambda: store.injected[outage] > refused + 30)
    store.outage = None
    assert_undisturbed(cli, json.loads(resume.communicate(timeout=120)[0]))
    assert cli.events(job_id, "CHECKPOINT_DAMAGED") == cli.events(job_id, "ATTEMPT_FAILED") == []


def test_damaged_objects_are_passed_over_or_replaced(cli, store):
    cli.start_coordinator(**store.options())
    cli.start_worker("one", 3)
    job = cli.run(endless_job(steps=8, checkpoint={"every": 2, "keep": 4}, max_attempts=1))
    truncated, flipped, removed = (store.keys(f".{step}/")[-1] for step in (8, 6, 4))
    store.write(truncated, store.read(truncated)[:-4])
    store.flip_bit(flipped, -1)
    store.remove(removed)
    assert_undisturbed(cli, cli.json("resume", job["id"], "--steps", 9))
    assert [text.split()[2] for text in cli.events(job["id"], "ATTEMPT_STARTED")] == list("08642")

    (tokens,) = store.keys("/files/")
    store.flip_bit(tokens, 500)
    for cached in cli.folder.glob("one/cache/" + "?" * 64):
        cached.unlink()
    assert "stored copy is damaged" in cli.json("resume", job["id"], "--steps", 10, code=3)["error"]
    cli.run(tiny_job())
    assert_undisturbed(cli, cli.json("resume", job["id"]))
    wait_for(lambda: len(store.keys("/files/")) == 1)


def test_a_signed_url_writes_only_its_own_bytes_and_only_until_its_upload_ends(cli, store):
    cli.start_coordinator(**store.options("--upload-grace", "3s"))
    files = Uploader(RawApi(cli))
    upload, url = files.begin(b"abandoned")
    assert put(url, b"different", md5_of(b"different"))[0] == 403
    assert put(url, b"different", md5_of(b"abandoned"))[0] == 400
    assert put(url, b"abandoned and more", md5_of(b"abandoned"))[0] == 403
    status, etag = put(url, b"abandoned", md5_of(b"abandoned"))
    assert (status, len(store.uploads()), store.keys()) == (200, 1, [])

    for content in (b"", b"finished"):
        url = files.upload(content)
        assert put(url, content, md5_of(content))[0] == 404
        download = files("DownloadFile", digest=hashlib.sha256(content).hexdigest())
        assert b"".join(base64.b64decode(part["chunk"]) for part in download) == content

    wait_for(lambda: cli("gc") and store.uploads() == store.keys() == [], pause=0.5)
    with pytest.raises(Exception, match="the upload was given up"):
        files("FinishUpload", upload=upload, etags=[etag])


def test_a_stale_attempt_cannot_finish_an_upload(cli, store):
    cli.start_coordinator(**store.options())
    api = RawApi(cli)
    worker = {"name": "mock", "slots": 1, "device": "CPU"}
    stream = api.method("WorkerService.Register")({"worker": worker, "protocol": 3}, 60)
    job_id = cli.submit(tiny_job())
    wanted = next(state for state in stream if "assignments" in state)
    shard = {"lease_id": wanted["lease_id"], "step": 1}
    shard["attempt_id"] = wanted["assignments"][0]["attempt_id"]
    files = Uploader(api)
    upload, url = files.begin(b"late", shard=shard)
    etag = put(url, b"late", md5_of(b"late"))[1]
    stream.cancel()
    wait_for(lambda: cli.events(job_id, "ATTEMPT_FAILED"))

    with pytest.raises(Exception, match="is over"):
        files("FinishUpload", upload=upload, etags=[etag])
    wait_for(lambda: store.uploads() == [])
    assert put(url, b"late", md5_of(b"late"))[0] == 404
    assert store.keys("/shards/") == []


def start_two_teams(cli, store, secured):
    """Team b claims the digest of tokens.npy for other bytes, before anyone has uploaded it."""
    tokens = ["--admin-token-file", "admin.token", "--worker-token-file", "worker.token"]
    coordinator = cli.start_coordinator(**store.options(*tokens))
    cli.env["LOCKSTEP_TOKEN"] = (cli.folder / "admin.token").read_text().strip()
    ann, bob = secured.user("ann", team="a"), secured.user("bob", team="b")
    content = (cli.folder / "tokens.npy").read_bytes()
    digest = hashlib.sha256(content).hexdigest()
    Uploader(RawApi(cli), bob.token).upload(content[:-8] + bytes(8), digest)
    return coordinator, tokens, ann, bob, digest


def test_teams_stay_apart(cli, store, secured):
    *_, ann, bob, digest = start_two_teams(cli, store, secured)
    secured.start_worker("one", 3)
    files = Uploader(RawApi(cli), bob.token)
    assert_undisturbed(ann, ann.run(endless_job(steps=8)))
    assert "/team-b/" in files("LocateFile", digest=digest, team="a")["url"]
    # Team b gets the real bytes neither from the worker's cache, nor from an admin's copy once its
    # own has been dropped.
    failed = bob.run(tiny_job(), code=3)
    assert "stored copy is damaged" in failed["error"]
    cli.run(tiny_job())
    assert "is lost" in bob.json("resume", failed["id"], code=3)["error"]
    checkpoint, shard = store.keys("/shards/")[0].split("/")[-2:]
    for request in ({"digest": shard}, {"digest": shard, "checkpoint_id": checkpoint}):
        with pytest.raises(Exception, match="no stored file has the digest"):
            files("LocateFile", **request)
    with pytest.raises(Exception, match="needs that of a worker"):
        files.begin(b"x", shard={"attempt_id": checkpoint.split(".")[0], "step": 8})


def test_a_restore_gives_an_input_only_to_the_teams_that_had_its_bytes(cli, store, secured):
    coordinator, tokens, ann, bob, digest = start_two_teams(cli, store, secured)
    honest, false = ann.submit(endless_job(steps=8)), bob.submit(tiny_job())
    assert f"{digest} is damaged" in cli("backup", "backup", code=3).stderr
    coordinator.kill()
    coordinator.wait()
    (cli.folder / "coordinator").rename(cli.folder / "original")
    cli("restore", "backup", "coordinator", code=3)
    cli.restart_coordinator(flags=tokens)
    secured.start_worker("one", 3)

    assert_undisturbed(ann, ann.json("watch", honest))
    assert "is lost" in bob.json("watch", false, code=3)["error"]
    assert Uploader(RawApi(cli), ann.token)("LocateFile", digest=digest)["name"] == digest
    with pytest.raises(Exception, match="no stored file has the digest"):
        Uploader(RawApi(cli), bob.token)("LocateFile", digest=digest)
    assert not list(cli.folder.glob("coordinator/shards/inputs-*"))


def test_backups_move_a_cluster_out_of_a_bucket_and_the_flag_moves_it_back(cli, store):
    coordinator = cli.start_coordinator(**store.options())
    cli.start_worker("one", 3)
    job_id = cli.submit(endless_job(checkpoint={"every": 1, "keep": 1}))
    cli.await_run(job_id, lambda run: run.get("checkpoint_step"))
    cli("backup", "backup")
    assert store.bytes["coordinator"] < store.bytes["PUT"]
    coordinator.kill()
    coordinator.wait()

    command = ["lockstep-coordinator", "--listen", cli.address, "--state-dir", "coordinator"]
    for flags, cause in (
        ([], "give that as --storage"),
        (["--storage", "s3://training/x"], "is miss"),
    ):
        refused = cli.start(*command, *flags, variables=store.variables, **QUIET)
        assert cause in refused.communicate(timeout=60)[1]

    (cli.folder / "coordinator").rename(cli.folder / "original")
    original = set(store.keys())
    cli("restore", "backup", "coordinator")
    cli.restart_coordinator(**store.options())
    cli.await_training(job_id, attempt=2)
    assert not cli.events(job_id, "ATTEMPT_STARTED")[1].startswith("from step 0")
    finish(cli, job_id)
    assert cli.events(job_id, "CHECKPOINT_DAMAGED") == []
    assert original < set(store.keys())
    wait_for(lambda: not list(cli.folder.glob("coordinator/shards/*")))


def test_the_python_client_uploads_directly(cli, store):
    source = shutil.copytree(ROOT / "python", cli.folder / "source")
    build = [sys.executable, "setup.py", "--quiet", "build_py", "--build-lib", cli.folder / "site"]
    subprocess.run(build, cwd=source, check=True)
    cli.start_coordinator(**store.options())
    np.save(cli.folder / "tokens.npy", np.arange(2_500_000) % 101)
    store.fault_rate = 0.4
    program = f"import lockstep; lockstep.Client().submit({tiny_job()})"
    variables = cli.env | {"PYTHONPATH": "site"}
    subprocess.run([sys.executable, "-c", program], cwd=cli.folder, env=variables, check=True)
    (key,) = store.keys()
    assert store.read(key) == (cli.folder / "tokens.npy").read_bytes()
    assert on_coordinator(cli) == []


@pytest.mark.usefixtures("stubs")
def test_the_python_client_exports_directly(cli, store, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    cli.start_coordinator(**store.options())
    cli.start_worker("one", 1)
    job_id = cli.json("run", cli.write(tiny_job(model=LARGE, steps=1, batch_size=1)))["id"]
    cli("export", job_id, "calm")
    store.fault_rate = 0.4
    export_from_python(cli, job_id, "out")
    assert files_of(cli.folder / "out") == files_of(cli.folder / "calm")
    assert store.bytes["coordinator"] < 1e6

    store.fault_rate = 0
    for key in store.keys("/shards/"):
        store.flip_bit(key, -1)
    with pytest.raises(OSError, match="the checkpoint of step 1 is damaged"):
        export_from_python(cli, job_id, "damaged")
    for key in store.keys("/shards/"):
        store.remove(key)
    with pytest.raises(OSError, match="the stored file is gone"):
        export_from_python(cli, job_id, "damaged")
    assert files_of(cli.folder / "damaged") == {}


def test_a_store_with_tls_is_verified(cli, store):
    issue(cli.folder)
    store.use_tls(cli.folder / "server.crt", cli.folder / "server.key")
    trust = {"AWS_CA_BUNDLE": str(cli.folder / "ca.crt")}
    cli.start_coordinator(flags=store.flags, variables=store.variables | trust)
    assert "AWS_CA_BUNDLE" in cli("submit", cli.write(tiny_job()), code=2).stderr
    cli.env |= trust
    cli.start_worker("one", 3)
    assert_undisturbed(cli, cli.run(endless_job(steps=8)))


@pytest.mark.parametrize(
    ("url", "changes", "cause"),
    [
        ("training/jobs", {}, "give s3://BUCKET or s3://BUCKET/PREFIX"),
        ("s3://training/a/../b", {}, "give s3://BUCKET"),
        ("s3://nowhere", {}, "NoSuchBucket"),
        ("s3://training", {"AWS_ENDPOINT_URL": "127.0.0.1:1"}, "must start with https://"),
        ("s3://training", {"AWS_SECRET_ACCESS_KEY": "wrong"}, "SignatureDoesNotMatch"),
        ("s3://training", {"AWS_ACCESS_KEY_ID": "", "HOME": "/none"}, "there are no credentials"),
    ],
)
def test_wrong_storage_is_refused_at_the_start(cli, store, url, changes, cause):
    flags = ["--listen", "127.0.0.1:0", "--state-dir", "coordinator", "--storage", url]
    refused = cli.start(
        "lockstep-coordinator", *flags, variables=store.variables | changes, **QUIET
    )
    assert cause in refused.communicate(timeout=60)[1]
    assert refused.returncode != 0
