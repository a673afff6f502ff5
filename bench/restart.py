"""Measures what it costs to save a large checkpoint to S3, to restore it, and to restart on text.

The store is SeaweedFS on loopback. The script fails if a restored run ends with other bytes than an
undisturbed one.
"""

import argparse
import hashlib
import json
import os
import pydoc_data.topics
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

from recovery import await_line, running
from seaweed import BUCKET, Seaweed, coordinator_variables, running_seaweed

BYTES_A_PARAMETER = 12
WIDTH, MLP_WIDTH = 1024, 4096


class Cluster:
    """A coordinator with object storage, to which workers can be added."""

    def __init__(self, programs: Path, folder: Path, store: Seaweed, stack: ExitStack) -> None:
        self.programs, self.folder, self.store, self.stack = programs, folder, store, stack
        variables = coordinator_variables(f"http://127.0.0.1:{store.port}")
        command = ["env", *map("=".join, variables.items()), programs / "lockstep-coordinator"]
        flags = ["--listen=127.0.0.1:0", f"--state-dir={folder}/c", f"--storage=s3://{BUCKET}"]
        self.coordinator = stack.enter_context(running(*map(str, command), *flags))
        self.address = f"--coordinator={await_line(self.coordinator, 'listening on')}"

    def add_worker(self, name: str, slots: int) -> None:
        flags = [f"--state-dir={self.folder}/{name}", f"--name={name}", f"--slots={slots}"]
        self.stack.enter_context(
            running(self.programs / "lockstep-worker", self.address, "--device=cpu", *flags)
        )
        while name not in json.dumps(self.ask("workers")):
            time.sleep(0.1)

    def ask(self, *arguments: str) -> dict[str, Any]:
        command = [str(self.programs / "lockstep"), self.address, *arguments, "--json"]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True)
        if done.returncode != 0:
            sys.exit(done.stderr)
        answer: dict[str, Any] = json.loads(done.stdout)
        return answer

    def submit(self, job: dict[str, Any]) -> str:
        (self.folder / "job.json").write_text(json.dumps(job))
        return str(self.ask("submit", "job.json")["id"])

    def time_of(self, job: str, kind: str) -> float:
        """When the job's last event of this kind happened."""
        events = [event for event in self.ask("events", job)["events"] if event["kind"] == kind]
        return datetime.fromisoformat(events[-1]["time"]).timestamp()

    def await_run(self, job: str, condition: Callable[[dict[str, Any]], bool]) -> float:
        """Returns the time at which the run was first seen to meet the condition."""
        while not condition(run := self.ask("status", job)["runs"][0]):
            if run["state"] == "FAILED":
                sys.exit(self.ask("status", job)["error"])
            time.sleep(0.1)
        return time.time()

    @contextmanager
    def resuming(self, job: str, *flags: str) -> Iterator[None]:
        with running(self.programs / "lockstep", self.address, "resume", job, *flags):
            yield

    def digest_of_export(self, job: str) -> str:
        self.ask("export", job, "out")
        digester = hashlib.sha256()
        for path in sorted((self.folder / "out").glob("*.safetensors")):
            with path.open("rb") as file:
                while chunk := file.read(1 << 24):
                    digester.update(chunk)
        return digester.hexdigest()


