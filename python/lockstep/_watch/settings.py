"""What `lockstep check` tells the script's processes, and the files in which they answer."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

_VARIABLE = "LOCKSTEP_CHECK"


@dataclass(frozen=True)
class Settings:
    # A new folder that all processes share.
    folder: Path
    steps: int
    # Whether this is the run without 16-bit types, dropout and torch.compile.
    lifts: bool

    @staticmethod
    def from_environment(environment: Mapping[str, str]) -> "Settings":
        folder, steps, lifts = json.loads(environment[_VARIABLE])
        return Settings(Path(folder), steps, lifts)

    def as_environment(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps([str(self.folder), self.steps, self.lifts])}

    @property
    def python_path(self) -> Path:
        return self.folder / "python"

    @property
    def run_folder(self) -> Path:
        return self.folder / ("lifted" if self.lifts else "as-it-is")

    @property
    def weights_folder(self) -> Path:
        return self.run_folder / "weights"

    @property
    def records_folder(self) -> Path:
        """`check` keeps touching this folder. Ranks that are done exit once it no longer does."""
        return self.run_folder / "records"

    def step_file(self, step: int, rank: int) -> Path:
        return self.records_folder / f"{step}-{rank}.step"

    def end_file(self, rank: int) -> Path:
        """A rank writes this last. It holds a JSON list: the number of ranks, the obstacle that
        stopped the rank early, and whether a lifted run may get past that."""
        return self.records_folder / f"{rank}.end"
