"""TLS, tokens, teams and limits."""

import hashlib
import json
import os
import shutil
import socket
import ssl
import subprocess
import time

import pytest
from harness import ENDLESS, QUIET, SMALL_REGNET, tiny_job, wait_for
from secured import fetch, issue, wire

READERS = {"admin", "member", "viewer", "team-viewer"}
ALLOWED = {
    "GetJob ListJobs WatchJob ListMetrics ListLogs ListEvents ListCheckpoints GetCheckpoint"
    " GetMemory GetTimeline GetDistances ListWorkers GetCluster ListTeams": READERS,
    "CreateJob PlanJob CancelJob ResumeJob ForkJob DeleteJob UploadFile"
    " StartUpload SignPart FinishUpload": {"admin", "member"},
    "GetFile DownloadFile LocateFile RenewHold": {"admin", "member", "worker"},
    "DrainWorker CordonWorker UncordonWorker RemoveWorker CreateToken ListTokens RevokeToken"
    " SetTeam CollectGarbage Backup": {"admin"},
    "Register Heartbeat ReportAttempt GetRestorePoint WriteShard ReportCheck"
    " GetTerms ReportDamage DeclareRootFiles PublishTokens FindTokens SetKey GetKey AddToKey": {
        "worker"
    },
}


def grpcurl(secured, *words, token="", request=None):
    command = ["grpcurl", "-cacert", secured.authority, "-H", f"authorization: Bearer {token}"]
    command += ["-d", json.dumps(request)] if request else []
    result = subprocess.run([*command, secured.cli.address, *words], text=True, timeout=60, **QUIET)
    return result.stdout + result.stderr


def test_every_rpc_with_every_role_and_with_none(secured):
    secured.start()
    tokens = {role: secured.user(role, role).token for role in ("admin", "viewer", "worker")}
    tokens["member"] = secured.user("member", team="a").token
    tokens["team-viewer"] = secured.user("team-viewer", "viewer", team="a").token
    revoked = secured.user("revoked", "admin").token
    secured.cli("token", "revoke", "revoked")
    allowed = {name: roles for names, roles in ALLOWED.items() for name in names.split()}

    services = [name for name in grpcurl(secured, "list").split() if not name.startswith("grpc.")]
    methods = [name for service in services for name in grpcurl(secured, "list", service).split()]
    assert {method.split(".")[-1] for method in methods} == set(allowed)
    for service, _, name in (method.rpartition(".") for method in methods):
        for stranger in ("", "ls_" + "0" * 64, revoked):
            assert secured.call(f"{service}/{name}", stranger) == "UNAUTHENTICATED", name
        for role, token in tokens.items():
            answer = secured.call(f"{service}/{name}", token)
            if role in allowed[name]:
                assert answer in (
                    "OK",
                    "NOT_FOUND",
                    "INVALID_ARGUMENT",
                    "ABORTED",
                    "FAILED_PRECONDITION",
                ), (name, role)
            else:
                assert answer == "PERMISSION_DENIED", (name, role)

    for path, roles in {"/": READERS, "/metrics": {"admin", "viewer"}}.items():
        assert {secured.fetch(path, token)[0] for token in ("", revoked)} == {401}
        for role, token in tokens.items():
            assert secured.fetch(path, token)[0] == (200 if role in roles else 403), (path, role)
    assert secured.fetch("/healthz") == secured.fetch("/readyz") == (200, "ok\n")
    assert secured.fetch("/", tokens["admin"], method="DELETE")[0] == 405