def llama(vocabulary: int, width: int, mlp_width: int, layers: int) -> dict[str, Any]:
    sizes = {"vocab_size": vocabulary, "hidden_size": width, "intermediate_size": mlp_width}
    return sizes | {"num_hidden_layers": layers, "num_attention_heads": width // 64}


def raw_rates(cluster: Cluster, size: int) -> tuple[float, float]:
    """The seconds in which boto3 uploads and downloads a file of this size."""
    path = cluster.folder / "raw"
    with path.open("wb") as file:
        file.writelines([os.urandom(1 << 24)] * (size >> 24))
    start = time.perf_counter()
    cluster.store.client.upload_file(str(path), BUCKET, "raw")
    middle = time.perf_counter()
    cluster.store.client.download_file(BUCKET, "raw", str(path))
    end = time.perf_counter()
    cluster.store.client.delete_object(Bucket=BUCKET, Key="raw")
    path.unlink()
    return middle - start, end - middle


def measure_checkpoint(cluster: Cluster, gigabytes: float) -> None:
    layer_bytes = BYTES_A_PARAMETER * WIDTH * (4 * WIDTH + 3 * MLP_WIDTH)
    layers = max(4, round(gigabytes * 1e9 / layer_bytes))
    (cluster.folder / "small.txt").write_text(pydoc_data.topics.topics["execmodel"])
    job: dict[str, Any] = {"seed": 1, "steps": 1, "batch_size": 4, "cut": {"data": 4}}
    job |= {"model": {"llama": llama(256, WIDTH, MLP_WIDTH, layers)}, "optimizer": {"adamw": {}}}
    job |= {"data": {"text": "small.txt", "tokenizer": "bytes", "sequence_length": 8}}
    job |= {"device": "cpu", "mesh": {"shard": 4}}
    for name in ("one", "two", "three", "four"):
        cluster.add_worker(name, 1)

    moved = cluster.submit(job)
    stepped = cluster.await_run(moved, lambda run: run["step"] == 1)
    cluster.ask("watch", moved)
    saving = cluster.time_of(moved, "CHECKPOINT_SAVED") - stepped
    size = int(cluster.ask("checkpoints", moved)["checkpoints"][0]["size_bytes"])

    sent = cluster.store.sent_bytes()
    with cluster.resuming(moved, "--steps=2", "--mesh=pipeline=4"):
        stepped = cluster.await_run(moved, lambda run: run["step"] == 2)
    step_seconds = cluster.ask("watch", moved)["runs"][0]["latest"]["step_seconds"]
    restoring = stepped - step_seconds - cluster.time_of(moved, "ATTEMPT_STARTED")
    fetched = cluster.store.sent_bytes() - sent
    digest = cluster.digest_of_export(moved)
    cluster.ask("delete", moved)

    calm = cluster.submit(job | {"steps": 2})
    cluster.ask("watch", calm)
    if cluster.digest_of_export(calm) != digest:
        sys.exit("the restored run has other weights than the undisturbed one")
    cluster.ask("delete", calm)
    status = Path(f"/proc/{cluster.coordinator.pid}/status").read_text()
    peak = int(re.findall(r"VmHWM:\D*(\d+)", status)[0]) / 1024
    up, down = raw_rates(cluster, size)

    def rate(seconds: float, peer: float) -> str:
        return (
            f"{seconds:.1f} s, {size / seconds / 1e6:.0f} MB/s; {seconds / peer:.2f}× boto3's time"
        )

    print(f"| The checkpoint | {size / 1e9:.2f} GB |")
    print(f"| Saving on `shard: 4` | {rate(saving, up)} |")
    print(f"| Restoring on `pipeline: 4` | {rate(restoring, down)} |")
    print(f"| Fetched for that, relative to its size | {fetched / size:.3f} |")
    print(f"| The coordinator's peak memory | {peak:.0f} MiB |", flush=True)


def write_text_job(folder: Path, gigabytes: float) -> dict[str, Any]:
    import tokenizers

    prose = "".join(pydoc_data.topics.topics.values())
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([prose], vocab_size=8192, show_progress=False)
    (folder / "model").mkdir()
    tokenizer.save(str(folder / "model/tokenizer.json"))
    config = llama(8192, 64, 128, 2) | {"model_type": "llama"}
    (folder / "model/config.json").write_text(json.dumps(config))
    with (folder / "corpus.txt").open("w") as file:
        while file.tell() < gigabytes * 1e9:
            file.write(f"{prose} {file.tell()}\n")
    job: dict[str, Any] = {"model": {"hugging_face": "model", "init": "random"}, "device": "cpu"}
    job |= {"data": {"text": "corpus.txt", "sequence_length": 64}, "optimizer": {"adamw": {}}}
    return job | {
        "steps": 10**6,
        "batch_size": 4,
        "checkpoint": {"every": 20},
        "mesh": {"shard": 2},
    }


def measure_text(cluster: Cluster, gigabytes: float) -> None:
    cluster.add_worker("one", 2)
    job = cluster.submit(write_text_job(cluster.folder, gigabytes))

    def time_to_first_step(attempt: int, start_step: int) -> float:
        seen = cluster.await_run(job, lambda r: r["attempts"] == attempt and r["step"] > start_step)
        return seen - cluster.time_of(job, "ATTEMPT_STARTED")

    first = time_to_first_step(1, 0)
    print(f"| {gigabytes:g} GB of text: the first attempt's time to a step | {first:.1f} s |")
    for attempt, where in ((2, "the same worker"), (3, "a new worker")):
        cluster.await_run(job, lambda run: "checkpoint_step" in run)
        step = cluster.ask("cancel", job)["runs"][0]["checkpoint_step"]
        if attempt == 3:
            cluster.ask("workers", "cordon", "one")
            cluster.add_worker("two", 2)
        with cluster.resuming(job):
            later = time_to_first_step(attempt, step)
        print(f"| A later attempt on {where} | {later:.1f} s, {later / first:.3f}× |", flush=True)
    cluster.ask("cancel", job)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = Path(__file__).absolute().parents[1] / "bazel-bin/dist/bin"
    parser.add_argument("--programs", type=Path, default=default)
    parser.add_argument("--checkpoint-gb", type=float, default=4, help="0 leaves that part out")
    parser.add_argument("--text-gb", type=float, default=1, help="0 leaves that part out")
    options = parser.parse_args()
    os.environ["no_proxy"] = "127.0.0.1"
    print("| What | Result |\n|---|---|")
    for measure, size in (
        (measure_checkpoint, options.checkpoint_gb),
        (measure_text, options.text_gb),
    ):
        if size == 0:
            continue
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            (folder / "store").mkdir()
            store = stack.enter_context(running_seaweed(folder / "store"))
            measure(Cluster(options.programs.absolute(), folder, store, stack), size)


if __name__ == "__main__":
    main()
