"""The files of deploy/, each as far as it runs without a GPU, a kubelet or a Docker engine."""

import base64
import json
import os
import re
import shutil
import tempfile
import urllib.parse
import urllib.request
from pathlib import Path

import pytest
import yaml
from deploy_rigs import (
    Container,
    Images,
    Kubernetes,
    Slurm,
    address,
    inside,
    make_certificate,
    run,
    tool,
)
from harness import BIN, BUILT, ENDLESS, QUIET, ROOT, free_port, read_metrics, tiny_job, wait_for

DEPLOY = ROOT / "deploy"
CHART = DEPLOY / "helm"
QUICKSTART = "/opt/lockstep/examples/quickstart.yaml"

EVERY_VALUE = {
    "image": {"repository": "team/lockstep", "tag": "mine", "pullSecrets": ["pull"]},
    "tls": {"secretName": "my-tls"},
    "tokens": {"secretName": "my-tokens"},
    "storage": {
        "url": "s3://training/lockstep",
        "endpoint": "https://store.example",
        "region": "eu-west-1",
        "secretName": "bucket",
    },
    "coordinator": {
        "serviceAccountName": "default",
        "args": ["--retention=30d"],
        "storage": {"size": "1Ti", "className": "fast"},
        "serviceType": "LoadBalancer",
        "nodeSelector": {"pool": "small"},
    },
    "workers": {
        "replicas": 1,
        "args": ["--cache-size=100GB"],
        "env": {"NCCL_DEBUG": "INFO", "NCCL_BUFFSIZE": 4194304},
        "dataRoots": {"corpora": {"persistentVolumeClaim": {"claimName": "corpora"}}},
        "resources": {"limits": {"memory": "900Gi"}},
        "runtimeClassName": "nvidia",
    },
    "networkPolicy": {"clients": []},
}


def render(values):
    """The chart's objects by kind and name."""
    text = run("helm", "template", "a", CHART, "--values=-", input=json.dumps(values))
    return {(item["kind"], item["metadata"]["name"]): item for item in yaml.safe_load_all(text)}


def pod_of(objects, name):
    return objects["StatefulSet", name]["spec"]["template"]["spec"]


def compose(*names):
    files = [f"--file={DEPLOY / name}" for name in ("compose.yaml", *names)]
    env = {name: value for name, value in os.environ.items() if not name.startswith("LOCKSTEP_")}
    return json.loads(run("docker-compose", *files, "config", "--format=json", env=env))["services"]


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--[a-z][a-z-]*", text))


def test_every_flag_and_variable_is_known_to_its_program():
    programs = ("lockstep-coordinator", "lockstep-worker")
    uses = dict.fromkeys(programs, "")
    for program in programs:
        part = program.removeprefix("lockstep-")
        container = pod_of(render(EVERY_VALUE), f"a-{part}")["containers"][0]
        uses[program] += " ".join([*container["command"], *container["args"], ""])
        uses[program] += (DEPLOY / "systemd" / f"{part}.env").read_text()
    texts = [path.read_text() for path in DEPLOY.rglob("*") if path.is_file()]
    for line in "\n".join(texts).replace("\\\n", " ").splitlines():
        if found := re.search(r"(lockstep-(?:coordinator|worker)) (--.*)", line):
            uses[found[1]] += " " + found[2]
        elif found := re.search(r"(?<![\w/])lockstep ((?:token )?[a-z]+)([^|;`]* --[^|;`]*)", line):
            uses[f"lockstep {found[1]}"] = uses.get(f"lockstep {found[1]}", "") + found[2]
    assert {"lockstep list", "lockstep token create"} <= set(uses)

    general = run(BIN / "lockstep", "--help")
    for command, text in uses.items():
        program, *words = command.split()
        known = run(BIN / program, *words, "--help") + (general if words else "")
        assert flags_in(text) <= flags_in(known), command
    variables = set(re.findall(r"LOCKSTEP_\w+", "\n".join(texts)))
    own = {"LOCKSTEP_IMAGE", "LOCKSTEP_BIND", "LOCKSTEP_SLOTS", "LOCKSTEP_WORKER_FLAGS"}
    own |= {"LOCKSTEP_COORDINATOR_FLAGS", "LOCKSTEP_STORAGE"}
    assert variables - set(re.findall(r"LOCKSTEP_\w+", general)) == own


