"""Metrics, logs and pages, read by the programs that they are for."""

import json
import re
import shutil
import subprocess
import urllib.parse

import pytest
from harness import ENDLESS, QUIET, free_port, read_metrics, tiny_job, wait_for
from secured import fetch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

pytestmark = pytest.mark.usefixtures("forked_ranks")

NAME = '<img src=x onerror="document.title=1"> \\ Å'


def test_prometheus_scrapes_the_coordinator_and_a_worker(secured, cli):
    secured.start()
    worker = secured.start_worker("one", 2, "--http", "127.0.0.1:0", stdout=subprocess.PIPE)
    worker_pages = worker.stdout.readline().split()[-1]
    assert wait_for(lambda: fetch(worker_pages + "/readyz") == (200, "ok\n"))
    token = secured.user("prometheus", "viewer").token
    cli("teams", "set", "a", "--quota", 1)
    ann = secured.user("ann", team="a")
    # The candidate is beyond the quota, so it never gets a turn.
    compare = {"reference": {"name": NAME}, "candidates": [{"mesh": {"shard": 2}}]}
    running = ann.submit(tiny_job(steps=ENDLESS, compare=compare))
    ann.submit(tiny_job())
    step = cli.await_training(running)["step"]
    assert secured.call("lockstep.v1.JobService/GetJob", "") == "UNAUTHENTICATED"
    assert secured.call("lockstep.v1.JobService/Invented", "") == "UNIMPLEMENTED"

    text = secured.fetch("/metrics", token)[1]
    assert "Invented" not in text
    coordinator = {
        "job_name": "coordinator",
        "scheme": "https",
        "authorization": {"credentials": token},
        "tls_config": {"ca_file": str(secured.authority)},
        "static_configs": [{"targets": [cli.pages.split("/")[-1]]}],
    }
    workers = {
        "job_name": "workers",
        "static_configs": [{"targets": [worker_pages.split("/")[-1]]}],
    }
    config = {"global": {"scrape_interval": "1s"}, "scrape_configs": [coordinator, workers]}
    (cli.folder / "prometheus.yml").write_text(json.dumps(config))
    address = f"127.0.0.1:{free_port()}"
    cli.started.append(
        subprocess.Popen(["prometheus", f"--web.listen-address={address}"], cwd=cli.folder, **QUIET)
    )
    wait_for(lambda: "ready to receive" in cli.started[-1].stderr.readline().decode(), pause=0)

    def query(expression):
        page = fetch(f"http://{address}/api/v1/query?query={urllib.parse.quote(expression)}")[1]
        return [float(series["value"][1]) for series in json.loads(page)["data"]["result"]]

    wait_for(lambda: query("up") == [1, 1] and query("lockstep_worker_connected"), pause=0.3)
    for expression, value in {
        'lockstep_jobs{team="a",state="queued"}': 1,
        'lockstep_jobs{team="a",state="running"}': 1,
        'lockstep_slots{state="busy"}': 1,
        'lockstep_slots{state="free"}': 1,
        'lockstep_workers{state="ready"}': 1,
        "lockstep_team_quota_slots": 1,
        'lockstep_events_total{kind="job_queued"}': 2,
        'lockstep_rpcs_total{method="GetJob",code="UNAUTHENTICATED"}': 1,
        'lockstep_rpc_seconds_count{method="CreateJob"}': 2,
        "lockstep_leases_lost_total": 0,
        "lockstep_worker_connected": 1,
        "lockstep_worker_cache_bytes": (cli.folder / "tokens.npy").stat().st_size,
    }.items():
        assert query(expression) == [value], expression
    assert query(f"lockstep_run_step{{run={json.dumps(NAME)}}}")[0] >= step
    assert query("lockstep_longest_wait_seconds")[0] > 0
    assert query("(lockstep_certificate_expiry_timestamp_seconds - time()) / 86400") == [
        pytest.approx(30, abs=0.1)
    ]


def test_logs_are_json_with_fields_and_no_secret(secured, cli):
    with open(cli.folder / "log", "w") as log:
        secured.start("--log-format", "json", stderr=log)
        secured.start_worker("one\ntwo", 1, "--log-format", "json", stderr=log)
    ann = secured.user("ann", team="a")
    job_id = ann.run(tiny_job())["id"]
    ann("delete", job_id)
    text = (cli.folder / "log").read_text()
    assert ann.token not in text
    assert secured.admin_token not in text
    lines = [json.loads(line) for line in text.splitlines()]
    assert all({"time", "level", "message"} <= line.keys() for line in lines)
    for wanted in (
        {"event": "worker_joined", "worker": "one\ntwo"},
        {"event": "registered", "worker": "one\ntwo"},
        {"event": "token_created", "token": "ann", "by": "admin-token-file"},
        {"event": "attempt_succeeded", "job": job_id, "team": "a", "run": "main"},
        {"event": "attempt_released", "job": job_id, "run": "main"},
        {"event": "job_deleted", "job": job_id, "by": "ann"},
    ):
        assert any(wanted.items() <= line.items() for line in lines), wanted


