"""Puts an export into its folder, by the rules of client/export/export_folder.h."""

import contextlib
import fcntl
import json
import os
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO

from lockstep import _model_folder
from lockstep._errors import listed

CONFIG = "config.json"
WHOLE = "model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
_DRAFT_PREFIX = ".partial-"


def prepare(folder: Path, entry: str) -> None:
    """Makes the folder for weights that a loader finds through `entry`, or refuses it."""
    others = [WHOLE, _model_folder.INDEX, ADAPTER_CONFIG]
    others.remove(ADAPTER_CONFIG if entry == ADAPTER_WEIGHTS else entry)
    if (folder / "shard-00000.safetensors").exists():
        others.append("checkpoint.json")
    for other in others:
        if (folder / other).exists():
            raise ValueError(
                f"{folder} holds weights in another form ({other}); remove them, or export to "
                "another folder"
            )
    folder.mkdir(parents=True, exist_ok=True)
    # A draft that nobody has locked was left by an export that was killed.
    for path in folder.glob(_DRAFT_PREFIX + "*"):
        with contextlib.suppress(OSError), path.open("r+b") as file:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink()


@contextlib.contextmanager
def draft(folder: Path) -> Iterator[IO[bytes]]:
    """Yields a new file, which is removed afterwards unless `commit` has given it a name."""
    path = folder / (_DRAFT_PREFIX + uuid.uuid4().hex)
    try:
        with path.open("x+b") as file:
            with contextlib.suppress(OSError):
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield file
    finally:
        path.unlink(missing_ok=True)


def _holds_earlier_model(folder: Path, names: Mapping[str, object]) -> bool:
    if (folder / ADAPTER_CONFIG).exists() or (folder / ADAPTER_WEIGHTS).exists():
        return True
    try:
        keys = set(json.loads((folder / CONFIG).read_bytes()))
    except (OSError, ValueError, TypeError):
        return False
    # Only an export's config has both names of the dtype; the user's may stay beside an archive's.
    has_config = CONFIG in names or ADAPTER_CONFIG in names
    return keys >= ({"model_type"} if has_config else {"dtype", "torch_dtype"})


def commit(folder: Path, drafts: Mapping[str, IO[bytes]], entry: str) -> list[str]:
    """Replaces an earlier export by the drafts, and returns warnings.

    `entry` goes first and comes last, so that an interrupted export cannot be loaded.
    """
    for file in drafts.values():
        file.flush()
        os.fsync(file.fileno())
    stale = []
    if _holds_earlier_model(folder, drafts):
        present = [file.name for file in folder.iterdir() if not file.is_dir()]
        present += _model_folder.chat_templates(folder)
        loaded = (name for name in present if name == CONFIG or _model_folder.is_loaded(name))
        stale = sorted(name for name in loaded if name not in drafts)
    for name in stale:
        (folder / name).replace(folder / f"{name}.stale")
    had_index = entry == _model_folder.INDEX and (folder / entry).exists()
    (folder / entry).unlink(missing_ok=True)
    for path in folder.glob("model-[0-9]*-of-[0-9]*.safetensors") if had_index else ():
        path.unlink()
    for name in sorted(drafts, key=lambda name: name == entry):
        (folder / name).parent.mkdir(exist_ok=True)
        os.replace(drafts[name].name, folder / name)
    if not stale:
        return []
    return [
        f"{folder} held files of an earlier model, whose names now end in .stale: {listed(stale)}"
    ]