def test_images_are_of_this_release():
    release = run(BIN / "lockstep", "version").split()[1]
    assert pod_of(render({}), "a-worker")["containers"][0]["image"] == f"lockstep:{release}-cuda"
    assert {service["image"] for service in compose().values()} == {f"lockstep:{release}-cpu"}
    services = compose("compose.cuda.yaml")
    assert {service["image"] for service in services.values()} == {f"lockstep:{release}-cuda"}
    assert services["worker"]["command"][-2:] == ["--device", "cuda"]


def test_the_chart_passes_values_on():
    run("helm", "lint", "--strict", CHART)
    objects = render(EVERY_VALUE)
    assert "Secret" not in {kind for kind, _ in objects}
    pod = pod_of(objects, "a-worker")
    worker = pod["containers"][0]
    assert worker["resources"] == {"limits": {"memory": "900Gi", "nvidia.com/gpu": 8}}
    assert {"name": "NCCL_BUFFSIZE", "value": "4194304"} in worker["env"]
    assert "--data-root=corpora=/data/corpora" in worker["command"]
    assert pod["volumes"][-1]["persistentVolumeClaim"] == {"claimName": "corpora", "readOnly": True}
    coordinator = pod_of(objects, "a-coordinator")["containers"][0]
    assert "--storage=s3://training/lockstep" in coordinator["command"]
    assert {"name": "AWS_ENDPOINT_URL", "value": "https://store.example"} in coordinator["env"]
    assert coordinator["envFrom"] == [{"secretRef": {"name": "bucket"}}]
    assert "bucket" not in json.dumps(pod)
    (secrets,) = [volume["projected"] for volume in pod["volumes"] if "projected" in volume]
    given = [source["secret"] for source in secrets["sources"]]
    keys = {(secret["name"], item["key"]) for secret in given for item in secret["items"]}
    assert keys == {("my-tls", "ca.crt"), ("my-tokens", "worker")}
    # With no clients, only the workers are left.
    (rule,) = objects["NetworkPolicy", "a-coordinator"]["spec"]["ingress"]
    labels = objects["StatefulSet", "a-worker"]["spec"]["template"]["metadata"]["labels"]
    assert rule["from"] == [{"podSelector": {"matchLabels": labels}}]


@pytest.mark.parametrize(
    ("setting", "word"),
    [
        ("worker.replicas=2", "'worker'"),
        ("workers.gpus=2", "'gpus'"),
        ("workers.slots=0", "/workers/slots"),
        ("workers.device=gpu", "/workers/device"),
        ("storage.url=training", "/storage/url"),
        ("storage.region=eu-west-1", "need storage.url"),
        ("coordinator.storage.size=500GB", "/coordinator/storage/size"),
    ],
)
def test_the_chart_refuses_a_wrong_value(setting, word):
    assert word in run("helm", "template", CHART, "--set", setting, code=1)


def test_prometheus_has_what_the_alerts_and_the_dashboard_ask_for(cli):
    make_certificate(cli.folder, "IP:127.0.0.1")
    flags = "--http 127.0.0.1:0 --tls-cert tls.crt --tls-key tls.key --admin-token-file admin.token"
    cli.start_coordinator(flags=flags.split())
    target = cli.pages.removeprefix("https://")
    cli.env["LOCKSTEP_TLS_CA"] = "ca.crt"
    cli.env["LOCKSTEP_TOKEN_FILE"] = "admin.token"
    for role in ("viewer", "worker"):
        secret = cli("token", "create", role, "--role", role).stdout
        (cli.folder / f"{role}.token").write_text(secret)
    cli.start_worker("one", 1, prefix=["env", "LOCKSTEP_TOKEN_FILE=worker.token"])
    cli("teams", "set", "default", "--quota", 1)
    cli.submit(tiny_job(steps=ENDLESS, checkpoint={"every": 20}))
    cli.submit(tiny_job())

    config = (DEPLOY / "prometheus/prometheus.yml").read_text().replace("15s", "200ms")
    config = config.replace("coordinator.example:7412", target)
    (cli.folder / "prometheus.yml").write_text(config)
    shutil.copy(DEPLOY / "prometheus/alerts.yml", cli.folder)
    port = free_port()
    server = cli.start(tool("prometheus"), f"--web.listen-address=127.0.0.1:{port}", **QUIET)
    assert any("Server is ready" in line for line in server.stderr)

    def ask(path, **fields):
        url = f"http://127.0.0.1:{port}/api/v1/{path}?{urllib.parse.urlencode(fields)}"
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as answer:
            return json.load(answer)["data"]

    dashboard = json.loads((DEPLOY / "grafana/dashboard.json").read_text())
    queries = [query["expr"] for panel in dashboard["panels"] for query in panel["targets"]]
    chosen = {"coordinator": target, "team": ".*", "__rate_interval": "1m"}
    queries = [re.sub(r"\$(\w+)", lambda name: chosen[name[1]], query) for query in queries]
    # An alert on a series that does not exist would never fire.
    (group,) = ask("rules")["groups"]
    for rule in group["rules"]:
        selectors = re.findall(r"\b(?:lockstep_\w+|up\b)(?:\{.*?\})?", rule["query"])
        assert selectors, rule["name"]
        queries += selectors
    (cli.folder / "wrong.token").write_text("x" * 40)
    cli("list", "--token-file", "wrong.token", code=3)
    for query in queries:
        print(query)
        wait_for(lambda query=query: ask("query", query=query)["result"], 30)


