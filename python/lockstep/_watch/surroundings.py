"""What a call depends on besides its arguments, and where in the user's source it stands."""

import contextlib
import functools
import itertools
import linecache
import os
import random
import re
import sys
import traceback
from dataclasses import dataclass
from types import CodeType

import torch

_DEVICES = ("cpu", "cuda")
_NUMBER = re.compile(r"(?<![\w.\[])(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?")
_LIBRARIES = tuple(
    os.path.dirname(file) + os.sep for file in (torch.__file__, os.path.dirname(__file__))
)


@dataclass(frozen=True)
class Origin:
    """The innermost line on the stack that is neither PyTorch's nor ours."""

    file: str
    line: int

    @staticmethod
    def of_caller() -> "Origin":
        frame = sys._getframe()
        while frame.f_back is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
            frame = frame.f_back
        return Origin(frame.f_code.co_filename, frame.f_lineno)

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    def spells(self, number: float) -> bool:
        """Whether the number is written out on this very line."""
        return any(float(match) == abs(number) for match in _NUMBER.findall(self.text))

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"


@functools.cache
def _position(code: CodeType, offset: int) -> object:
    """The offset of a call changes when Python specialises it, but its columns do not."""
    if sys.version_info < (3, 11):
        return offset
    return next(itertools.islice(code.co_positions(), max(offset, 0) // 2, None))


def hash_of_stack() -> int:
    """Equal for two calls that were reached through the same calls, as those of one loop are."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return hash(tuple((f.f_code, _position(f.f_code, f.f_lasti)) for f in frames))


class RandomState:
    """The state of the global generators of PyTorch, Python and NumPy."""

    def __init__(self) -> None:
        self._cpu = torch.get_rng_state()
        self._cuda = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
        self._python = random.getstate()
        numpy = sys.modules.get("numpy.random")
        self._numpy = numpy and (numpy, numpy.get_state())

    def restore(self) -> None:
        torch.set_rng_state(self._cpu)
        if self._cuda is not None:
            torch.cuda.set_rng_state(self._cuda)
        random.setstate(self._python)
        if self._numpy:
            self._numpy[0].set_state(self._numpy[1])

    def has_moved(self) -> bool:
        """Whether PyTorch has drawn a number since."""
        if self._cuda is not None and not torch.equal(self._cuda, torch.cuda.get_rng_state()):
            return True
        return not torch.equal(self._cpu, torch.get_rng_state())


def autocast_types() -> dict[str, torch.dtype]:
    """Returns autocast's type for each kind of device on which it is enabled."""
    return {
        kind: torch.get_autocast_dtype(kind) for kind in _DEVICES if torch.is_autocast_enabled(kind)
    }


def autocast(types: dict[str, torch.dtype]) -> contextlib.ExitStack:
    """Enters the state that `autocast_types` returned."""
    stack = contextlib.ExitStack()
    for kind in {*types, *autocast_types()}:
        stack.enter_context(torch.autocast(kind, types.get(kind), enabled=kind in types))
    return stack
