"""Packs a folder of images into the zip file that a job's `data.images` uploads."""

import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path

_MAX_DEPTH = 16  # The limit also ends a cycle of symbolic links.


def _files(folder: Path, depth: int = 0) -> Iterator[Path]:
    if depth > _MAX_DEPTH:
        raise ValueError(f"{folder} is nested more than {_MAX_DEPTH} deep")
    for path in folder.iterdir():
        if path.name.startswith(".") or path.name == "__MACOSX":
            continue
        if not path.is_dir():
            yield path
            continue
        below = list(_files(path, depth + 1))
        if depth == 0 and not any(map(_is_image, below)):
            raise ValueError(f"the class {path} has no JPEG or PNG file; remove the folder")
        yield from below


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in (".jpg", ".jpeg", ".png")


def pack(folder: Path, target: Path) -> None:
    """Writes the images below `folder` to the zip file `target`.

    Hidden files are left out. So, with a warning, is every file that is not a JPEG or PNG within
    the folder of a class.
    """
    files = set(_files(folder))
    images = {path for path in files if path.parent != folder and _is_image(path)}
    if not images:
        raise ValueError(f"{folder} has no folder of JPEG or PNG files")
    if strays := files - images:
        message = f"{folder}: left out {len(strays)} files, such as {min(strays)}"
        warnings.warn(message, stacklevel=3)
    with zipfile.ZipFile(target, "w") as archive:
        for image in sorted(images):
            entry = zipfile.ZipInfo(f"images/{image.relative_to(folder).as_posix()}")
            archive.writestr(entry, image.read_bytes())
