"""Finds the files that a `data.dataset` names, and their formats."""

import glob
import os
from dataclasses import dataclass
from pathlib import Path

from lockstep._errors import PreparationError, listed

_FORMATS = {
    ".arrow": "arrow",
    ".csv": "csv",
    ".feather": "arrow",
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
    ".parquet": "parquet",
    ".tsv": "tsv",
    ".txt": "text",
}
_COMPRESSIONS = {".bz2": "bz2", ".gz": "gzip", ".lz4": "lz4", ".xz": "xz", ".zst": "zstd"}
# The `datasets` library writes these beside the rows.
_DESCRIPTIONS = ("dataset_dict.json", "dataset_info.json", "dataset_infos.json", "state.json")
_SPLITS = {"train", "test", "validation", "valid", "val", "dev"}


@dataclass
class DataFile:
    path: Path
    format: str
    compression: str | None


def _recognise(path: Path) -> DataFile | None:
    compression = _COMPRESSIONS.get(path.suffix.lower())
    kind = _FORMATS.get((path.with_suffix("") if compression else path).suffix.lower())
    return DataFile(path, kind, compression) if kind else None


def _below(folder: Path) -> list[Path]:
    inner = (path for path in folder.rglob("*") if path.is_file())
    return [
        path
        for path in inner
        if not any(part.startswith((".", "__MACOSX")) for part in path.relative_to(folder).parts)
    ]


def _refuse_mixed_splits(folder: Path, files: list[DataFile]) -> None:
    """Refuses a folder that holds a test set beside the training set, as a download does."""
    parts = {part for file in files for part in file.path.relative_to(folder).parts}
    splits = {part.lower().replace("_", "-").replace(".", "-").split("-")[0] for part in parts}
    if len(splits := splits & _SPLITS) > 1:
        raise PreparationError(
            f"{folder} holds the splits {listed(sorted(splits))}; name the files of one, or take "
            f"them all with the glob {folder}/**"
        )


def find_files(pattern: str, folder: Path) -> tuple[list[DataFile], list[str]]:
    """Returns the files in the order of their paths, and a warning of any that are left out."""
    if "://" in pattern:
        raise PreparationError(
            f"{pattern} is not on this host. Download it, or run `lockstep prepare` where it is "
            "and give the result as data.prepared"
        )
    location = folder / os.path.expanduser(pattern)
    if location.exists():
        paths = _below(location) if location.is_dir() else [location]
    else:
        matches = glob.glob(os.path.expanduser(pattern), root_dir=folder, recursive=True)
        paths = [folder / match for match in matches if (folder / match).is_file()]
    if not paths:
        raise PreparationError(f"{location} names no file")
    if paths != [location]:
        paths = sorted(path for path in paths if path.name not in _DESCRIPTIONS)
    files = [file for path in paths if (file := _recognise(path))]
    if not files:
        raise PreparationError(
            f"{location} has no file whose name ends in {listed(_FORMATS)}, or in one of those "
            f"and then {listed(_COMPRESSIONS)}"
        )
    if len(formats := {file.format for file in files}) > 1:
        raise PreparationError(
            f"{location} has files of several formats ({listed(sorted(formats))}); choose some "
            f"with a glob such as *{files[0].path.suffix}"
        )
    if location.is_dir():
        _refuse_mixed_splits(location, files)
    others = [path.name for path in paths if not _recognise(path)]
    return files, [f"left out {listed(others)}, of no known format"] if others else []