@pytest.mark.full
def test_promtool_finds_no_fault_in_the_metrics(secured, cli):
    secured.start()
    secured.start_worker("one", 1)
    cli.await_training(cli.submit(tiny_job(steps=ENDLESS)))
    text = secured.fetch("/metrics", secured.user("prometheus", "viewer").token)[1]
    assert "lockstep_run_loss{" in text
    run(tool("promtool"), "check", "metrics", input=text)


@pytest.mark.full
def test_each_alert_fires_when_it_should():
    folder = DEPLOY / "prometheus"
    run(tool("promtool"), "test", "rules", folder / "alerts_test.yml")
    rules = re.findall(r"- alert: (\w+)", (folder / "alerts.yml").read_text())
    tested = re.findall(r"- alertname: (\w+)", (folder / "alerts_test.yml").read_text())
    assert set(rules) == set(tested)


@pytest.fixture(scope="module")
def context():
    """The folder of the CPU archive."""
    return (BUILT / "lockstep.tar.zst").resolve().parent


@pytest.fixture(scope="module")
def images(context):
    with tempfile.TemporaryDirectory() as folder:
        images = Images(Path(folder))
        images.build(DEPLOY / "Dockerfile", context, "cpu")
        yield images
        images("rm", "--all")


@pytest.fixture(scope="module")
def image(images):
    return images.unpack("cpu")


@pytest.mark.full
def test_the_cuda_image_refuses_the_cpu_archive(images, context):
    error = images.build(DEPLOY / "Dockerfile", context, "cuda", code=1)
    assert "DEVICE is cuda, but the archive is for cpu" in error.splitlines()


def name_coordinator(cli, name):
    """Mounts that stand in for the cluster's DNS."""
    (cli.folder / "hosts").write_text(f"127.0.0.1 localhost\n{address(0)} {name}\n")
    return ["--ro-bind", cli.folder / "hosts", "/etc/hosts"]


def assert_stopping_loses_nothing(lockstep, stop_worker):
    """Runs the quickstart, and stops a worker in the middle of a job that never saves by itself."""
    assert "IDENTICAL" in lockstep("run", QUICKSTART, "--set=steps=3")
    changes = ["compare=null", "mesh.shard=4", "min_mesh.shard=4", f"steps={ENDLESS}"]
    job = lockstep("submit", QUICKSTART, *(f"--set={change}" for change in changes)).strip()

    def status():
        return json.loads(lockstep("status", job, "--json"))["runs"][0]

    step = wait_for(lambda: status()["step"], 120, 0.5)
    stop_worker()
    (saved,) = json.loads(lockstep("checkpoints", job, "--json"))["checkpoints"]
    assert saved["step"] == status()["step"] >= step
    assert "ATTEMPT_FAILED" not in lockstep("events", job, "--json")


