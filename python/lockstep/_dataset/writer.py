"""Tokenises a data set, and writes the prepared folder that docs/data.md describes."""

import contextlib
import itertools
import json
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tqdm
import transformers

from lockstep._dataset.files import DataFile
from lockstep._dataset.samples import Samples
from lockstep._errors import PreparationError, summary

_FORMAT_VERSION = 1
# The tokenizer spreads a batch over all cores. It needs about 200 bytes for each character.
_BATCH_CHARACTERS = 1 << 20
_BATCH_SAMPLES = 4096


class _ArrayFile:
    """A 1-D .npy file that grows. NumPy leaves room in a header for any length."""

    def __init__(self, path: Path, dtype: str) -> None:
        self._file = path.open("wb")
        self._dtype = dtype
        self.length = 0
        self._write_header()

    def _write_header(self) -> None:
        self._file.seek(0)
        header = {"descr": self._dtype, "fortran_order": False, "shape": (self.length,)}
        np.lib.format.write_array_header_1_0(self._file, header)

    def extend(self, numbers: Iterable[int]) -> None:
        array = np.fromiter(numbers, self._dtype)
        self._file.write(array.data)
        self.length += len(array)

    def close(self) -> None:
        with self._file:
            self._write_header()


def _load_tokenizer(folder: Path) -> Any:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # Each class of tokenizer fails in a way of its own.
        raise PreparationError(
            f"Transformers cannot load the tokenizer in {folder}, and code in a model's folder is "
            f"never run: {summary(error)}"
        ) from error
    # Given no files, Transformers makes a tokenizer that has only its special tokens.
    if len(tokenizer) <= len(tokenizer.get_added_vocab()) + 1:
        raise PreparationError(f"{folder} has no tokenizer; save the model's tokenizer there")
    return tokenizer


def _batches(samples: Samples) -> Iterator[list[tuple[str, int | None]]]:
    batch, size = [], 0
    for sample in samples:
        batch.append(sample)
        size += len(sample[0])
        if size >= _BATCH_CHARACTERS or len(batch) == _BATCH_SAMPLES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _encode(tokenizer: Any, texts: list[str], are_joined: bool) -> list[list[int]]:
    encoded: list[list[int]] = tokenizer(
        texts, return_attention_mask=False, return_token_type_ids=False, verbose=False
    )["input_ids"]
    end = tokenizer.eos_token_id if tokenizer.eos_token_id is not None else tokenizer.sep_token_id
    if end is None and (are_joined or not all(encoded)):
        raise PreparationError("the tokenizer has no eos_token to end each text with; give it one")
    for ids in encoded:
        # A classifier needs a token to read even of an empty text.
        if not ids or (are_joined and ids[-1] != end):
            ids.append(end)
    return encoded


def _describe_tokenizer(tokenizer: Any) -> dict[str, Any]:
    """Returns what the engine needs in order to pad and to truncate as the tokenizer would."""
    added = tokenizer("a", return_special_tokens_mask=True)["special_tokens_mask"]
    before = len(list(itertools.takewhile(bool, added)))
    pads = (tokenizer.pad_token_id, tokenizer.eos_token_id, 0)
    return {
        "pad_token": next(token for token in pads if token is not None),
        "special_before": before,
        "special_after": sum(added) - before,
        "truncation_side": tokenizer.truncation_side,
    }


def _number_labels(samples: Samples, path: Path) -> dict[str, Any]:
    """Gives the labels in `path` their final numbers. Names are numbered in their sorted order."""
    names = sorted(label for label in samples.labels if isinstance(label, str))
    numbers = {name: number for number, name in enumerate(names)}
    final = np.array([numbers.get(str(label), label) for label in samples.labels], np.int64)
    if len(final):
        labels = np.load(path, mmap_mode="r+")
        for start in range(0, len(labels), 1 << 20):
            part = labels[start : start + (1 << 20)]
            part[:] = final[part]
        labels.flush()
        names = names or samples.class_names
    return {"classes": len(names) or int(final.max(initial=-1)) + 1, "label_names": names}


def write_prepared(
    files: list[DataFile],
    model_folder: Path,
    tokenizer_digest: str,
    columns: dict[str, str],
    reads_labels: bool,
    out: Path,
) -> dict[str, Any]:
    """Returns the content of prepared.json, with the key `warnings` added."""
    samples = Samples(files, columns, reads_labels)
    tokenizer = _load_tokenizer(model_folder)
    longest = 0
    with (
        contextlib.closing(_ArrayFile(out / "tokens.npy", "<i4")) as tokens,
        contextlib.closing(_ArrayFile(out / "ends.npy", "<i8")) as ends,
        contextlib.closing(_ArrayFile(out / "labels.npy", "<i4")) as labels,
        tqdm.tqdm(desc="tokenising", unit=" samples", leave=False, disable=None) as progress,
    ):
        for batch in _batches(samples):
            encoded = _encode(tokenizer, [text for text, _ in batch], not samples.has_labels)
            lengths = [len(ids) for ids in encoded]
            longest = max(longest, *lengths)
            ends.extend(tokens.length + end for end in itertools.accumulate(lengths))
            tokens.extend(itertools.chain.from_iterable(encoded))
            labels.extend(label for _, label in batch if label is not None)
            progress.update(len(batch))
    if ends.length == 0:
        raise PreparationError(f"{files[0].path} has no row with a text")
    facts = {
        "format_version": _FORMAT_VERSION,
        "samples": ends.length,
        "tokens": tokens.length,
        "longest": longest,
        "tokenizer_sha256": tokenizer_digest,
        **_describe_tokenizer(tokenizer),
        **_number_labels(samples, out / "labels.npy"),
    }
    (out / "prepared.json").write_text(json.dumps(facts, indent=2) + "\n")
    classes = f", in {facts['classes']} classes" if facts["classes"] else ""
    print(
        f"tokenised {ends.length} samples{classes}: {tokens.length} tokens, and {longest} in the "
        "longest",
        file=sys.stderr,
    )
    return facts | {"warnings": samples.warnings()}
