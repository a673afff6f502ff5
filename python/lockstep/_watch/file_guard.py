"""Keeps a checked script from changing the user's files, such as its checkpoints.

A file that was there before the run is never touched: writes go to a copy, which the script then
reads too, and a removal is ignored. New files are made where the script wants them, and are noted
so that they can be removed after the run. All processes of a run share these copies and notes.
"""

import builtins
import contextlib
import functools
import hashlib
import io
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath
from types import ModuleType
from typing import Any

from lockstep._watch.patching import when_imported, wrap

_open, _rename = open, os.rename
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT
_CACHE_VARIABLES = (
    "HF_HOME",
    "HF_HUB_CACHE",
    "HF_DATASETS_CACHE",
    "TORCH_HOME",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
)


def _unguarded_folders() -> list[str]:
    cache = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    folders = ["/dev", "/proc", "/sys", "~/.triton"]
    folders += [f"{cache}/{name}" for name in ("huggingface", "torch", "torch_extensions")]
    folders += filter(None, map(os.environ.get, _CACHE_VARIABLES))
    return [os.path.expanduser(folder) for folder in folders]


def _is_path(value: object) -> bool:
    return isinstance(value, (str, bytes, os.PathLike))


def _resolved(path: Any, folder: int | None = None, follows_link: bool = False) -> str:
    text = os.path.join("" if folder is None else f"/proc/self/fd/{folder}", os.fsdecode(path))
    parent, name = os.path.split(text.rstrip("/"))
    if follows_link or name in ("", ".", ".."):
        return os.path.realpath(text)
    return os.path.join(os.path.realpath(parent), name)


def _with_contents(path: str) -> Iterator[str]:
    yield path
    if not os.path.islink(path):
        for parent, folders, files in os.walk(path):
            yield from (os.path.join(parent, name) for name in folders + files)


