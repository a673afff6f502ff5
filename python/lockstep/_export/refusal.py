"""The error of an export, and the means to name the user's module and source line in it."""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import torch

# Frames in these folders are never the place that a user has to change.
_LIBRARIES = tuple(
    f"{folder}/" for folder in (Path(torch.__file__).parent, Path(__file__).parents[1])
)
_STANDARD_LIBRARY = Path(inspect.__file__).parent

Stack = Iterable[tuple[FrameType, int]]


class ExportError(ValueError):
    """The model cannot be saved as an archive that trains as it does in PyTorch."""


def is_users_file(name: str) -> bool:
    """Whether a source file belongs to the user or to a model library, such as Transformers."""
    if name.startswith((*_LIBRARIES, "<eval_with_key>", "<frozen ")):
        return False
    return not name.startswith(f"{_STANDARD_LIBRARY}/") or "site-packages" in name


def frames_from(frame: FrameType | None) -> Iterator[tuple[FrameType, int]]:
    """Yields a frame and its callers, each with its current line."""
    while frame is not None:
        yield frame, frame.f_lineno
        frame = frame.f_back


def users_line(stack: Stack) -> tuple[str, int] | None:
    """Returns the file and the line of the first of the frames that is the user's."""
    for frame, line in stack:
        if is_users_file(frame.f_code.co_filename):
            return frame.f_code.co_filename, line
    return None


def describe_module(path: str, module: torch.nn.Module) -> str:
    return f"{path or 'the model'} ({type(module).__name__})"


def describe_place(model: torch.nn.Module, stack: Stack) -> str:
    """Names the innermost module and the user's innermost line in `stack`, which begins there."""
    stack = list(stack)
    paths = {id(module): path for path, module in model.named_modules()}
    owners = (frame.f_locals.get("self") for frame, _ in stack)
    module: Any = next((owner for owner in owners if id(owner) in paths), None)
    place = "the loss" if module is None else describe_module(paths[id(module)], module)
    line = users_line(stack)
    return place if line is None else f"{place}, at {line[0]}:{line[1]}"


def describe_function(function: Any) -> str:
    """Names a function with the line of its definition, if it has one."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None:
        return repr(function)
    return f"{function.__qualname__}, at {code.co_filename}:{code.co_firstlineno}"


def find_change(model: torch.nn.Module, run: Callable[[], object], read: Callable[[], Any]) -> str:
    """Calls `run`, and names the first of the user's lines that changes the result of `read`."""
    before = read()
    last: list[tuple[FrameType, int]] = []
    places: list[str] = []

    def follow(frame: FrameType, event: str, _: object) -> Any:
        if places or not is_users_file(frame.f_code.co_filename):
            return None
        if read() != before:
            places.append(describe_place(model, last))
        # After a return, the caller's line goes on.
        last[:] = frames_from(frame.f_back if event == "return" else frame)
        return follow

    usual = sys.gettrace()
    sys.settrace(follow)
    try:
        run()
    finally:
        sys.settrace(usual)
    return places[0] if places else "the model"