@pytest.mark.full
def test_the_services_of_compose_train(hosts, cli, image):
    containers = {}
    for host, (name, service) in zip(hosts, compose().items(), strict=False):
        mounts = name_coordinator(cli, "coordinator")
        for target in service["tmpfs"]:
            mounts += ["--perms", "1777", "--tmpfs", target]
        for volume in service["volumes"]:
            folder = cli.folder / volume["source"]
            if not folder.exists():
                run("cp", "--archive", image[0] / volume["target"][1:], folder)
            kind = "--ro-bind" if volume.get("read_only") else "--bind"
            mounts += [kind, folder, volume["target"]]
        started = Container(cli, host, image, service["command"], service["environment"], mounts)
        check = service["healthcheck"]["test"][1:]
        wait_for(lambda started=started, check=check: started.succeeds(*check), pause=0.5)
        containers[name] = started
    coordinator, worker = containers.values()
    assert worker("id", "-u") == "10001\n"
    assert sorted(worker("ls", "/etc/lockstep").split()) == ["ca.crt", "worker.token"]

    def stop_worker():
        assert worker.stop() == 0

    assert_stopping_loses_nothing(lambda *words: coordinator("lockstep", *words), stop_worker)
    assert coordinator.stop() == 0


class Pod:
    """Does a kubelet's work for a pod that the API server has admitted."""

    def __init__(self, cli, hosts, number, image, pod, secrets):
        self.host, self.address = hosts[number], address(number)
        name, security = pod["metadata"]["name"], pod["spec"]["securityContext"]
        (self.spec,) = pod["spec"]["containers"]
        volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
        mounts = name_coordinator(cli, "a-coordinator")
        for mount in self.spec["volumeMounts"]:
            folder = cli.folder / name / mount["name"]
            folder.mkdir(parents=True)
            projected = volumes[mount["name"]].get("projected", {"sources": []})
            for source in projected["sources"]:
                data = secrets[source["secret"]["name"]]["data"]
                for item in source["secret"].get("items", [{"key": k, "path": k} for k in data]):
                    (folder / item["path"]).write_bytes(base64.b64decode(data[item["key"]]))
                    (folder / item["path"]).chmod(projected["defaultMode"])
            run("chgrp", "--recursive", security["fsGroup"], folder)
            folder.chmod(0o2775)
            mounts += ["--ro-bind" if mount.get("readOnly") else "--bind", folder]
            mounts += [mount["mountPath"]]
        fields = {"metadata.name": name, "status.podIP": self.address}
        env = {
            entry["name"]: entry.get("value") or fields[entry["valueFrom"]["fieldRef"]["fieldPath"]]
            for entry in self.spec["env"]
        }
        words = self.spec["command"] + self.spec.get("args", [])
        command = [re.sub(r"\$\((\w+)\)", lambda name: env[name[1]], word) for word in words]
        user = f"{security['runAsUser']}:{security['runAsGroup']}"
        self.container = Container(cli, self.host, image, command, env, mounts, user)

    def passes(self, kind):
        probe = self.spec[kind + "Probe"]
        if "exec" in probe:
            return self.container.succeeds(*probe["exec"]["command"])
        get = probe["httpGet"]
        (port,) = [p["containerPort"] for p in self.spec["ports"] if p["name"] == get["port"]]
        url = f"{get['scheme']}://{self.address}:{port}{get['path']}"
        # A kubelet checks no certificate.
        curl = ["curl", "--insecure", "--noproxy", "*", "-o/dev/null", "-w%{http_code}", url]
        return run(*inside(self.host), *curl, code=None) == "200"


