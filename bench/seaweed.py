"""Runs SeaweedFS on loopback, as the S3 server of the benchmarks and the tests."""

import contextlib
import json
import re
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import boto3
import botocore.config
import botocore.exceptions

KEY, SECRET, BUCKET = "coordinator", "a-secret-for-loopback", "training"


def coordinator_variables(endpoint: str) -> dict[str, str]:
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_EC2_METADATA_DISABLED": "true",
    }


@dataclass
class Seaweed:
    port: int
    metrics_port: int
    client: Any

    def sent_bytes(self) -> int:
        """How many bytes of objects the server has sent, by its own count."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://127.0.0.1:{self.metrics_port}/metrics", timeout=30) as page:
            counts = re.findall(r"traffic_sent_bytes_total{.*} (\S+)", page.read().decode())
        return round(sum(map(float, counts)))


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


def _await_bucket(client: Any, server: "subprocess.Popen[bytes]", log: Path) -> None:
    limit = time.monotonic() + 120
    while server.poll() is None and time.monotonic() < limit:
        with contextlib.suppress(
            botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError
        ):
            if not client.list_buckets()["Buckets"]:
                client.create_bucket(Bucket=BUCKET)
            client.put_object(Bucket=BUCKET, Key="ready", Body=bytes(4096))
            return
        time.sleep(0.1)
    raise RuntimeError(f"SeaweedFS did not start: {log.read_text()[-2000:]}")


@contextlib.contextmanager
def running_seaweed(folder: Path) -> Iterator[Seaweed]:
    """Yields a server that has the bucket BUCKET, and that checks every signature."""
    user = {"name": KEY, "credentials": [{"accessKey": KEY, "secretKey": SECRET}]}
    user["actions"] = ["Admin", "Read", "Write", "List"]
    (folder / "users.json").write_text(json.dumps({"identities": [user]}))
    parts = ("s3", "master", "volume", "filer")
    names = ["metricsPort", *(f"{part}.port{kind}" for part in parts for kind in ("", ".grpc"))]
    ports = dict(zip(names, _free_ports(len(names)), strict=True))
    flags = "-ip=127.0.0.1 -dir=. -s3 -s3.config=users.json -s3.port.iceberg=0 -volume.max=64"
    flags += " -master.telemetry=false -master.volumeSizeLimitMB=4000 -volume.minFreeSpace=1GiB"
    flags += " -filer.localSocket=filer.sock -s3.localSocket=s3.sock -master.electionTimeout=1s"
    command = ["weed", "server", *flags.split(), *(f"-{n}={port}" for n, port in ports.items())]
    client = boto3.client(
        "s3",
        endpoint_url=f"http://127.0.0.1:{ports['s3.port']}",
        aws_access_key_id=KEY,
        aws_secret_access_key=SECRET,
        region_name="us-east-1",
        config=botocore.config.Config(proxies={}, retries={"total_max_attempts": 1}),
    )
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as server,
    ):
        try:
            _await_bucket(client, server, folder / "log")
            yield Seaweed(ports["s3.port"], ports["metricsPort"], client)
        finally:
            server.kill()
