"""What the parts of the judge find."""

from dataclasses import dataclass

# A script's error counts once it is this many times what rounding causes in the reference.
MARGIN = 30.0

_PHASES = ("INITIAL_STATE", "BATCH", "LOSS", "GRADIENT", "NORM", "PARAMETER")


@dataclass
class Finding:
    """A fault, or something that may be one. The fields but the first two are `v1.Difference`'s."""

    reason: str
    is_certain: bool
    step: int
    phase: str
    tensor: str
    explanation: str
    pattern: str | None = None
    ratio: float | None = None
    distance: float | None = None
    rank: int | None = None

    def order(self) -> tuple[bool, int, int]:
        """Sorts the faults before the doubts, and each by when it shows."""
        return not self.is_certain, self.step, _PHASES.index(self.phase)


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number} {noun if number == 1 else plural or noun + 's'}"
