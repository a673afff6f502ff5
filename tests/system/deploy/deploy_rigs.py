"""Real Kubernetes, Slurm and containers for deploy_test.py, in the namespaces of `hosts`."""

import json
import os
import secrets
import shutil
import signal
import subprocess
from pathlib import Path

from harness import wait_for


def run(*command, code=0, **options):
    """Returns what the program printed: its errors if it is to fail. A code of None allows any."""
    command = list(map(str, command))
    result = subprocess.run(command, capture_output=True, text=True, timeout=900, **options)
    assert code in (None, result.returncode), result.stdout + result.stderr
    return result.stderr if code else result.stdout


def tool(name):
    """Returns the path of a program, which may lie in the sbin beside a folder of PATH."""
    folders = [Path(folder) / below for folder in os.get_exec_path() for below in ("", "../sbin")]
    found = shutil.which(name, path=os.pathsep.join(map(str, folders)))
    assert found, f"{name} is missing; .ci/full installs it"
    return found


def inside(host):
    return ["nsenter", f"--net=/run/netns/{host}"]


def address(number):
    return f"10.77.0.{number + 1}"


def start(cli, host, program, *arguments):
    return cli.start(tool(program), *arguments, prefix=inside(host))


def make_certificate(folder, *names):
    """Writes tls.key and the self-signed tls.crt, with a copy of that as ca.crt."""
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    files = ["-keyout", "tls.key", "-out", "tls.crt"]
    run(*command.split(), "-addext", "subjectAltName=" + ",".join(names), *files, cwd=folder)
    shutil.copy(folder / "tls.crt", folder / "ca.crt")


class Images:
    """Buildah with a store of its own. A minimal Debian stands in for the registry's image."""

    def __init__(self, folder):
        self.buildah = [tool("buildah"), "--storage-driver=overlay"]
        self.buildah += ["--storage-opt=overlay.skip_mount_home=true"]
        self.buildah += ["--root", folder / "store", "--runroot", folder / "run"]
        run(tool("debootstrap"), "--variant=minbase", "bookworm", folder / "debian")
        container = self("from", "scratch")
        self("add", container, folder / "debian", "/")
        self("config", "--env=PATH=/usr/sbin:/usr/bin", container)
        self("commit", "--rm", container, "base")

    def __call__(self, *arguments, **options):
        return run(*self.buildah, *arguments, **options).strip()

    def build(self, dockerfile, context, device, code=0):
        flags = ["--build-arg=BASE=localhost/base", f"--build-arg=DEVICE={device}", "-t", device]
        flags += ["--isolation=chroot", "--pull-never", "--layers", "-f", dockerfile]
        return self("build", *flags, context, code=code)

    def unpack(self, name, *packages):
        """Returns a copy of the image's files, with further packages, and its configuration."""
        container = self("from", "--pull-never", name)
        if packages:
            script = 'apt-get update && apt-get install --yes --no-install-recommends "$@"'
            flags = ["--isolation=chroot", "--user=0"]
            self("run", *flags, container, "sh", "-c", script, "sh", *packages)
        config = json.loads(self("inspect", container))["OCIv1"]["config"]
        return Path(self("mount", container)), config


