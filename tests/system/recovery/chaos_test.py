"""Random faults, after which every job must have the bytes of an undisturbed run."""

import collections
import contextlib
import json
import os
import random
import signal
import subprocess
import time
from pathlib import Path

import pytest
from harness import QUIET, wait_for
from undisturbed import assert_undisturbed, endless_job

LEASE, STEPS = 2, 120
SLOTS = {"one": 2, "two": 2}
MESHES = [{"shard": 3}, {"replicate": 2}, {"pipeline": 2, "shard": 2}, {"shard": 2}]


class Chaos:
    """A coordinator and two workers, on loopback or with a network namespace each."""

    def __init__(self, cli, seed, hosts=None):
        self.cli, self.random, self.hosts = cli, random.Random(seed), hosts
        self.faults = collections.Counter()
        self.watchers = []
        if hosts:
            cli.prefix = ["ip", "netns", "exec", hosts[0]]
        self.options = {"flags": ("--lease", LEASE, "--insecure")}
        self.coordinator = cli.start_coordinator(
            "10.77.0.1" if hosts else "127.0.0.1", **self.options
        )
        self.workers = {name: self.start_worker(name) for name in SLOTS}

    def start_worker(self, name):
        host = self.hosts and ["ip", "netns", "exec", self.hosts[1 + list(SLOTS).index(name)]]
        return self.cli.start_worker(name, SLOTS[name], prefix=host, waits=False)

    def linger(self):
        """Waits, sometimes for less than the lease and sometimes for more."""
        time.sleep(self.random.choice([0.1, 0.4, 1.4]) * LEASE)

    def ranks(self):
        """Returns the ranks that train. The same program also lists devices and checks jobs."""
        pids = self.cli.processes("lockstep-rank")
        return [pid for pid in pids if Path(f"/proc/{pid}/cmdline").read_text().endswith("train\0")]

    def any_rank(self):
        ranks = self.ranks()
        return self.random.choice(ranks) if ranks else None

    def stop_for_a_while(self, pid):
        os.kill(pid, signal.SIGSTOP)
        self.linger()
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)

    # Each of the faults below returns whether there was a process or a file to strike.

    def kill_rank(self):
        pid = self.any_rank()
        return pid and not os.kill(pid, signal.SIGKILL)

    def stop_rank(self):
        pid = self.any_rank()
        return pid and not self.stop_for_a_while(pid)

    def end_worker(self, number):
        name = self.random.choice(list(SLOTS))
        self.workers[name].send_signal(number)
        self.workers[name].wait(60)
        self.linger()
        self.workers[name] = self.start_worker(name)
        return True

    def kill_worker(self):
        return self.end_worker(signal.SIGKILL)

    def drain_worker(self):
        return self.end_worker(signal.SIGTERM)

    def stop_worker(self):
        return not self.stop_for_a_while(self.random.choice(list(self.workers.values())).pid)

    def kill_coordinator(self):
        self.coordinator.kill()
        self.coordinator.wait()
        self.linger()
        self.coordinator = self.cli.restart_coordinator(**self.options)
        return True

    def stop_coordinator(self):
        return not self.stop_for_a_while(self.coordinator.pid)

    def damage_shard(self):
        """Damage shows only if the checkpoint is needed, so this also kills the ranks."""
        ranks = self.ranks()
        for pid in ranks:
            os.kill(pid, signal.SIGSTOP)
        time.sleep(0.2)
        # A finished job has no attempt that could make its last checkpoint again.
        sealed = (self.cli.folder / "coordinator/shards").glob("a-*.*")
        folders = [folder for folder in sealed if folder.suffix != f".{STEPS}"]
        with self.killing(ranks):
            if not ranks or not folders:
                return False
            path = self.random.choice(sorted(max(folders, key=os.path.getmtime).iterdir()))
            content = bytearray(path.read_bytes())
            content[self.random.randrange(len(content))] ^= 4
            path.write_bytes(self.random.choice([content, content[:-9]]))
            return True

    @contextlib.contextmanager
    def killing(self, pids):
        try:
            yield
        finally:
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)

    def set_ports(self, ports, *setting):
        for port in ports:
            command = ["bridge", "-n", self.hosts[0], "link", "set", "dev", f"port{port}", *setting]
            subprocess.run(command, check=True)

    def cut_off_worker(self):
        ports = [self.random.choice([1, 2])]
        self.set_ports(ports, "state", "0")
        self.linger()
        self.set_ports(ports, "state", "3")
        return True

    def part_workers(self):
        """Cuts the workers off from each other, but not from the coordinator."""
        self.set_ports([1, 2], "isolated", "on")
        self.linger()
        self.set_ports([1, 2], "isolated", "off")
        return True

    def strike(self, faults):
        """Takes all kinds of fault in turn, in a random order."""
        kinds = [
            self.kill_rank,
            self.stop_rank,
            self.kill_worker,
            self.drain_worker,
            self.stop_worker,
        ]
        kinds += [self.kill_coordinator, self.stop_coordinator, self.damage_shard]
        kinds += [self.cut_off_worker, self.part_workers] if self.hosts else []
        while self.faults.total() < faults:
            wait_for(lambda: self.keep_busy() or self.cli.processes("lockstep-rank"))
            fault = min(kinds, key=lambda kind: (self.faults[kind.__name__], self.random.random()))
            time.sleep(self.random.random())
            with contextlib.suppress(ProcessLookupError, FileNotFoundError):
                self.faults[fault.__name__] += bool(fault())

    def keep_busy(self):
        for name, worker in self.cli.workers().items():
            if "quarantined_slots" in worker:
                self.cli.start("lockstep", "workers", "uncordon", name, **QUIET).communicate()
        jobs = self.cli.json("list").get("jobs", [])
        for _ in range(2 - sum(job["state"] in ("QUEUED", "RUNNING") for job in jobs)):
            job = endless_job(steps=STEPS, mesh=self.random.choice(MESHES), max_attempts=1000)
            job_id = self.cli.submit(job | {"step_timeout": LEASE, "checkpoint": {"every": 7}})
            self.watchers.append(self.cli.start("lockstep", "watch", job_id, "--json", **QUIET))
            # Only a client that has reached the coordinator waits for it to come back.
            assert self.watchers[-1].stderr.readline()


