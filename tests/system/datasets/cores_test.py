"""Preparing on several cores, and what it reports."""

import os
import random
import signal
import subprocess
import sys

import numpy as np
import pytest
from dataset_rigs import assistant, prepare, save_chat_model, user, write_lines
from harness import ROOT, wait_for
from lockstep._dataset import batches, workers
from lockstep._dataset.report import count_packed_rows
from lockstep._errors import PreparationError


def many_rows(kind, count=150):
    draws = random.Random(0)
    texts = [
        " ".join(draws.choices(["the", "sky", "é", "7"], k=draws.randint(1, 30)))
        for _ in range(count)
    ]
    if kind == "chats":
        return [{"messages": [user("Sky?"), assistant(text)], "id": 1} for text in texts]
    return [{"text": text, "label": draws.choice("cab")} for text in texts]


def prepare_on(cores, folder, rows, monkeypatch):
    monkeypatch.setattr(workers, "count_cores", lambda: cores)
    monkeypatch.setattr(batches, "_MOST_ROWS", 7)
    folder = folder / str(cores)
    save_chat_model(folder / "model")
    data = {"dataset": write_lines(folder / "a.jsonl", rows)}
    return prepare(folder, data, model={"hugging_face": "model", "graph": "none"})


@pytest.mark.parametrize("kind", ["chats", "labels"])
def test_any_number_of_cores_writes_the_same_bytes(tmp_path, monkeypatch, kind):
    one, three = (prepare_on(cores, tmp_path, many_rows(kind), monkeypatch) for cores in (1, 3))
    assert one.facts["samples"] == 150
    for path in [*one.folder.glob("*.npy"), one.folder / "prepared.json"]:
        assert path.read_bytes() == (three.folder / path.name).read_bytes()
    assert ("line 1 and 149 more: the key `id`" in str(three.warnings)) == (kind == "chats")


def test_the_first_bad_row_is_named_although_the_reader_is_ahead(tmp_path, monkeypatch):
    rows = many_rows("chats")
    rows[100], rows[110] = {"messages": []}, "no object"
    with pytest.raises(PreparationError, match="line 101: `messages` must be a list"):
        prepare_on(3, tmp_path, rows, monkeypatch)
    assert list((tmp_path / "3/cache/datasets").iterdir()) == []


def test_a_worker_that_dies_ends_the_work(monkeypatch):
    monkeypatch.setattr(workers, "count_cores", lambda: 2)
    with pytest.raises(PreparationError, match="has died"):
        list(workers.map_on_all_cores(lambda _: os._exit(1), iter(range(9))))


SCRIPT = """
import os, time
from lockstep._dataset import workers
print("started", flush=True)
workers.count_cores = lambda: 2
for pid in workers.map_on_all_cores(lambda _: time.sleep(0.01) or os.getpid(), iter(range(5000))):
    print(pid, flush=True)
"""


def is_running(pid):
    try:
        with open(f"/proc/{pid}/stat") as file:
            return file.read().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_a_script_needs_no_guard_and_its_workers_end_with_it(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    command, env = [sys.executable, tmp_path / "script.py"], {"PYTHONPATH": str(ROOT / "python")}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as script:
        assert script.stdout.readline() == "started\n"
        pids = set()
        while len(pids) < 2:
            pids.add(int(script.stdout.readline()))
        script.send_signal(signal.SIGKILL)
    wait_for(lambda: not any(map(is_running, pids)), 20)


def best_fit_decreasing(lengths, row_length):
    rooms = []
    for length in sorted(lengths, reverse=True):
        room = min((one for one in rooms if one >= length), default=None)
        if room is not None:
            rooms.remove(room)
        rooms.append((row_length if room is None else room) - length)
    return len(rooms)


def test_the_count_of_packed_rows_is_that_of_best_fit_decreasing():
    draws = np.random.default_rng(0)
    for _ in range(300):
        row_length = int(draws.integers(2, 60))
        longest = draws.integers(1, row_length + 1)
        lengths = draws.integers(1, longest + 1, draws.integers(1, 120))
        assert count_packed_rows(lengths, row_length) == best_fit_decreasing(lengths, row_length)


def test_the_report_counts_what_was_made_and_what_the_cache_has(tmp_path, capsys):
    save_chat_model(tmp_path / "model")
    # Each letter is a token, and so is the end.
    rows = [{"prompt": "zz", "completion": "z" * count} for count in (1, 3, 2, 17)]
    data = {"dataset": write_lines(tmp_path / "a.jsonl", rows), "sequence_length": 10}
    prepare(tmp_path, data)
    prepare(tmp_path, data | {"packing": True})
    counts = "4 samples: 35 tokens, 27 of them targets, and 20 in the longest"
    rows, longer = "rows of 10 tokens, with", "padding; 1 longer than a row"
    assert capsys.readouterr().err.splitlines() == [
        f"data.dataset: tokenised {counts}; {rows} up to 37.5% {longer}",
        f"data.dataset: the cache has {counts}; packed into 3 {rows} 16.7% {longer}",
    ]
