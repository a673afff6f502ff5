"""Takes turns between Lockstep and PyTorch on one job, and checks that both train alike."""

import math
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import NamedTuple

from launch import Failure, Timing, time_lockstep, time_pytorch

# How far apart fp32 rounding may take the two sides' losses at any step: relatively, if above 1.
ROUNDING = 1e-4


@dataclass(frozen=True)
class Settings:
    lockstep: Path
    folder: Path
    repeats: int
    steps: int
    eager_only: bool


class Line(NamedTuple):
    """A line of the table."""

    work: str
    ours: str
    theirs: str
    result: str
    target: str
    met: bool
    notes: tuple[str, ...] = ()


@dataclass
class Contest:
    ours: list[Timing] = field(default_factory=list)
    # By mode. A mode that lost the first round has that one run.
    theirs: dict[str, list[Timing]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def gains(self, mode: str) -> list[float]:
        pairs = zip(self.ours, self.theirs[mode], strict=True)
        return [other.step_seconds / one.step_seconds for one, other in pairs]


def check_losses(one: Timing, other: Timing, tolerance: float, name: str) -> None:
    for step, losses in enumerate(zip(one.losses, other.losses, strict=True), start=1):
        if not math.isclose(*losses, rel_tol=tolerance, abs_tol=tolerance):
            raise Failure(
                f"the losses of Lockstep and {name} differ by more than {tolerance:g} at step "
                f"{step}\n{one.losses}\n{other.losses}"
            )


def hold(settings: Settings, job: Path, tolerance: float, repeats_slower: bool = False) -> Contest:
    """The first round has both of PyTorch's modes, and by default the others only the faster."""
    contest = Contest()
    modes = ["eager"] if settings.eager_only else ["eager", "compiled"]
    for _ in range(settings.repeats):
        contest.ours.append(time_lockstep(settings.lockstep, job))
        for mode in modes:
            try:
                timing = time_pytorch(job, mode)
            except Failure as failure:
                if mode == "eager" or mode in contest.theirs:
                    raise
                print(failure, file=sys.stderr)
                contest.notes.append(f"`torch.compile` failed: {failure.summary}")
                continue
            check_losses(contest.ours[-1], timing, tolerance, f"{mode} PyTorch")
            contest.theirs.setdefault(mode, []).append(timing)
        modes = list(contest.theirs) if repeats_slower else [first_round_order(contest)[0]]
    return contest


def first_round_order(contest: Contest) -> list[str]:
    """PyTorch's modes, the faster first."""
    return sorted(contest.theirs, key=lambda mode: contest.theirs[mode][0].step_seconds)


def step_seconds(runs: Iterable[Timing]) -> float:
    return median(run.step_seconds for run in runs)


def wall_seconds(runs: Iterable[Timing]) -> float:
    return median(run.wall_seconds for run in runs)


def peak_mib(runs: Iterable[Timing]) -> float:
    return median(run.peak_bytes for run in runs) / 2**20


def with_range(ratios: list[float]) -> str:
    return f"{median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"
