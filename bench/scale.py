"""Loads one coordinator, over TLS on loopback, with simulated workers, stored jobs and watchers.

Beside that load, two comparisons of 700 tensors are judged and deleted.
"""

import argparse
import json
import re
import ssl
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

BUILT = Path(__file__).absolute().parents[1] / "bazel-bin"
WORKERS, JOBS, WATCHERS, COMPARED_STEPS = 1000, 10_000, 100, 100_000
COMPARED_RUNS = 4
LOCK = "lockstep_cluster_lock_longest_hold_seconds"
CERTIFICATE = (
    "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -subj /CN=scale"
    " -addext subjectAltName=IP:127.0.0.1 -keyout tls.key -out tls.crt"
)
COORDINATOR = (
    "--listen 127.0.0.1:0 --http 127.0.0.1:0 --state-dir state --tls-cert tls.crt --tls-key tls.key"
    " --admin-token-file admin --worker-token-file worker --max-call-rate 100000"
)


def scrape(pages: str, folder: Path) -> dict[str, float]:
    context = ssl.create_default_context(cafile=folder / "tls.crt")
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    )
    opener.addheaders = [("Authorization", "Bearer " + (folder / "admin").read_text().strip())]
    with opener.open(pages + "/metrics", timeout=60) as page:
        lines = page.read().decode().splitlines()
    return {line.rpartition(" ")[0]: float(line.split()[-1]) for line in lines if line[0] != "#"}


def measure(options: argparse.Namespace, share: float, folder: Path) -> list[str]:
    subprocess.run(CERTIFICATE.split(), cwd=folder, check=True, capture_output=True)
    command = [options.built / "dist/bin/lockstep-coordinator", *COORDINATOR.split()]
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(
            command, cwd=folder, stdout=subprocess.PIPE, stderr=log, text=True
        ) as daemon,
    ):
        try:
            assert daemon.stdout is not None
            address, pages = (daemon.stdout.readline().split()[-1] for _ in range(2))
            sizes = [round(share * size) for size in (WORKERS, JOBS, WATCHERS)]
            steps = 0 if options.no_comparisons else round(share * COMPARED_STEPS)
            flags = (
                f"--coordinator {address} --tls-ca tls.crt --token-file admin"
                f" --worker-token-file worker --seconds {options.seconds}"
                f" --workers {sizes[0]} --jobs {sizes[1]} --watchers {sizes[2]}"
                f" --compared-steps {steps} --state-dir state"
            )
            load = subprocess.Popen(
                [options.built / "bench/scale_load", *flags.split()],
                cwd=folder,
                stdout=subprocess.PIPE,
            )
            # As Prometheus would.
            holds = []
            while True:
                try:
                    load.wait(15)
                    break
                except subprocess.TimeoutExpired:
                    holds.append(scrape(pages, folder)[LOCK])
            if load.returncode != 0:
                sys.exit("the load failed")
            figures = json.loads(load.communicate()[0])
            metrics = scrape(pages, folder)
            status = Path(f"/proc/{daemon.pid}/status").read_text()
        finally:
            daemon.kill()
    succeeded = metrics['lockstep_jobs{state="succeeded",team="default"}']
    compared = figures["compared"]
    return [
        f"{figures['workers']} ({figures['busy_slots']})",
        f"{sizes[1]} + {succeeded - sizes[1]:.0f}",
        f"{sizes[2]} ({figures['updates']})",
        " / ".join(f"{figures[key]:.1f}" for key in ("median_ms", "p99_ms", "most_ms")),
        f"{metrics['lockstep_leases_lost_total'] + figures['lapses']:.0f}",
        f"{int(re.findall(r'VmHWM:[^0-9]*([0-9]+)', status)[0]) / 1024:.0f}",
        f"{1000 * max([*holds, metrics[LOCK]]):.0f}",
        f"{steps} in {compared['seconds']:.0f} s" if compared else "none",
        f"{compared['bytes'] / steps / COMPARED_RUNS:.0f}" if compared else "",
        f"{compared['freed_bytes'] / 2**20:.0f} MiB in {compared['deleting_seconds']:.1f} s"
        if compared
        else "",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--built", type=Path, default=BUILT, help="where Bazel put the programs")
    parser.add_argument(
        "--shares", type=float, nargs="+", default=[0.1, 1], help="of the full size"
    )
    parser.add_argument("--seconds", type=int, default=60, help="for which GetJob is timed")
    parser.add_argument("--no-comparisons", action="store_true", help="to time the load alone")
    options = parser.parse_args()
    options.built = options.built.absolute()
    print(
        "| Workers (busy slots) | Jobs stored + finished meanwhile | Watchers (updates) "
        "| `GetJob`, ms: median / 99th percentile / most | Leases lost | Peak memory, MiB "
        "| Longest hold of the lock, ms | Compared steps | Bytes a step and run | Deleted |\n"
        + "|---" * 10
        + "|"
    )
    for share in options.shares:
        with tempfile.TemporaryDirectory() as folder:
            print(f"| {' | '.join(measure(options, share, Path(folder)))} |", flush=True)


if __name__ == "__main__":
    main()
