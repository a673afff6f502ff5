"""Where a step's time goes."""

import json
import re

import pytest
from harness import read_metrics, tiny_job

pytestmark = pytest.mark.usefixtures("shared_cluster")


def test_a_profile_has_nested_spans_for_each_rank_and_changes_no_bit(cli):
    plain = cli.run(tiny_job(steps=5, mesh={"shard": 3}))
    assert "has no profile" in cli("profile", plain["id"], code=2).stderr
    job = cli.run(tiny_job(steps=5, mesh={"shard": 3}, profile={"steps": [2, 3]}))
    assert job["runs"][0]["fingerprint"] == plain["runs"][0]["fingerprint"]
    cli("profile", job["id"], "--out", "again.json")
    text = (cli.folder / "out/profile.json").read_text()
    assert text == (cli.folder / "again.json").read_text()

    events = json.loads(text)["traceEvents"]
    ranks = {event["args"]["name"]: event["pid"] for event in events if event["ph"] == "M"}
    assert list(ranks) == ["rank 0", "rank 1", "rank 2"]
    seconds = read_metrics(cli.folder / "out")["step_seconds"]
    for process in ranks.values():
        spans = [event for event in events if event["ph"] == "X" and event["pid"] == process]
        names = [span["name"] for span in spans]
        assert [name for name in names if name.startswith("step ")] == ["step 2", "step 3"]
        assert {"read the batch", "backward model.layers.1", "aten::mm", "optimizer"} <= set(names)
        assert any(name.startswith("wait for all-gather") for name in names)
        ends = []
        for span in spans:
            ends = [end for end in ends if end > span["ts"] + 0.001]
            assert span["ts"] + span["dur"] <= min(ends, default=float("inf")) + 0.002, span
            ends.append(span["ts"] + span["dur"])
    first = next(event for event in events if event["name"] == "step 2")
    assert 0 < first["dur"] / 1e6 <= seconds[1]

    split = plain["runs"][0]["step_split"]
    assert split.pop("steps") == 4
    assert all(part > 0 for part in split.values())
    rows = cli("metrics", plain["id"]).stdout.splitlines()[2:]
    mean = sum(float(row.split(",")[5]) for row in rows) / 4
    assert sum(split.values()) == pytest.approx(mean, rel=0.25)
    assert re.search(
        "a step of main: compute .*, communication .*, data .*, waiting",
        cli("status", plain["id"]).stdout,
    )


@pytest.mark.parametrize("steps", [[2], [3, 2], [0, 1], [4, 5]])
def test_steps_that_cannot_be_profiled_are_refused(cli, steps):
    assert "profile.steps" in cli.refusal(tiny_job(profile={"steps": steps}))