def test_tensorboard_reads_the_metrics_of_each_run(cli):
    validation = {"data": {"tokens": "tokens.npy", "sequence_length": 9}, "every": 2}
    job = cli.run(tiny_job(steps=4, validation=validation, compare={"candidates": [{"name": "b"}]}))
    for _ in range(2):
        cli("metrics", job["id"], "--tensorboard", "board")
    for run in ("reference", "b"):
        events = EventAccumulator(str(cli.folder / "board" / job["id"] / run)).Reload()
        rows = read_metrics(cli.folder / "out" / run)
        for tag in ("loss", "grad_norm", "lr", "val_loss"):
            wanted = {step: value for step, value in enumerate(rows[tag], 1) if value is not None}
            assert [event.step for event in events.Scalars(tag)] == list(wanted)
            assert [event.value for event in events.Scalars(tag)] == pytest.approx(
                list(wanted.values())
            )
    assert (
        "has no run c"
        in cli("metrics", job["id"], "--run", "c", "--tensorboard", "board", code=2).stderr
    )


@pytest.mark.parametrize("loads_fast", ["true", "false"])
def test_a_running_tensorboard_sees_each_step_once(cli, loads_fast):
    """TensorBoard has two readers of event files, which treat a file that changes differently."""
    cli.start_coordinator()
    cli.start_worker("one", 1)
    job = cli.run(tiny_job(steps=4, checkpoint={"every": 2, "keep": 9}))["id"]
    cli("metrics", job, "--tensorboard", "board")
    flags = f"--logdir board --host 127.0.0.1 --port 0 --reload_interval 1 --load_fast {loads_fast}"
    board = cli.start(shutil.which("tensorboard"), *flags.split(), **QUIET)
    address = next(found[0] for line in board.stderr if (found := re.search(r"http:\S+/", line)))

    def await_current_metrics():
        rows = cli.json("metrics", job)["metrics"]
        want = [[row["step"], pytest.approx(row["step_seconds"])] for row in rows]
        page = f"{address}data/plugin/scalars/scalars?run={job}/main&tag=step_seconds"

        def shown():
            status, text = fetch(page)
            return [point[1:] for point in json.loads(text)] if status == 200 else None

        wait_for(lambda: shown() == want)
        return len(rows)

    assert await_current_metrics() == 4
    cli("resume", job, "--steps", 6)
    cli("metrics", job, "--tensorboard", "board")
    assert await_current_metrics() == 6

    # Without its last checkpoint the run repeats steps 5 and 6, which then have other times.
    newest = max((cli.folder / "coordinator/shards").glob("*/*"), key=lambda p: p.stat().st_mtime)
    newest.unlink()
    cli("resume", job, "--steps", 7)
    assert cli.events(job, "ATTEMPT_STARTED")[-1].startswith("from step 4")
    cli("metrics", job, "--tensorboard", "board")
    assert await_current_metrics() == 7

    # A command that was interrupted has left a part of a record, and the next one mends that.
    (file,) = (cli.folder / "board" / job / "main").iterdir()
    whole = file.read_bytes()
    for content in (whole, whole[:-9]):
        file.write_bytes(content)
        cli("metrics", job, "--tensorboard", "board")
        assert file.read_bytes() == whole


def test_the_page_shows_the_queue_the_workers_and_a_live_report(secured, cli, browser):
    secured.start()
    secured.start_worker("<b>one", 1)
    ann = secured.user("ann", team="a")
    done = ann.run(tiny_job())["id"]
    hidden = cli.submit(tiny_job(mesh={"shard": 2}))
    running = ann.submit(tiny_job(name=NAME, steps=ENDLESS, threads=1))
    waiting = ann.submit(tiny_job(priority=1, mesh={"shard": 3}))
    cli.await_training(running)

    browser.ask("/url", {"url": cli.pages.replace("//", f"//anyone:{ann.token}@")})
    assert browser.texts("#queue a") == [waiting, running]
    assert (
        browser.texts("#queue td")[6]
        == "waits: the job needs 3 CPU slots; the connected workers have 1"
    )
    assert NAME in browser.texts("#queue td")
    assert browser.texts("#workers td")[:4] == ["<b>one", "CPU", "1", "1"]
    assert browser.texts("#finished a") == [done]
    assert hidden not in browser.texts("body")[0]
    assert browser.texts("script, img, form, button, #workers b") == []
    browser.ask("/window/rect", {"width": 500, "height": 900})
    assert browser.evaluate("document.documentElement.scrollWidth <= window.innerWidth")

    browser.evaluate("document.querySelectorAll('#queue a')[1].click()")
    first = wait_for(lambda: browser.texts("#verdict"))[0]
    assert first.startswith("RUNNING: main has taken")
    assert browser.texts("h1") == [NAME]
    assert browser.texts(".chart figcaption")[0] == "Loss"
    cli("cancel", running)
    wait_for(lambda: "".join(browser.texts("#verdict")).startswith("CANCELLED"), pause=0.5)
    browser.evaluate("document.querySelector('a').click()")
    wait_for(lambda: browser.texts("#finished a") == [running, done])
