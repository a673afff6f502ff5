"""Sets up the dry GPU of tests/dry_gpu, and reads what it leaves."""

import json
from pathlib import Path
from typing import Any

Counts = dict[str, Any]


class DryGpu:
    """`library` is its libcuda.so.1, and `folder` is made for the ranks' shared state."""

    def __init__(self, library: Path, folder: Path) -> None:
        folder.mkdir(parents=True)
        self.folder = folder
        self.environment = {
            "LD_PRELOAD": str(library),
            "DRY_GPU_FOLDER": str(folder),
            # For the kernels that LibTorch compiles as they are first used.
            "PYTORCH_KERNEL_CACHE_PATH": str(folder.parent),
        }

    def findings(self) -> list[str]:
        path = self.folder / "findings"
        return path.read_text().splitlines() if path.exists() else []

    def counts(self, step: int) -> list[Counts]:
        """Of each process that has begun the step after it, the oldest first."""
        files = sorted(self.folder.glob("*.steps"), key=lambda path: int(path.stem))
        lines = [line for path in files for line in path.read_text().splitlines(keepends=True)]
        steps = [json.loads(line) for line in lines if line.endswith("\n")]
        return [counts for counts in steps if counts["step"] == step]

    def forget(self) -> None:
        """Drops the counts of the runs so far."""
        for path in self.folder.glob("*.steps"):
            path.unlink()