def test_a_team_has_no_part_in_the_jobs_and_files_of_another(secured, cli):
    secured.start()
    secured.start_worker("one", 1)
    ann, bob = secured.user("ann", team="a"), secured.user("bob", team="b")
    job = ann.run(tiny_job())
    assert (job["team"], job["submitter"]) == ("a", "ann")
    for command in [
        "status",
        "watch",
        "logs",
        "events",
        "checkpoints",
        "metrics",
        "memory",
        "report",
        "cancel",
        "delete",
        "resume",
    ]:
        assert f"there is no job {job['id']}" in bob(command, job["id"], code=2).stderr
    for method in [
        "GetJob",
        "WatchJob",
        "ListMetrics",
        "ListLogs",
        "ListEvents",
        "ListCheckpoints",
        "GetCheckpoint",
        "GetMemory",
        "GetDistances",
        "CancelJob",
        "ResumeJob",
        "DeleteJob",
    ]:
        assert (
            secured.call(f"lockstep.v1.JobService/{method}", bob.token, [wire(job["id"])])
            == "NOT_FOUND"
        )
    assert bob.json("list") == {}
    assert "only the jobs of team b" in bob("list", "--team", "a", code=2).stderr
    assert "only for team b" in bob("submit", "job.yaml", "--team", "a", code=2).stderr
    assert secured.fetch(f"/jobs/{job['id']}", bob.token)[0] == 404
    assert job["id"] not in secured.fetch("/", bob.token)[1]
    assert job["id"] in secured.fetch("/", ann.token)[1]

    # A team that knows only a file's digest cannot use the file.
    eve = secured.user("eve", team="e")
    shard = next((cli.folder / "coordinator/shards").glob("*/*")).name
    for digest in (job["inputs"][0]["digest"], shard):
        for method in ("lockstep.v1.FileService/GetFile", "lockstep.v1.FileService/DownloadFile"):
            assert secured.call(method, eve.token, [wire(digest)]) == "NOT_FOUND"
            assert secured.call(method, ann.token, [wire(digest)]) == "OK"
    upload = "lockstep.v1.FileService/UploadFile"
    assert (
        secured.call(upload, eve.token, [wire(job["inputs"][0]["digest"], "other")]) == "DATA_LOSS"
    )
    request = {"spec": job["spec"], "inputs": job["inputs"], "request_id": "once"}
    for method in ("CreateJob", "PlanJob"):
        asked = (
            request if method == "CreateJob" else {key: request[key] for key in ("spec", "inputs")}
        )
        assert "upload it first" in grpcurl(
            secured, f"lockstep.v1.JobService/{method}", token=eve.token, request=asked
        )

    # A team that has uploaded the file can, and each team has request ids of its own.
    theirs = bob.run(tiny_job())
    made = [
        json.loads(
            grpcurl(secured, "lockstep.v1.JobService/CreateJob", token=user.token, request=request)
        )
        for user in (ann, bob)
    ]
    assert [one["team"] for one in made] == ["a", "b"]
    assert theirs["runs"][0]["fingerprint"] == job["runs"][0]["fingerprint"]

    viewer = secured.user("viv", "viewer", team="a")
    assert {one["team"] for one in viewer.json("list")["jobs"]} == {"a"}
    assert "needs that of a member" in viewer("export", job["id"], "stolen", code=2).stderr
    assert len(cli.json("list")["jobs"]) == 4


def test_tokens_are_stored_hashed_and_end_at_once(secured, cli):
    coordinator = secured.start()
    ann = secured.user("ann", team="a")
    brief = secured.user("brief", "viewer", "--expires", "1s")
    node = secured.user("node", "worker")
    assert (cli.folder / "admin.token").stat().st_mode & 0o077 == 0
    assert (cli.folder / "coordinator").stat().st_mode & 0o077 == 0
    assert (
        "there is a token named ann"
        in cli("token", "create", "ann", "--role", "admin", code=2).stderr
    )
    assert "needs a team" in cli("token", "create", "--role", "member", code=2).stderr

    coordinator.kill()
    coordinator.wait()
    stored = b"".join(
        path.read_bytes() for path in (cli.folder / "coordinator").glob("jobs.sqlite*")
    )
    assert hashlib.sha256(ann.token.encode()).hexdigest().encode() in stored
    assert ann.token[3:].encode() not in stored
    forgetful = cli.start(
        "lockstep-coordinator", "--listen", "127.0.0.1:0", "--state-dir", "coordinator", **QUIET
    )
    assert "has tokens" in forgetful.communicate(timeout=30)[1]
    secured.start(port=cli.address.split(":")[1])
    assert "secret" not in cli("token", "list", "--json").stdout

    worker = node.start_worker("one", 1, waits=False, **QUIET)
    wait_for(cli.workers)
    watch = ann.start("lockstep", "run", ann.write(tiny_job(mesh={"shard": 2})), **QUIET)
    assert watch.stderr.readline().startswith("job j-")
    assert "waiting" in watch.stderr.readline()
    for name, process in (("ann", watch), ("node", worker)):
        cli("token", "revoke", name)
        assert "was revoked" in process.communicate(timeout=30)[1]
        assert process.returncode == 3
    time.sleep(1)
    assert "has expired" in brief("list", code=3).stderr

    # The new token is written as an editor on Windows would save it.
    (cli.folder / "admin.token").write_text("\ufeff" + "new" * 12 + " \r\n")
    wait_for(lambda: secured.fetch("/", secured.admin_token)[0] == 401)
    cli("list", "--token-file", "admin.token")


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--listen 0.0.0.0:0", "--tls-cert and --tls-key and --admin-token-file"),
        ("--listen [::]:0 --admin-token-file t", "give --tls-cert and --tls-key, or --insecure"),
        (
            "--listen 0.0.0.0:0 --tls-cert server.crt --tls-key server.key",
            "give --admin-token-file",
        ),
        ("--listen 127.0.0.1:0 --http 0.0.0.0:0", "other hosts can reach 0.0.0.0:0"),
        ("--listen 127.0.0.1:0 --tls-cert server.crt --tls-key ca.key", "is not the key of"),
        ("--listen 127.0.0.1:0 --tls-cert server.key --tls-key server.key", "holds no certificate"),
        ("--listen 127.0.0.1:0 --admin-token-file ca.crt", "holds no token"),
        ("--listen 127.0.0.1:0 --admin-token-file t --worker-token-file t", "give it its own"),
        ("--listen 127.0.0.1:0 --retention 30", "no time such as"),
    ],
)
def test_an_unsafe_or_wrong_start_is_refused(cli, flags, advice):
    issue(cli.folder)
    process = cli.start("lockstep-coordinator", "--state-dir", "c", *flags.split(), **QUIET)
    assert advice in process.communicate(timeout=30)[1]
    assert process.returncode == 2


