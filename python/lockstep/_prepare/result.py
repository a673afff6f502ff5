"""A job as it is being prepared. A job here is a `JobSpec` in Protocol Buffers' JSON form."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lockstep._errors import PreparationError, summary

Message = dict[str, Any]


@dataclass
class PreparedJob:
    job: Message
    # Where the files lie for the paths that are new in `job`.
    locations: dict[str, Path] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def locate(self, path: str, folder: Path) -> Path:
        """Returns where a path of `job` lies. A relative one starts at `folder`."""
        return self.locations.get(path) or folder / os.path.expanduser(path)

    def warn(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings.append(warning)


@contextlib.contextmanager
def within(place: str) -> Iterator[None]:
    """Puts the job's field before an error."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise PreparationError(
            f"{place} needs the Python package {error.name}; run `pip install 'lockstep[all]'`"
        ) from error
    except PreparationError as error:
        raise PreparationError(f"{place}: {error}") from error
    except (OSError, ValueError) as error:
        raise PreparationError(f"{place}: {summary(error)}") from error


def in_root(path: str) -> bool:
    return path.startswith("root://")
