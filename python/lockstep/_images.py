"""Packs a folder of images as the coordinator takes it."""

import os
import warnings
import zipfile
from pathlib import Path


def pack(folder: Path, target: Path) -> None:
    """Hidden files are left out, and with a warning all that is no JPEG or PNG in a class."""
    images: list[Path] = []
    strays: list[Path] = []
    for name, folders, names in os.walk(folder, followlinks=True):
        parent = Path(name)
        folders[:] = [name for name in folders if not name.startswith(".") and name != "__MACOSX"]
        for path in (parent / name for name in names if not name.startswith(".")):
            is_image = parent != folder and path.suffix.lower() in (".jpg", ".jpeg", ".png")
            (images if is_image else strays).append(path.relative_to(folder))
    if not images:
        raise ValueError(f"{folder} has no folder of JPEG or PNG files")
    if strays:
        warnings.warn(f"{folder}: left out {len(strays)} files, such as {strays[0]}", stacklevel=3)
    with zipfile.ZipFile(target, "w") as archive:
        for image in sorted(images):
            archive.writestr(
                zipfile.ZipInfo(f"images/{image.as_posix()}"), (folder / image).read_bytes()
            )