def test_insecure_opens_a_listener_and_says_so(cli):
    alone = ["unshare", "--map-root-user", "--net"]
    process = cli.start_coordinator(
        "0.0.0.0", prefix=alone, flags=["--insecure"], stderr=subprocess.PIPE
    )
    assert "open to other hosts without TLS or tokens" in process.stderr.readline()
    cli.env |= {"LOCKSTEP_TOKEN": "x" * 32}
    cli.prefix = alone
    assert "unencrypted" in cli("list", "--coordinator", "10.77.0.1:7411", code=2).stderr


def test_a_client_trusts_only_its_authority_and_follows_a_renewal(secured, cli):
    secured.start()
    worker = secured.start_worker("one", 1)
    port = int(cli.address.split(":")[1])
    issue(cli.folder, "renewed", authority="other")
    assert "not from the authority" in cli("list", "--tls-ca", "other.crt", code=3).stderr
    assert "--tls-server-name" in cli("list", "--tls-server-name", "other.test", code=3).stderr
    cli("list", "--coordinator", f"localhost:{port}", "--tls-server-name", "coordinator.test")
    plain = secured.user("plain", "viewer")
    del plain.env["LOCKSTEP_TLS_CA"]
    assert "give --tls-ca" in plain("list", code=3).stderr

    def served(address):
        context = ssl._create_unverified_context()
        context.set_alpn_protocols(["h2", "http/1.1"])
        with context.wrap_socket(socket.create_connection(("127.0.0.1", address))) as connection:
            return connection.getpeercert(binary_form=True)

    ports = port, int(cli.pages.split(":")[-1])
    old, new = (
        ssl.PEM_cert_to_DER_cert((cli.folder / name).read_text())
        for name in ("server.crt", "renewed.crt")
    )
    shutil.copy(cli.folder / "renewed.crt", cli.folder / "server.crt")
    time.sleep(1.5)
    assert [served(one) for one in ports] == [old, old], "half of a pair is not used"
    shutil.copy(cli.folder / "renewed.key", cli.folder / "server.key")
    wait_for(lambda: [served(one) for one in ports] == [new, new])
    cli.env["LOCKSTEP_TLS_CA"] = "other.crt"
    assert list(cli.workers()) == ["one"]
    assert worker.poll() is None


def test_sizes_and_rates_have_limits(secured, cli):
    secured.start("--max-call-rate", 2, "--max-upload-size", "1kB")
    secured.start_worker("one", 1, waits=False)
    ann, bob = secured.user("ann", team="a"), secured.user("bob", team="a")
    assert "--max-upload-size is 1000 bytes" in ann("submit", ann.write(tiny_job()), code=3).stderr
    assert list((cli.folder / "coordinator/files").iterdir()) == []
    wait_for(
        lambda: secured.call("lockstep.v1.JobService/ListJobs", ann.token) == "RESOURCE_EXHAUSTED",
        pause=0,
    )
    bob("list")
    wait_for(lambda: secured.call("lockstep.v1.JobService/ListJobs", ann.token) == "OK")
    labels = {str(key): "" for key in range(257)}
    assert "labels has more than 256" in bob.refusal(tiny_job(labels=labels))