@pytest.mark.full
def test_kubernetes_admits_the_chart_and_its_pods_train(hosts, cli, image):
    cluster = Kubernetes(cli, hosts[0])
    for values in ({}, EVERY_VALUE):
        objects = yaml.safe_dump_all(render(values).values())
        cluster.kubectl("create", "--dry-run=server", "--validate=strict", "-f-", input=objects)
    misspelt = objects.replace("sizeLimit", "sizeLimits")
    assert "sizeLimits" in cluster.kubectl(
        "apply", "--dry-run=server", "-f-", input=misspelt, code=1
    )

    cluster.helm("install", "gpu", CHART)
    cluster.helm(
        "install", "a", CHART, "--set=workers.device=cpu,workers.slots=2,workers.replicas=2"
    )
    secrets = cluster.get("secrets")
    cluster.helm("upgrade", "a", CHART, "--reuse-values", "--set=workers.shmSize=1Gi")
    for name in ("a-tls", "a-tokens"):
        assert cluster.get("secrets")[name]["data"] == secrets[name]["data"]
    assert secrets["a-tokens"]["data"] != secrets["gpu-tokens"]["data"]
    wait_for(lambda: len(cluster.get("pods")) == 8, pause=1)
    assert "state-a-coordinator-0" in cluster.get("persistentvolumeclaims")
    selector = cluster.get("services")["a-coordinator"]["spec"]["selector"]
    labels = ",".join(map("=".join, selector.items()))
    assert list(cluster.get("pods", "--selector", labels)) == ["a-coordinator-0"]

    pods = cluster.get("pods")
    workers = [Pod(cli, hosts, n + 1, image, pods[f"a-worker-{n}"], secrets) for n in range(2)]
    wait_for(lambda: all(worker.passes("startup") for worker in workers), pause=0.5)
    assert workers[0].passes("liveness")
    assert not workers[0].passes("readiness")
    coordinator = Pod(cli, hosts, 0, image, pods["a-coordinator-0"], secrets)
    for kind in ("startup", "liveness", "readiness"):
        wait_for(lambda k=kind: all(pod.passes(k) for pod in [coordinator, *workers]), pause=0.5)
    coordinator.container("lockstep", "doctor")

    def stop_worker():
        assert workers[1].container.stop() == 0

    assert_stopping_loses_nothing(lambda *w: coordinator.container("lockstep", *w), stop_worker)


@pytest.fixture
def cgroup():
    """A new control group of version 2."""
    root = run("findmnt", "--types=cgroup2", "--first-only", "--noheadings", "--output=TARGET")
    group = Path(root.strip()) / f"lockstep-{os.getpid()}"
    group.mkdir()
    yield group
    wait_for(lambda: "populated 0" in (group / "cgroup.events").read_text())
    for folder, _, _ in os.walk(group, topdown=False):
        os.rmdir(folder)


@pytest.mark.full
def test_systemd_verifies_the_units_and_they_train(cgroup, hosts, cli, images):
    root, config = images.unpack("cpu", "systemd")
    for pattern, folder in {"*.service": "systemd/system", "*.conf": "sysusers.d"}.items():
        run("install", "-Dm644", "-t", root / "etc" / folder, *DEPLOY.glob("systemd/" + pattern))
    settings = root / "etc/lockstep"
    run("install", "-m644", "-t", settings, *DEPLOY.glob("systemd/*.env"))
    run("sed", "-i", "s/--device cuda /--device cpu --slots 4 /", settings / "worker.env")
    make_certificate(settings, "DNS:coordinator.example")
    (root / "etc/hostname").write_text("node\n")
    run("chroot", root, "systemd-sysusers")
    run("chroot", root, "chown", "lockstep-coordinator", "/etc/lockstep/tls.key")

    mounts = name_coordinator(cli, "coordinator.example")
    mounts += ["--bind", cgroup, "/sys/fs/cgroup"]
    mounts += ["--tmpfs", "/run", "--perms", "1777", "--tmpfs", "/tmp"]
    mounts += ["--bind", root / "var", "/var", "--bind", settings, "/etc/lockstep"]
    for capability in ("MODULE", "TIME", "RAWIO"):
        mounts += ["--cap-drop", "CAP_SYS_" + capability]
    joining = ["sh", "-c", 'echo $$ >"$0/cgroup.procs" && exec "$@"', cgroup]
    command = ["/lib/systemd/systemd", "--unit=basic.target"]
    env = {"container": "bwrap"}
    host = Container(cli, hosts[0], (root, config), command, env, mounts, "0:0", joining)
    wait_for(lambda: host.succeeds("systemctl", "is-active", "basic.target"), pause=0.5)
    units = ["lockstep-coordinator.service", "lockstep-worker.service"]
    # systemd-analyze only warns of an unknown setting, so its output must be empty.
    assert host("sh", "-c", 'systemd-analyze verify "$@" 2>&1', "sh", *units) == ""
    host("systemd-analyze", "security", "--threshold=25", *units)

    state = "/var/lib/lockstep-coordinator"
    host("systemctl", "start", units[0])
    install = ["install", "-m600", "-o", "lockstep-worker", f"{state}/worker.token"]
    wait_for(lambda: host.succeeds(*install, "/etc/lockstep"), pause=0.5)
    host("systemctl", "start", units[1])
    flags = ["--coordinator=coordinator.example:7411", "--tls-ca=/etc/lockstep/ca.crt"]

    def lockstep(*words):
        return host("lockstep", *flags, f"--token-file={state}/admin.token", *words)

    def show(name):
        return host("systemctl", "show", "--value", f"--property={name}", units[1]).strip()

    try:
        wait_for(lambda: "node" in lockstep("workers"), pause=0.5)
        assert_stopping_loses_nothing(lockstep, lambda: host("systemctl", "stop", units[1]))
        assert show("Result") == "success"
        host("systemctl", "start", units[1])
        host("systemctl", "kill", "--kill-whom=main", "--signal=KILL", units[1])
        wait_for(lambda: show("NRestarts") == "1" and show("SubState") == "running", pause=0.5)
    finally:
        print(host("journalctl", "--unit=lockstep-*"))


