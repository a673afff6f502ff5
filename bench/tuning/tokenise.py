"""Measures `lockstep prepare` on Parquet files of several sizes, beside `datasets.map`.

Both are timed as whole processes, with the same tokenizer and cores. The peer's conversion of the
file to Arrow is not timed, and for text it runs both with threads and with processes, of which the
faster counts. Memory is the peak of the proportional set sizes of a process and its descendants.
"""

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import transformers
from smollm2 import LOCKSTEP, MARKED_TEMPLATE, MODEL, use_checkout

CORES = len(os.sched_getaffinity(0))
ROWS_PER_GROUP = 1000


class Measurement(NamedTuple):
    seconds: float
    mebibytes: float


class Prose:
    """Draws words by Zipf's law from a vocabulary, whose early tokens are the common ones.

    One word in thirty is a new one of several tokens, as English never runs out of those.
    """

    def __init__(self, tokenizer: Any) -> None:
        self.random = np.random.default_rng(0)
        decoded = (tokenizer.decode([token]) for token in range(len(tokenizer)))
        self._words = [word[1:] for word in decoded if word[0] == " " and word[1:].isalpha()]
        weights = 1 / np.arange(3, len(self._words) + 3)
        drawn = self.random.choice(
            np.array(self._words, object), (100_000, 24), p=weights / weights.sum()
        )
        drawn[::20, 2] += "’s"
        self._sentences = [
            " ".join(row[: 6 + index % 19]).capitalize() for index, row in enumerate(drawn)
        ]

    def text(self, most_sentences: int) -> str:
        draws = self.random.integers(1 << 30, size=(self.random.integers(1, most_sentences), 3))
        words, sentences = self._words, self._sentences
        return " ".join(
            sentences[first % len(sentences)]
            + (f" {words[second % len(words)]}{words[third % 1000]}." if third % 2 else ".")
            for first, second, third in draws.tolist()
        )


def write_parquet(path: Path, kind: str, megabytes: int, tokenizer: Any) -> None:
    prose = Prose(tokenizer)
    random, text = prose.random, prose.text

    def turns() -> Iterator[dict[str, str]]:
        for _ in range(random.integers(1, 5)):
            yield {"role": "user", "content": text(6)}
            yield {"role": "assistant", "content": text(20)}

    def group() -> Any:
        rows = range(ROWS_PER_GROUP)
        if kind == "text":
            return pa.table({"text": [text(80) for _ in rows]})
        return pa.table({"messages": [list(turns()) for _ in rows]})

    with pq.ParquetWriter(path, group().schema) as writer:
        while path.stat().st_size < megabytes * 1e6:
            writer.write_table(group())


def tree_kibibytes(pid: int) -> int:
    total = 0
    with contextlib.suppress(OSError, IndexError):
        total += int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0])
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            total += sum(tree_kibibytes(int(child)) for child in children.read_text().split())
    return total


def measure(*command: object) -> Measurement:
    start, peak, last = time.monotonic(), 0, 0
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            # A sample during which a process forks or ends counts some shared pages twice, so a
            # size counts only once two samples in a row have reached it.
            before, last = last, tree_kibibytes(process.pid)
            peak = max(peak, min(before, last))
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.5)
    if process.returncode:
        sys.exit(f"{command[0]} ended with the status {process.returncode}")
    return Measurement(time.monotonic() - start, peak / 1024)


def run_peer(folder: Path, processes: int) -> None:
    """Leaves its first rows in peer.json. With no processes, it only converts the file."""
    import datasets

    datasets.disable_progress_bars()
    rows = datasets.Dataset.from_parquet(str(folder / "rows.parquet"), cache_dir=str(folder / "hf"))
    if not processes:
        return
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "tokenizer")

    def encode(batch: dict[str, Any]) -> Any:
        if "text" in batch:
            texts = [text + tokenizer.eos_token for text in batch["text"]]
            return tokenizer(texts, return_attention_mask=False, verbose=False)
        return tokenizer.apply_chat_template(
            batch["messages"],
            chat_template=MARKED_TEMPLATE,
            return_assistant_tokens_mask=True,
            tokenizer_kwargs={"return_attention_mask": False, "verbose": False},
        )

    first = rows.map(
        encode,
        batched=True,
        num_proc=processes if processes > 1 else None,
        remove_columns=rows.column_names,
        cache_file_name=str(folder / "mapped/rows.arrow"),
    )[:100]
    joined = {key: [one for row in first[key] for one in row] for key in first}
    (folder / "peer.json").write_text(json.dumps(joined))


def compare(program: Path, folder: Path, kind: str) -> tuple[Measurement, Measurement]:
    """Returns our measurement and the peer's, after checking that both made the same."""
    ours = measure(program, "prepare", folder / "job.json", "--out", folder / "out")
    shutil.rmtree(folder / "cache")
    peers = []
    measure(sys.executable, __file__, "--peer", folder, 0)
    for processes in {1, CORES} if kind == "text" else {CORES}:
        (folder / "mapped").mkdir()
        peers.append(measure(sys.executable, __file__, "--peer", folder, processes))
        shutil.rmtree(folder / "mapped")
    for key, wanted in json.loads((folder / "peer.json").read_text()).items():
        name = "tokens" if key == "input_ids" else "targets"
        if np.load(folder / f"out/{name}.npy", mmap_mode="r")[: len(wanted)].tolist() != wanted:
            sys.exit(f"the {name} differ from the peer's")
    for name in ("out", "hf"):
        shutil.rmtree(folder / name)
    return ours, min(peers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lockstep", type=Path, default=LOCKSTEP)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--kinds", nargs="+", choices=["text", "chats"], default=["text", "chats"])
    parser.add_argument("--peer", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.peer:
        run_peer(Path(arguments.peer[0]), int(arguments.peer[1]))
        return
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    print(f"On {CORES} cores:\n")
    print("| Data | Parquet | Time | `datasets.map` | Ratio | Memory | To the first | The peer's |")
    print("|---" * 8 + "|", flush=True)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        use_checkout(folder)
        tokenizer.save_pretrained(folder / "tokenizer")
        transformers.LlamaConfig().save_pretrained(folder / "tokenizer")
        job = {
            "model": {"hugging_face": "tokenizer", "init": "random"},
            "data": {"dataset": "rows.parquet", "sequence_length": 2048, "packing": True},
            "steps": 1,
            "batch_size": 1,
            "optimizer": {"adamw": {}},
        }
        (folder / "job.json").write_text(json.dumps(job))
        for kind in arguments.kinds:
            first = None
            for megabytes in arguments.megabytes:
                write_parquet(folder / "rows.parquet", kind, megabytes, tokenizer)
                ours, peer = compare(arguments.lockstep, folder, kind)
                first = first or ours
                print(
                    f"| {kind} | {megabytes} MB | {ours.seconds:.1f} s | {peer.seconds:.1f} s | "
                    f"{ours.seconds / peer.seconds:.2f}× | {ours.mebibytes:.0f} MiB | "
                    f"{ours.mebibytes / first.mebibytes:.2f}× | {peer.mebibytes:.0f} MiB |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
