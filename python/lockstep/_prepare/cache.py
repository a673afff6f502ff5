"""Keeps the results of preparations on disk, under the digests of their inputs."""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_RECORD = "entry.json"
# The version of that record.
_VERSION = 1
_DRAFT_PREFIX = ".draft-"
# A draft that nothing has touched for this long was left by a process that was killed.
_DRAFT_SECONDS = 7 * 24 * 3600
_LIBRARIES = ("jinja2", "tokenizers", "torch", "transformers")


def file_digest(path: Path) -> str:
    digester = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digester.update(chunk)
    return digester.hexdigest()


@functools.cache
def _code_identity() -> list[str]:
    """Identifies the code that makes the entries, without importing any of it."""
    identity = [file_digest(path) for path in sorted(Path(__file__).parents[1].glob("_*/*.py"))]
    for library in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            identity.append(importlib.metadata.version(library))
    return identity


def key_of(*inputs: object) -> str:
    """Digests values that JSON can hold, together with the versions of the code."""
    text = json.dumps([_VERSION, _code_identity(), inputs], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


@dataclass
class Entry:
    key: str
    folder: Path
    # What the maker of the entry had to say about it.
    facts: dict[str, Any]


class Cache:
    """The entries of one kind. Each is a folder, which appears whole or not at all."""

    def __init__(self, kind: str) -> None:
        usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lockstep/jobs"
        self._root = Path(os.environ.get("LOCKSTEP_CACHE") or usual).absolute() / kind

    def find(self, key: str) -> Entry | None:
        """Returns the entry, unless it is missing or damaged."""
        folder = self._root / key
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            record = json.loads((folder / _RECORD).read_bytes())
            if all(file_digest(folder / name) == sound for name, sound in record["files"]):
                return Entry(key, folder, record["facts"])
        return None

    @contextlib.contextmanager
    def draft(self) -> Iterator[Path]:
        """Yields an empty folder, which is removed unless it is passed to `keep`."""
        self._root.mkdir(parents=True, exist_ok=True)
        for old in self._root.glob(f"{_DRAFT_PREFIX}*"):
            with contextlib.suppress(OSError):
                if time.time() - old.stat().st_mtime > _DRAFT_SECONDS:
                    shutil.rmtree(old)
        folder = Path(tempfile.mkdtemp(prefix=_DRAFT_PREFIX, dir=self._root))
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def keep(self, draft: Path, key: str, facts: dict[str, Any]) -> Entry:
        """Makes a draft the entry of `key`, unless another process has made that meanwhile."""
        files = [(path.name, file_digest(path)) for path in draft.iterdir()]
        (draft / _RECORD).write_text(json.dumps({"files": files, "facts": facts}))
        folder = self._root / key
        for replaces in (False, True):
            if replaces:
                shutil.rmtree(folder)
            with contextlib.suppress(OSError):
                draft.rename(folder)
                return Entry(key, folder, facts)
            if found := self.find(key):
                return found
        raise OSError(f"cannot write {folder}")