class Container:
    """A command as process 1 on an image's read-only files. `mounts` are options of bwrap."""

    def __init__(self, cli, host, image, command, env, mounts, user=None, prefix=()):
        self.root, config = image
        self.user = (user or config["User"]).split(":")
        variables = [*config["Env"], f"MARK={cli.folder}", *map("=".join, env.items())]
        self.env = ["env", "--ignore-environment", *variables]
        self.process = cli.start(
            tool("bwrap"),
            *["--unshare-pid", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup", "--as-pid-1"],
            *["--bind", self.root, "/", "--proc", "/proc", "--dev", "/dev"],
            *["--ro-bind", "/sys", "/sys", "--chdir", config["WorkingDir"]],
            *mounts,
            *["--remount-ro", "/", "/usr/bin/setpriv", "--clear-groups"],
            *["--reuid", self.user[0], "--regid", self.user[1], *self.env, *command],
            prefix=[*prefix, *inside(host)],
        )
        children = Path(f"/proc/{self.process.pid}/task/{self.process.pid}/children")
        self.pid = wait_for(lambda: self._main_process(children))
        # Under another user, the command would outlive bwrap.
        cli.started.append(self)

    def _main_process(self, children):
        assert self.process.poll() is None, "the container has ended"
        for pid in children.read_text().split():
            if Path(f"/proc/{pid}/comm").read_text().strip() not in ("bwrap", "setpriv"):
                return int(pid)
        return None

    def _entering(self, command):
        spaces = ["--mount", "--pid", "--net", "--uts", "--cgroup", "--root", "--wd"]
        user = ["--setuid", self.user[0], "--setgid", self.user[1]]
        return ["nsenter", f"--target={self.pid}", *spaces, *user, *self.env, *command]

    def __call__(self, *command, code=0):
        return run(*self._entering(command), code=code)

    def succeeds(self, *command):
        assert self.process.poll() is None, "the container has ended"
        return subprocess.run(self._entering(command), capture_output=True).returncode == 0

    def stop(self):
        os.kill(self.pid, signal.SIGTERM)
        return self.wait()

    def kill(self):
        if self.process.poll() is None:
            os.kill(self.pid, signal.SIGKILL)

    def wait(self):
        return self.process.wait(60)


class Kubernetes:
    """An API server that enforces the restricted Pod Security Standard, and its controllers."""

    def __init__(self, cli, host):
        self.prefix = [*inside(host), "env", f"HOME={cli.folder}", f"KUBECONFIG={cli.folder}/kube"]
        token = secrets.token_hex()
        (cli.folder / "users.csv").write_text(f"{token},admin,1,system:masters\n")
        make_certificate(cli.folder, "IP:127.0.0.1")
        start(cli, host, "etcd", "--data-dir=etcd", "--logger=zap", "--log-level=error")
        flags = f"""--etcd-servers=http://127.0.0.1:2379 --advertise-address={address(0)}
            --bind-address=127.0.0.1 --tls-cert-file=tls.crt --tls-private-key-file=tls.key
            --token-auth-file=users.csv --service-cluster-ip-range=10.96.0.0/24
            --service-account-issuer=https://test --service-account-key-file=tls.crt
            --service-account-signing-key-file=tls.key"""
        start(cli, host, "kube-apiserver", *flags.split())
        server = ["--server=https://127.0.0.1:6443", f"--certificate-authority={cli.folder}/ca.crt"]
        self.kubectl("config", "set-cluster", "test", *server)
        self.kubectl("config", "set-credentials", "admin", f"--token={token}")
        context = ["--cluster=test", "--user=admin", "--namespace=training"]
        self.kubectl("config", "set-context", "test", *context)
        self.kubectl("config", "use-context", "test")
        wait_for(lambda: self.kubectl("get", "--raw=/readyz", code=None) == "ok", 180, 1)
        flags = ["--kubeconfig=kube", "--leader-elect=false", "--secure-port=0"]
        flags += ["--controllers=statefulset,serviceaccount"]
        start(cli, host, "kube-controller-manager", *flags)
        self.kubectl("create", "namespace", "training")
        self.kubectl("label", "namespace/training", "pod-security.kubernetes.io/enforce=restricted")

    def kubectl(self, *arguments, **options):
        return run(*self.prefix, tool("kubectl"), *arguments, **options)

    def helm(self, *arguments):
        return run(*self.prefix, "helm", *arguments)

    def get(self, kind, *flags):
        items = json.loads(self.kubectl("get", kind, *flags, "--output=json"))["items"]
        return {item["metadata"]["name"]: item for item in items}


class Slurm:
    """The controller on the first host, and a node on each of the others."""

    def __init__(self, cli, hosts, folder):
        self.cli = cli
        self.prefix = inside(hosts[0])
        nodes = {f"node{number}": number for number in range(1, len(hosts))}
        settings = f"""ClusterName=test SlurmUser=root SlurmctldHost=head({address(0)})
            AuthInfo=socket={folder}/munge,cred_expire=5
            StateSaveLocation={folder} SlurmdSpoolDir={folder}/%n
            SlurmctldPidFile={folder}/head.pid SlurmdPidFile={folder}/%n.pid MailProg=/bin/true
            ProctrackType=proctrack/linuxproc SlurmdParameters=config_overrides
            SchedulerParameters=batch_sched_delay=0,sched_interval=1""".split()
        settings += [f"NodeName={name} NodeAddr={address(n)} CPUs=2" for name, n in nodes.items()]
        settings += ["PartitionName=all Nodes=ALL Default=YES"]
        (folder / "slurm.conf").write_text("\n".join(settings) + "\n")
        cli.env["SLURM_CONF"] = str(folder / "slurm.conf")
        run(tool("mungekey"), f"--keyfile={folder}/key")
        files = [f"--{name}-file={folder}/{name}" for name in ("key", "pid", "seed")]
        start(cli, hosts[0], "munged", "--foreground", f"--socket={folder}/munge", *files)
        wait_for((folder / "munge").exists)
        named = ["--uts", "sh", "-c", 'hostname "$0" && exec "$@"']
        start(cli, hosts[0], "unshare", *named, "head", tool("slurmctld"), "-D")
        for name, number in nodes.items():
            (folder / name).mkdir()
            start(cli, hosts[number], "unshare", *named, name, tool("slurmd"), "-D", "-N", name)
        wait_for(lambda: self("sinfo", "-Nho", "%T", code=None).split() == ["idle"] * len(nodes))

    def __call__(self, program, *arguments, code=0):
        command = [*self.prefix, tool(program), *arguments]
        return run(*command, code=code, cwd=self.cli.folder, env=self.cli.env).strip()

    def job(self, number):
        fields = self("scontrol", "show", "job", number).split()
        return dict(field.split("=", 1) for field in fields if "=" in field)

    def await_end(self, number):
        """Returns the script's exit code."""
        wait_for(lambda: self.job(number)["JobState"] in ("COMPLETED", "FAILED"), 400, 1)
        return self.job(number)["ExitCode"]
