"""Packs a folder of images into the zip file that a job's `data.images` uploads."""

import collections
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path

from lockstep._errors import listed

_MAX_DEPTH = 16  # The limit also ends a cycle of symbolic links.


def _is_mac_metadata(path: Path) -> bool:
    return path.name in ("__MACOSX", ".DS_Store") or path.name.startswith("._")


def _is_hidden(path: Path) -> bool:
    return path.name.startswith(".")


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in (".jpg", ".jpeg", ".png", ".webp")


def _entries(folder: Path, depth: int = 0) -> Iterator[Path]:
    """Yields all that is below `folder`, except what is inside a hidden folder."""
    if depth > _MAX_DEPTH:
        raise ValueError(f"{folder} is nested more than {_MAX_DEPTH} deep")
    for path in folder.iterdir():
        if _is_mac_metadata(path):
            continue
        yield path
        if path.is_dir() and not _is_hidden(path):
            yield from _entries(path, depth + 1)


def _check(folder: Path, classes: set[Path], images: set[Path]) -> None:
    filled = {folder / image.relative_to(folder).parts[0] for image in images}
    faults = [
        f"the class {path} has no JPEG, PNG or WebP file; remove the folder"
        for path in sorted(classes - filled)
    ]
    faults += [f"{path} is not a regular file" for path in sorted(images) if not path.is_file()]
    if faults:
        heading = f"{len(faults)} things are wrong:\n  " if len(faults) > 1 else ""
        raise ValueError(heading + listed(faults, "\n  "))
    if not images:
        raise ValueError(
            f"{folder} has no folder of images; put them in a folder for each class, or all in one"
        )


def classes(folder: Path) -> list[str]:
    """Lists the names of the classes, without looking into their folders."""
    inner = (path for path in folder.iterdir() if path.is_dir())
    return sorted(
        path.name for path in inner if not _is_hidden(path) and not _is_mac_metadata(path)
    )


def pack(folder: Path, target: Path) -> None:
    """Writes the images below `folder` to the zip file `target`.

    Hidden files and folders are left out with a warning. So is every file that is not named as a
    JPEG, PNG or WebP within the folder of a class.
    """
    entries = set(_entries(folder))
    hidden = set(filter(_is_hidden, entries))
    folders = {path for path in entries - hidden if path.is_dir()}
    files = entries - hidden - folders
    images = {path for path in files if path.parent != folder and _is_image(path)}
    _check(folder, {path for path in folders if path.parent == folder}, images)
    if strays := files - images:
        kinds = collections.Counter(sorted(path.suffix.lower() for path in strays)).most_common()
        counts = listed(f"{count} {suffix or 'with no extension'}" for suffix, count in kinds)
        message = (
            f"{folder}: left out {len(strays)} file{'s' * (len(strays) > 1)} ({counts}), such as "
            f"{min(strays).relative_to(folder)}; only .jpg, .jpeg, .png and .webp files in a "
            "class's folder are used"
        )
        warnings.warn(message, stacklevel=3)
    if hidden:
        names = listed(path.relative_to(folder) for path in sorted(hidden))
        warnings.warn(f"{folder}: left out what is hidden: {names}", stacklevel=3)
    with zipfile.ZipFile(target, "w") as archive:
        for image in sorted(images):
            entry = zipfile.ZipInfo(f"images/{image.relative_to(folder).as_posix()}")
            archive.writestr(entry, image.read_bytes())