@pytest.fixture
def slurm(hosts, cli):
    cli.env["PATH"] = f"{BIN}:{cli.env['PATH']}"
    # The path of a socket must be short, and munge wants all of it open to others.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o755)
        cluster = Slurm(cli, hosts, Path(folder))
        yield cluster
        cluster("scancel", "--user=root")
        wait_for(lambda: not cluster("squeue", "--noheader"), 120, 1)
        for log in cli.folder.glob("slurm-*.out"):
            print(log.read_text())
        cli.stop()


def sbatch(slurm, *arguments, options=()):
    script = DEPLOY / "slurm/train.sh"
    return slurm("sbatch", "--parsable", "--nodes=2", *options, script, *arguments)


@pytest.mark.full
def test_slurm_requeues_a_job_that_then_ends_with_the_same_bytes(cli, slurm):
    job = tiny_job(steps=1500, mesh={"shard": 2}, min_mesh={"shard": 2})
    number = sbatch(slurm, cli.write(job), "work")
    log = cli.folder / f"slurm-{number}.out"
    wait_for(lambda: log.exists() and re.search(r"loss \d", log.read_text()), 120)
    # Slurm sends the same signal when the time runs out.
    slurm("scancel", "--batch", "--signal=USR1", number)
    assert slurm.await_end(number) == "0:0"
    assert slurm.job(number)["Restarts"] == "1"
    work = cli.folder / "work"
    left = {"checkpoints", "coordinator", "job-id", "out", "report.html"}
    assert {path.name for path in work.iterdir()} == left
    assert len(list(work.glob("checkpoints/*/a-*.1500/*"))) >= 2
    assert slurm.job(number)["NumCPUs"] == "4"
    cli.run(job | {"mesh": None, "min_mesh": None, "cut": {"data": 2}})
    weights = "out/model.safetensors"
    assert (work / weights).read_bytes() == (cli.folder / weights).read_bytes()
    assert read_metrics(work / "out")["loss"] == read_metrics(cli.folder / "out")["loss"]

    # The second allocation went on from the step at which the first had stopped.
    (cli.folder / "coordinator").symlink_to(work / "coordinator")
    cli.start_coordinator()
    events = cli.json("events", (work / "job-id").read_text().strip())["events"]
    kinds = [event["kind"] for event in events]
    assert (kinds.count("ATTEMPT_STARTED"), kinds.count("CHECKPOINT_SAVED")) == (2, 2), events
    assert "ATTEMPT_FAILED" not in kinds


@pytest.mark.full
def test_slurm_warns_each_allocation_before_its_time_limit(cli, slurm):
    number = sbatch(slurm, cli.write(tiny_job(steps=ENDLESS)), "work", options=["--time=6"])
    wait_for(lambda: slurm.job(number)["Restarts"] == "2", 300, 2)
    assert "restarted on" in (cli.folder / f"slurm-{number}.out").read_text()


@pytest.mark.full
def test_slurm_gets_its_nodes_back_from_a_job_that_cannot_run(cli, slurm):
    assert slurm.await_end(sbatch(slurm, cli.write(tiny_job(stepz=1)), "work")) == "2:0"
    cli.env["LOCKSTEP_WORKER_FLAGS"] = "--slots none"
    assert slurm.await_end(sbatch(slurm, cli.write(tiny_job()), "work")) == "3:0"
    del cli.env["LOCKSTEP_WORKER_FLAGS"]
    number = sbatch(slurm, "job.yaml", "work", "--set", "mesh.shard=3")
    assert slurm.await_end(number) == "3:0"
    assert "does not start on these nodes" in (cli.folder / f"slurm-{number}.out").read_text()
    assert not list(cli.folder.glob("work/secrets*"))
