"""The report, in a real browser."""

import pytest
from harness import TINY_LLAMA, tiny_job

pytestmark = pytest.mark.usefixtures("forked_ranks")

NAME = '</title><script>document.title="ran"</script> & Å'
RUN = '"><img src=x onerror=alert(1)>'


def test_a_report_shows_the_verdict_and_keeps_names_as_text(cli, browser):
    other = {"llama": TINY_LLAMA | {"hidden_act": "gelu"}}
    candidates = [
        {"name": RUN, "model": other, "mesh": {"shard": 2}},
        {"name": "whole", "cut": {"data": 1}},
        {"name": "stages", "mesh": {"pipeline": 2}},
    ]
    job = cli.run(tiny_job(name=NAME, compare={"candidates": candidates}), code=1)
    cli("report", job["id"], "--out", "report.html")
    assert cli("report", job["id"]).stdout == (cli.folder / "report.html").read_text()
    browser.ask("/url", {"url": (cli.folder / "report.html").as_uri()})

    assert browser.evaluate("document.title") == f"{NAME}: DIVERGED"
    assert browser.texts("h1") == [NAME]
    assert browser.texts("script, img, link, iframe, [src], [href]") == []
    assert browser.texts("#verdict")[0].startswith(f"DIVERGED: {RUN} first differs at step 1, LOSS")
    assert browser.texts("h2")[:3] == [f"{RUN}: DIVERGED", "whole: EQUIVALENT", "stages: IDENTICAL"]
    assert "aten::gelu in model.layers.0.mlp" in browser.texts("dd")
    assert [text.split(",")[0] for text in browser.texts(".chart figcaption")] == [
        "Loss",
        "Gradient norm",
        "Step time",
        "Memory in tensors after each layer",
    ]
    assert browser.evaluate(
        "[...document.querySelectorAll('.line')].every(e => e.getBBox().width > 100)"
    )
    # Four maps of 21 tensors in 2 phases at 3 steps.
    assert len(browser.texts(".cell")) == 4 * 21 * 2 * 3
    assert len(browser.texts(".rank")) == 1 + 2 + 1 + 2
    for width in (1200, 500):
        browser.ask("/window/rect", {"width": width, "height": 900})
        assert browser.evaluate("document.documentElement.scrollWidth <= window.innerWidth")


def test_a_job_that_is_waiting_or_has_failed_has_a_report_too(cli):
    failed = cli.run(tiny_job(optimizer={"sgd": {"lr": 1e30}}), code=3)
    assert "is not finite" in cli("report", failed["id"]).stdout
    cli.start_coordinator()
    assert "<title>j-" in cli("report", cli.submit(tiny_job())).stdout
