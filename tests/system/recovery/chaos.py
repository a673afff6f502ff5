"""A cluster that is kept busy, and the faults that strike it."""

import collections
import contextlib
import os
import random
import signal
import subprocess
import time
from pathlib import Path

from botocore.exceptions import ClientError
from harness import QUIET, flip_bit, wait_for
from undisturbed import endless_job

LEASE = 2
DIGEST = "?" * 64
SLOTS = {"one": 2, "two": 2}
MESHES = [{"shard": 3}, {"replicate": 2}, {"pipeline": 2, "shard": 2}, {"shard": 2}]


class Chaos:
    """A coordinator and two workers, on loopback or with a network namespace each.

    Their files lie in the coordinator's folder, unless an ObjectStore is given as `store`.
    """

    def __init__(self, cli, seed, steps, hosts=None, store=None):
        self.cli, self.random, self.hosts = cli, random.Random(seed), hosts
        self.faults = collections.Counter()
        self.steps, self.store = steps, store
        # The command that follows each job, and how many jobs were resumed.
        self.watchers, self.resumes = {}, 0
        # The exports and backups, by their folders, and those of them that are frozen.
        self.readers, self.stalled = {}, []
        if hosts:
            cli.prefix = ["ip", "netns", "exec", hosts[0]]
        flags = ("--lease", LEASE, "--upload-grace", "30s", "--insecure")
        self.options = store.options(*flags) if store else {"flags": flags}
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
        with self.killing(ranks):
            # A finished job has no attempt that could make its last checkpoint again.
            shards = [shard for shard in self.stored("shards") if f".{self.steps}/" not in shard]
            if not ranks or not shards:
                return False
            self.damage(self.random.choice(shards[-3:]))
            return True

    def stored(self, kind):
        """Returns the keys or paths of the sealed "shards" or the "files", the newest last."""
        if self.store:
            return self.store.keys(f"/{kind}/")
        pattern = "shards/a-*.*/*" if kind == "shards" else "files/" + DIGEST
        return sorted(
            map(str, self.cli.folder.glob("coordinator/" + pattern)), key=os.path.getmtime
        )

    def damage(self, name):
        content = bytearray(self.store.read(name) if self.store else Path(name).read_bytes())
        content[self.random.randrange(len(content))] ^= 4
        content = self.random.choice([content, content[:-9]])
        if self.store:
            self.store.write(name, content)
        else:
            with open(name, "r+b") as file:
                file.write(content)
                file.truncate()

    def damage_cache(self):
        """Flips a bit in a cached input or in its record, whether or not a rank has it open."""
        paths = sorted(self.cli.folder.glob(f"*/cache/**/{DIGEST}"))
        if paths:
            path = self.random.choice(paths)
            flip_bit(path, self.random.randrange(path.stat().st_size))
        return bool(paths)

    def damage_input(self):
        """Damage shows only if the input is fetched, so this also empties the caches."""
        inputs = self.stored("files")
        if not inputs:
            return False
        self.damage(inputs[-1])
        for path in self.cli.folder.glob(f"*/cache/{DIGEST}"):
            path.unlink()
        with self.killing(self.ranks()):
            return True

    def preempt(self):
        unfinished = self.cli.json("list", "--state", "queued,running").get("jobs", [])
        priority = 1 + max((job["spec"].get("priority", 0) for job in unfinished), default=0)
        return len(unfinished) < 4 and self.submit(priority=priority, mesh={"shard": 3})

    def stall_reader(self):
        """Freezes an export or a backup at a random moment, until the next fault is over."""
        jobs = self.cli.json("list").get("jobs", [])
        saved = [job["id"] for job in jobs if job["runs"][0].get("checkpoint_step")]
        if not saved:
            return False
        folder = f"read-{len(self.readers)}"
        command = self.random.choice([["export", saved[0], folder], ["backup", folder]])
        reader = self.readers[folder] = self.cli.start("lockstep", *command, **QUIET)
        # Only a client that has reached the coordinator waits for it to come back.
        wait_for(lambda: (self.cli.folder / folder).exists() or reader.poll(), pause=0.001)
        time.sleep(self.random.random() * 0.02)
        reader.send_signal(signal.SIGSTOP)
        self.stalled.append(reader)
        return True

    def wake_readers(self, readers):
        for reader in readers:
            self.stalled.remove(reader)
            reader.send_signal(signal.SIGCONT)
            reader.wait(120)

    def store_outage(self):
        self.store.outage = self.random.choice(["503", "404", "lost request", "lost answer"])
        self.linger()
        self.store.outage = None
        return True

    def store_errors(self):
        self.store.fault_rate = 0.5
        self.linger()
        self.store.fault_rate = 0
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

    def kinds(self):
        kinds = [self.kill_rank, self.kill_worker, self.drain_worker]
        # A forked rank dies with its stub, but does not stop with it.
        kinds += [] if self.cli.has_forked_ranks() else [self.stop_rank]
        kinds += [self.stop_worker, self.kill_coordinator, self.stop_coordinator, self.preempt]
        kinds += [self.damage_shard, self.damage_cache, self.damage_input, self.stall_reader]
        kinds += [self.store_outage, self.store_errors] if self.store else []
        return kinds + ([self.cut_off_worker, self.part_workers] if self.hosts else [])

    def strike(self, faults):
        """Takes all kinds of fault in turn, in a random order.

        A kind that finds nothing to strike three times waits for its next turn.
        """
        kinds, turns = self.kinds(), collections.Counter()
        while self.faults.total() < faults:
            wait_for(lambda: self.keep_busy() or self.cli.processes("lockstep-rank"))
            fault = min(kinds, key=lambda kind: (turns[kind] // 3, self.random.random()))
            time.sleep(self.random.random())
            stalled = list(self.stalled)
            with contextlib.suppress(ProcessLookupError, FileNotFoundError, ClientError):
                turns[fault] += 1
                if fault():
                    self.faults[fault.__name__] += 1
                    turns[fault] += -turns[fault] % 3
            self.wake_readers(stalled)
        self.wake_readers(list(self.stalled))

    def follow(self, command, job_id):
        self.watchers[job_id] = self.cli.start("lockstep", command, job_id, "--json", **QUIET)
        # Only a client that has reached the coordinator waits for it to come back.
        assert self.watchers[job_id].stderr.readline()

    def submit(self, **changes):
        job = endless_job(steps=self.steps, mesh=self.random.choice(MESHES), max_attempts=1000)
        job |= {"step_timeout": LEASE, "checkpoint": {"every": 7}} | changes
        self.follow("watch", self.cli.submit(job))
        return True

    def tend(self):
        """Does what an admin and the users would, and returns how many jobs are unfinished."""
        for name, worker in self.cli.workers().items():
            if "quarantined_slots" in worker:
                self.cli.start("lockstep", "workers", "uncordon", name, **QUIET).communicate()
        jobs = self.cli.json("list").get("jobs", [])
        failed = [job for job in jobs if job["state"] == "FAILED"]
        if failed:
            self.submit()
        # No other fault may fail a job, and the submission above has replaced the input.
        for job in failed:
            assert "stored copy" in job["error"], job["error"]
            self.watchers[job["id"]].communicate(timeout=60)
            self.follow("resume", job["id"])
            self.resumes += 1
        return sum(job["state"] != "SUCCEEDED" for job in jobs)

    def keep_busy(self):
        for _ in range(2 - self.tend()):
            self.submit()
