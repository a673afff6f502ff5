"""What an operator unpacks, and the first things that they do with it."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from completion import all_commands, completions
from harness import BIN, BUILT, QUIET, ROOT, tiny_job


def unpack(archive, folder):
    subprocess.run(
        ["tar", "--extract", "--zstd", "--file", BUILT / archive, "-C", folder], check=True
    )


def without_the_environment(*folders):
    """A prefix under which a program finds none of the environment's libraries or variables."""
    # Bazel's sandboxes lie in the environment too.
    hidden = (f"{sys.prefix}/lib", *folders)
    hide = "".join(f"mount -t tmpfs none {folder} && " for folder in hidden)
    variables = 'PATH=/usr/bin:/bin MARK="$MARK" LOCKSTEP_STATE_DIR="$LOCKSTEP_STATE_DIR"'
    script = f'{hide}exec env -i {variables} "$@"'
    return ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"]


def test_the_programs_need_nothing_outside_their_folder_but_the_c_library():
    found = subprocess.run(["ldd", *BIN.iterdir()], text=True, check=True, **QUIET).stdout
    outside = {
        name for name, path in re.findall(r"(\S+) => (\S+)", found) if "/bin/../lib/" not in path
    }
    assert {re.sub(r"\.so.*", "", name) for name in outside} <= {
        "libc",
        "libm",
        "libdl",
        "librt",
        "libpthread",
        "libresolv",
        "libutil",
    }
    assert "libtorch_cpu.so" in found
    assert len(re.findall(r"libg?omp\S* =>", found)) == 1


@pytest.mark.full
def test_the_archive_runs_the_quickstart_anywhere(cli):
    (cli.folder / "any where").mkdir()
    unpack("lockstep.tar.zst", cli.folder / "any where")
    home = cli.folder / "any where/lockstep"
    cli.programs, cli.prefix = home / "bin", without_the_environment(ROOT)
    assert cli.json("run", home / "examples/quickstart.yaml")["verdict"] == "IDENTICAL"
    # These jobs need oneDNN's convolutions, and MKL's kernels for other processors.
    assert cli.json("run", home / "examples/tiny-fp32-sync.yaml")["verdict"] == "IDENTICAL"
    for instructions in ("SSE4_2", "AVX2"):
        cli.prefix = [
            *without_the_environment(ROOT),
            "env",
            f"MKL_ENABLE_INSTRUCTIONS={instructions}",
        ]
        cli.run(tiny_job())
    assert "FAIL" not in cli("doctor").stdout


@pytest.mark.full
def test_a_fresh_clone_runs_the_readmes_command(tmp_path):
    subprocess.run(["git", "clone", "--quiet", ROOT.as_uri(), tmp_path / "clone"], check=True)
    command = re.search(r"^\./bazelw run [^#]*", (ROOT / "README.md").read_text(), re.M)[0]
    script = f"{command}; status=$?; ./bazelw clean --expunge; exit $status"
    variables = {
        "PATH": os.path.dirname(shutil.which("micromamba")) + ":/usr/bin:/bin",
        "LOCKSTEP_STATE_DIR": str(tmp_path / "state"),
    }
    result = subprocess.run(
        script, shell=True, cwd=tmp_path / "clone", env=os.environ | variables, text=True, **QUIET
    )
    assert result.stdout.endswith("SUCCEEDED: IDENTICAL\n"), result.stderr


def test_the_client_alone_has_no_libtorch_and_has_a_worker_check_its_jobs(cli):
    planned = cli("plan", cli.write(tiny_job())).stdout
    cli.start_coordinator()
    unpack("lockstep-client.tar.zst", cli.folder)
    assert not list(cli.folder.glob("lockstep-client/lib/*torch*"))
    assert os.listdir(cli.folder / "lockstep-client/bin") == ["lockstep"]

    def alone(*arguments, code=0):
        program = [*without_the_environment(), cli.folder / "lockstep-client/bin/lockstep"]
        result = subprocess.run(
            [*program, *arguments], cwd=cli.folder, env=cli.env, text=True, timeout=120, **QUIET
        )
        assert result.returncode == code, result.stderr
        return result

    remote = "job.yaml", "--coordinator", cli.address
    assert "LOCKSTEP_COORDINATOR" in alone("doctor", code=3).stdout
    assert "without --coordinator" in alone("run", "job.yaml", code=3).stderr
    assert "no worker is connected" in alone("plan", *remote, code=2).stderr
    assert "will fail it as it starts" in alone("submit", *remote).stderr
    cli.start_worker("one", 1)
    assert alone("plan", *remote).stdout == planned
    assert (
        "takes 0 to 49"
        in alone("run", *remote, "--set", "model.llama.vocab_size=50", code=2).stderr
    )
    assert "SUCCEEDED" in alone("run", *remote, "--out", "out").stdout
    assert len(cli.json("list")["jobs"]) == 2


def test_completion_finds_every_command_and_each_has_help(cli):
    assert completions("lockstep wo") == ["workers"]
    assert completions("lockstep --state-dir run workers --json un") == ["uncordon"]
    assert completions("lockstep gc --d") == ["--dry-run"]
    assert completions("lockstep run ") == completions("lockstep --tls-ca r") == []
    commands = all_commands()
    assert "token revoke" in commands
    for command in commands:
        assert f"lockstep {command} " in cli(*command.split(), "--help").stdout
    for program in BIN.iterdir():
        assert cli.start(program, "--help", **QUIET).communicate()[0]
        assert cli.started[-1].returncode == 0
        assert (
            cli.start(program, "--version", **QUIET).communicate()[0].strip()
            == cli.json("version")["version"]
        )


def findings(cli, *flags, code=0):
    return {
        (check["subject"], check["result"]): check["text"]
        for check in cli.json("doctor", *flags, code=code)["checks"]
    }


def test_the_doctor_trains_across_the_workers(secured, cli):
    assert findings(cli)["reach", "ok"].startswith("2 ranks on local-")
    secured.start()
    assert findings(cli, code=3)["workers", "fail"] == "none is connected"
    secured.start_worker("one", 2)
    secured.start_worker("two", 2)
    found = findings(cli)
    assert found["reach", "ok"] == "2 ranks on one (127.0.0.1), two (127.0.0.1) trained over Gloo"
    assert ("certificate", "ok") in found
    assert cli.json("list") == {}
    cli.env["LOCKSTEP_TOKEN"] = "x" * 32
    assert "unknown" in findings(cli, code=3)["coordinator", "fail"]


@pytest.mark.full
def test_a_team_works_over_tls_across_hosts_and_the_doctor_finds_a_cut_wire(secured, cli, hosts):
    def on(number):
        return ["ip", "netns", "exec", hosts[number]]

    cli.prefix = on(0)
    secured.start(host="10.77.0.1", port=7411)
    for number in (1, 2):
        secured.start_worker(f"node{number}", 2, "--interface", "wire", prefix=on(number))
    assert "node1 (10.77.0.2), node2 (10.77.0.3) trained" in findings(cli)["reach", "ok"]
    ann = secured.user("ann", team="a")
    meshes = [{"mesh": {"shard": 3}}, {"mesh": {"replicate": 4}}]
    assert ann.run(tiny_job(compare={"candidates": meshes}))["verdict"] == "IDENTICAL"

    subprocess.run([*on(1), "ip", "route", "add", "blackhole", "10.77.0.3"], check=True)
    assert "did not train" in findings(cli, "--timeout", "15s", code=3)["reach", "fail"]
    assert cli.processes("lockstep-rank") == []