class FileGuard:
    def __init__(self, run_folder: Path, exempt: Path) -> None:
        self._notes = run_folder / "files"
        folders = [*_unguarded_folders(), str(exempt)]
        self._unguarded = tuple(os.path.realpath(folder) + "/" for folder in folders)

    def make_folder(self) -> None:
        self._notes.mkdir()

    def remove_new_files(self) -> None:
        """Call this when the run's processes are gone. A folder with others' files in it stays."""
        paths = [os.fsdecode(note.read_bytes()) for note in self._notes.glob("*.new")]
        # A folder of the run's may since have become a link to one of the user's.
        for path in sorted((path for path in paths if _resolved(path) == path), reverse=True):
            with contextlib.suppress(OSError):
                (os.rmdir if os.path.isdir(path) and not os.path.islink(path) else os.unlink)(path)

    def install(self) -> None:
        def guard(owner: object, name: str, around: Callable[..., Any]) -> None:
            # Like a built-in function, a partial does not become a method in a class.
            original = getattr(owner, name)
            setattr(owner, name, functools.wraps(original)(functools.partial(around, original)))
            for supported in (os.supports_dir_fd, os.supports_follow_symlinks, os.supports_fd):
                if original in supported:
                    supported.add(getattr(owner, name))

        for owner in (builtins, io):
            guard(owner, "open", self._open_stream)
        guard(os, "open", self._open_descriptor)
        guard(os, "truncate", lambda cut, path, length: cut(self._to_write(path, True), length))
        guard(os, "mkdir", self._make)
        for name in ("chmod", "chown", "utime"):
            guard(os, name, self._change_attribute)
        for name in ("symlink", "link"):
            guard(os, name, self._link)
        for name in ("rename", "replace"):
            guard(os, name, self._move)
        for name in ("remove", "unlink", "rmdir"):
            guard(os, name, self._remove)
        # These libraries open their files in native code.
        when_imported("torch.serialization", self._guard_torch)
        when_imported("torch.jit", self._guard_torchscript)
        when_imported("torch.export", self._guard_torch)
        when_imported("safetensors", self._guard_safetensors)
        when_imported("sqlite3.dbapi2", lambda module: wrap(module, "connect", self._connect))

    def _save(self, original: Any, obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        return original(obj, self._to_write(f, False), *args, **kwargs)

    def _load(self, original: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        return original(self._to_read(f), *args, **kwargs)

    def _guard_torch(self, module: ModuleType) -> None:
        wrap(module, "save", self._save)
        wrap(module, "load", self._load)

    def _guard_torchscript(self, module: ModuleType) -> None:
        for kind in (module.ScriptModule, module.RecursiveScriptModule):
            wrap(kind, "save", self._save)
        wrap(module, "load", self._load)

    def _connect(self, original: Any, database: Any, *args: Any, **kwargs: Any) -> Any:
        name = os.fsdecode(database)
        if name in ("", ":memory:") or name.startswith("file:"):
            return original(database, *args, **kwargs)
        for suffix in ("-journal", "-wal", "-shm"):
            self._creates(_resolved(name, follows_link=True) + suffix)
        return original(self._to_write(name, True), *args, **kwargs)

    def _guard_safetensors(self, module: ModuleType) -> None:
        def save(original: Any, tensors: Any, filename: Any, *args: Any, **kwargs: Any) -> Any:
            return original(tensors, self._to_write(filename, False), *args, **kwargs)

        def load(original: Any, filename: Any, *args: Any, **kwargs: Any) -> Any:
            return original(self._to_read(filename), *args, **kwargs)

        wrap(module, "serialize_file", save)
        wrap(module, "safe_open", load)

    def _note_of(self, path: str, kind: str) -> str:
        return f"{self._notes}/{hashlib.sha256(os.fsencode(path)).hexdigest()}.{kind}"

    def _has_note(self, path: str, kind: str) -> bool:
        return os.path.lexists(self._note_of(path, kind))

    def _is_guarded(self, path: str) -> bool:
        return not (path + "/").startswith(self._unguarded) and "/torchinductor_" not in path

    def _note(self, path: str, kind: str) -> None:
        if self._is_guarded(path):
            with _open(self._note_of(path, kind), "wb") as note:
                note.write(os.fsencode(path))

    def _is_users(self, path: str) -> bool:
        # A note is written before its file, so another process cannot come between the two tests.
        if not self._is_guarded(path) or not os.path.lexists(path):
            return False
        return not any(self._has_note(str(p), "new") for p in (path, *PurePath(path).parents))

    def _to_read(self, path: Any, folder: int | None = None) -> Any:
        if not _is_path(path):
            return path
        copy = self._note_of(_resolved(path, folder, follows_link=True), "copy")
        return copy if os.path.lexists(copy) else path

    def _to_write(self, path: Any, keeps_content: bool, folder: int | None = None) -> Any:
        if not _is_path(path):
            return path
        real = _resolved(path, folder, follows_link=True)
        if not os.path.lexists(real):
            self._note(real, "new")
        if not self._is_users(real) or not os.path.isfile(real):
            return path
        copy = self._note_of(real, "copy")
        if keeps_content and not os.path.lexists(copy) and not self._has_note(real, "removed"):
            draft = f"{copy}.{os.getpid()}"
            shutil.copyfile(real, draft)
            _rename(draft, copy)
        return copy

    def _open_stream(self, original: Any, file: Any, mode: str = "r", *a: Any, **k: Any) -> Any:
        writes = any(letter in mode for letter in "wax+")
        path = self._to_write(file, "w" not in mode) if writes else self._to_read(file)
        return original(path, mode, *a, **k)

    def _open_descriptor(
        self, original: Any, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None
    ) -> Any:
        if flags & _WRITES:
            chosen = self._to_write(path, not flags & os.O_TRUNC or bool(flags & os.O_EXCL), dir_fd)
            flags |= os.O_CREAT if chosen is not path else 0
        else:
            chosen = self._to_read(path, dir_fd)
        return original(chosen, flags, mode, dir_fd=dir_fd)

    def _change_attribute(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        follows = kwargs.get("follow_symlinks", True)
        if not _is_path(path) or not self._is_users(_resolved(path, kwargs.get("dir_fd"), follows)):
            original(path, *args, **kwargs)

    def _creates(self, path: str) -> bool:
        """Notes a new path. Returns False if it replaces one whose removal was ignored."""
        if not os.path.lexists(path):
            self._note(path, "new")
        return not self._has_note(path, "removed")

    def _make(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        if self._creates(_resolved(path, kwargs.get("dir_fd"))):
            original(path, *args, **kwargs)

    def _link(self, original: Any, src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
        if not self._creates(_resolved(dst, kwargs.get("dir_fd", kwargs.get("dst_dir_fd")))):
            return
        # A write through a second name would change the user's file.
        source = _resolved(src, kwargs.get("src_dir_fd"), follows_link=True)
        if original.__name__ == "link" and self._is_users(source):
            target = _resolved(dst, kwargs.get("dst_dir_fd"))
            with _open(self._to_read(source), "rb") as old, _open(target, "xb") as new:
                shutil.copyfileobj(old, new)
        else:
            original(src, dst, *args, **kwargs)

    def _remove(self, original: Any, path: Any, *, dir_fd: int | None = None) -> None:
        real = _resolved(path, dir_fd)
        if not self._is_users(real):
            original(path, dir_fd=dir_fd)
            return
        self._note(real, "removed")
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._note_of(real, "copy"))

    def _move(self, original: Any, src: Any, dst: Any, **folders: int | None) -> None:
        source = _resolved(src, folders.get("src_dir_fd"))
        target = _resolved(dst, folders.get("dst_dir_fd"))
        if source == target or not os.path.lexists(source):
            original(src, dst, **folders)
        elif not any(map(self._is_users, (target, *_with_contents(source)))):
            for path in _with_contents(source):
                self._note(target + path.removeprefix(source), "new")
            original(src, dst, **folders)
        # The calls below are guarded themselves, so they leave the user's files as they are.
        elif os.path.islink(source):
            if os.path.lexists(target):
                os.unlink(target)
            os.symlink(os.readlink(source), target)
            os.unlink(source)
        elif os.path.isdir(source):
            os.makedirs(target, exist_ok=True)
            for name in os.listdir(source):
                os.rename(os.path.join(source, name), os.path.join(target, name))
            os.rmdir(source)
        else:
            shutil.copyfile(source, target)
            os.unlink(source)
