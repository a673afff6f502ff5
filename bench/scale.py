"""Loads one coordinator, over TLS on loopback, with simulated workers, stored jobs and watchers."""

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
WORKERS, JOBS, WATCHERS = 1000, 10_000, 100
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
            flags = (
                f"--coordinator {address} --tls-ca tls.crt --token-file admin"
                f" --worker-token-file worker --seconds {options.seconds}"
                f" --workers {sizes[0]} --jobs {sizes[1]} --watchers {sizes[2]}"
            )
            load = subprocess.Popen(
                [options.built / "bench/scale_load", *flags.split()],
                cwd=folder,
                stdout=subprocess.PIPE,
            )
            # As Prometheus would.
            while True:
                try:
                    load.wait(15)
                    break
                except subprocess.TimeoutExpired:
                    scrape(pages, folder)
            if load.returncode != 0:
                sys.exit("the load failed")
            figures = json.loads(load.communicate()[0])
            metrics = scrape(pages, folder)
            status = Path(f"/proc/{daemon.pid}/status").read_text()
        finally:
            daemon.kill()
    succeeded = metrics['lockstep_jobs{state="succeeded",team="default"}']
    return [
        f"{figures['workers']} ({figures['busy_slots']})",
        f"{sizes[1]} + {succeeded - sizes[1]:.0f}",
        f"{sizes[2]} ({figures['updates']})",
        " / ".join(f"{figures[key]:.1f}" for key in ("median_ms", "p99_ms", "most_ms")),
        f"{metrics['lockstep_leases_lost_total'] + figures['lapses']:.0f}",
        f"{int(re.findall(r'VmHWM:[^0-9]*([0-9]+)', status)[0]) / 1024:.0f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--built", type=Path, default=BUILT, help="where Bazel put the programs")
    parser.add_argument(
        "--shares", type=float, nargs="+", default=[0.1, 1], help="of the full size"
    )
    parser.add_argument("--seconds", type=int, default=60, help="for which GetJob is timed")
    options = parser.parse_args()
    options.built = options.built.absolute()
    print(
        "| Workers (busy slots) | Jobs stored + finished meanwhile | Watchers (updates) "
        "| `GetJob`, ms: median / 99th percentile / most | Leases lost | Peak memory, MiB |\n"
        "|---|---|---|---|---|---|"
    )
    for share in options.shares:
        with tempfile.TemporaryDirectory() as folder:
            print(f"| {' | '.join(measure(options, share, Path(folder)))} |", flush=True)


if __name__ == "__main__":
    main()