def run_chaos(cli, faults, seed, hosts=None):
    chaos = Chaos(cli, seed, hosts)
    chaos.strike(faults)
    wait_for(lambda: len(cli.workers()) == len(SLOTS))
    for name in SLOTS:
        cli("workers", "uncordon", name)
    kinds = collections.Counter()
    for watcher in chaos.watchers:
        out, err = watcher.communicate(timeout=300)
        assert watcher.returncode == 0, out + err
        job = json.loads(out)
        assert_undisturbed(cli, job)
        kinds.update(event["kind"] for event in cli.json("events", job["id"])["events"])
        cli("delete", job["id"])
    print(f"{len(chaos.watchers)} jobs; {dict(chaos.faults)}; {dict(kinds)}")
    assert kinds["JOB_ENDED"] == len(chaos.watchers)
    assert kinds["ATTEMPT_STARTED"] >= len(chaos.watchers) + faults // 4

    assert cli.processes("lockstep-rank") == []
    for folder in ("coordinator/shards", "coordinator/files", "one/attempts", "two/attempts"):
        assert list((cli.folder / folder).glob("*")) == []
    assert list(cli.folder.glob("**/.partial-*")) == []
    for daemon in (*chaos.workers.values(), chaos.coordinator):
        daemon.terminate()
        assert daemon.wait(30) == 0
    assert cli.processes() == []


def test_one_fault_of_each_kind(cli):
    run_chaos(cli, faults=8, seed=1)


@pytest.mark.full
def test_a_hundred_faults_on_loopback(cli):
    run_chaos(cli, faults=104, seed=2)


@pytest.mark.full
def test_a_hundred_faults_in_network_namespaces(cli, hosts):
    run_chaos(cli, faults=100, seed=3, hosts=hosts)