def test_no_path_leads_out_of_a_data_root(secured, cli):
    root = cli.folder / "data"
    (root / "model").mkdir(parents=True)
    (root / "photos/cats").mkdir(parents=True)
    shutil.copy(cli.folder / "tokens.npy", root / "inside.npy")
    (root / "near.npy").symlink_to("inside.npy")
    for link in ("far.npy", "model/config.json", "photos/cats/1.png"):
        (root / link).symlink_to(cli.folder / "tokens.npy")
    (root / "up").symlink_to("..")
    secured.start()
    secured.start_worker("one", 1, "--data-root", "corpus=data")
    ann = secured.user("ann", team="a")

    def reading(path):
        return tiny_job(data={"tokens": path, "sequence_length": 9})

    assert "team a has no data root corpus" in ann.refusal(reading("root://corpus/near.npy"))
    cli("teams", "set", "a", "--data-roots", "corpus")
    job = ann.run(reading("root://corpus/near.npy"))
    assert list((cli.folder / "coordinator/files").iterdir()) == []
    assert job["runs"][0]["fingerprint"] == ann.run(tiny_job())["runs"][0]["fingerprint"]
    for path in ("../tokens.npy", f"{cli.folder}/tokens.npy", "model/../../tokens.npy"):
        assert "must stay within its data root" in ann.refusal(reading(f"root://corpus/{path}"))
    for path in ("far.npy", "up/tokens.npy", "up/nothing.npy"):
        assert "leads out of" in ann.refusal(reading(f"root://corpus/{path}"))
    assert "leads out of" in ann.refusal(
        tiny_job(model={"hugging_face": "root://corpus/model", "init": "random"})
    )
    images = {"images": "root://corpus/photos", "crops": [{"size": 8}]}
    model = {"regnet": SMALL_REGNET, "head": {"classifier": {"classes": 2}}}
    assert "leads out of" in ann.refusal(tiny_job(model=model, loss="cross_entropy", data=images))

    # The same holds for a job that skips the check, or is resumed after its root was taken away.
    spec = job["spec"] | {"data": {"tokens": "root://corpus/far.npy", "sequence_length": 9}}
    create = "lockstep.v1.JobService/CreateJob"
    assert "leads out of" in grpcurl(secured, create, token=ann.token, request={"spec": spec})
    made = grpcurl(secured, create, token=ann.token, request={"spec": spec, "is_checked": True})
    assert "leads out of" in ann.json("watch", json.loads(made)["id"], code=3)["error"]
    cli("teams", "set", "a", "--reset")
    assert "no data root corpus" in ann("resume", job["id"], "--steps", 4, code=2).stderr


def test_no_name_in_a_request_or_a_manifest_is_taken_for_a_path(secured, cli):
    secured.start()
    secured.start_worker("one", 1)
    job = cli.run(tiny_job())
    inputs = [job["inputs"][0] | {"member": "../tokenizer.json"}]
    request = {"spec": job["spec"], "inputs": inputs}
    assert "is a path" in grpcurl(
        secured, "lockstep.v1.JobService/CreateJob", token=secured.admin_token, request=request
    )
    for method in ("GetFile", "DownloadFile", "UploadFile"):
        answer = secured.call(
            f"lockstep.v1.FileService/{method}", secured.admin_token, [wire("../jobs.sqlite")]
        )
        assert answer == "INVALID_ARGUMENT"
    assert "cannot name a folder" in cli.refusal(
        tiny_job(compare={"candidates": [{"name": "../x"}]})
    )

    cli("export", job["id"], "sliced", "--format", "sliced")
    index = json.loads((cli.folder / "sliced/model.safetensors.index.json").read_text())
    index["weight_map"] = dict.fromkeys(index["weight_map"], "../out/model.safetensors")
    (cli.folder / "sliced/model.safetensors.index.json").write_text(json.dumps(index))
    assert "../out/model.safetensors is missing" in cli.refusal(
        tiny_job(model={"hugging_face": "sliced"})
    )


def test_pages_without_tokens_answer_only_to_this_host(cli):
    cli.start_coordinator(flags=["--http", "127.0.0.1:0"])
    assert fetch(cli.pages)[0] == fetch(cli.pages, Host="localhost:1")[0] == 200
    assert fetch(cli.pages, Host="127.0.0.1.rebound.test")[0] == 403


def test_a_local_cluster_is_closed_to_other_users(cli):
    cli.env |= {"LOCKSTEP_TOKEN_FILE": "absent", "LOCKSTEP_TLS_CA": "absent"}
    client = cli.start("lockstep", "run", cli.write(tiny_job(steps=ENDLESS)), **QUIET)
    cli.await_training(client.stderr.readline().split()[1].rstrip(","))
    folders = [cli.folder / "state/coordinator", *(cli.folder / "state/workers").iterdir()]
    assert [folder.stat().st_mode & 0o777 for folder in folders] == [0o700, 0o700]
    with open("/proc/net/tcp") as four, open("/proc/net/tcp6") as six:
        ports = {f"socket:[{line.split()[9]}]" for line in [*four, *six]}
    for daemon in cli.processes("lockstep-coord") + cli.processes("lockstep-work"):
        assert not ports & {
            os.path.realpath(entry).split("/")[-1] for entry in os.scandir(f"/proc/{daemon}/fd")
        }
