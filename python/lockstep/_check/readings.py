"""Decides the weight that each micro-batch has in one loss over all of a step's samples.

For a mean, that is its share of the elements. But a script does not say by what its sums should be
divided, or which of its constants are its recipe. Each answer to that is a *reading* of the loss.
No reading lets the result depend on how the samples are divided among ranks and micro-batches.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace

from lockstep._watch.records import MicroBatch, Step, Term

_UNDIVIDED = "nothing"
_MAIN_FUNCTIONS = ("counted", "cross_entropy", "nll_loss")


@dataclass(eq=False)
class Piece:
    """A term of one micro-batch."""

    rank: int
    # The micro-batch's index on its rank, and the term's index in it.
    index: int
    place: int
    micro_batch: MicroBatch
    term: Term

    def count(self, name: str = "") -> float:
        counts = self.term.counts
        return counts.get(name, next(iter(counts.values())))

    @property
    def size(self) -> float:
        """What the script's reduction has divided the term's sum by."""
        return 1.0 if self.term.kind == "sum" else self.count()

    @property
    def written_weight(self) -> float:
        """The script's factor on the result of its reduction, be that a mean or a sum."""
        return self.term.coefficient * self.size

    def factor(self, name: str) -> float:
        return self.term.factors.get(name, self.term.factors["own"])


def distinct_ranks(ranks: list[Step]) -> list[int]:
    """Leaves out the ranks that repeat another's work, as those of tensor parallelism do."""
    first: dict[Hashable, int] = {}
    for rank, step in enumerate(ranks):
        first.setdefault(tuple((m.digest, m.exact_loss) for m in step.micro_batches), rank)
    return list(first.values())


def pieces_of(ranks: list[Step]) -> list[Piece]:
    return [
        Piece(rank, index, place, micro_batch, term)
        for rank in distinct_ranks(ranks)
        for index, micro_batch in enumerate(ranks[rank].micro_batches)
        for place, term in enumerate(micro_batch.terms)
    ]


def count_micro_batches(pieces: list[Piece]) -> int:
    return len({id(piece.micro_batch) for piece in pieces})


def _is_uniform(values: list[float]) -> bool:
    return all(math.isclose(value, values[0], rel_tol=1e-6) for value in values)


@dataclass(frozen=True)
class Reading:
    # If set, the loss is what the script calls backward on, as it has one micro-batch in a step.
    is_as_written: bool = False
    # Terms of one function are one part of the loss. With "site" or "place", those that differ in
    # their line, or in their place in a micro-batch's loss, are parts of their own.
    split_by: str = ""
    # What the main part is divided by if it is a sum, and which of its factors are the recipe.
    count: str = ""
    factor: str = "own"
    # Whether the other parts are weighted by the main part's counts, instead of by their own.
    follows_main: bool = False
    # Whether the main part's mean also counts the micro-batches that have only other parts, as when
    # tasks take turns.
    spans_step: bool = False

    def parts(self, pieces: list[Piece]) -> list[list[Piece]]:
        """Returns the pieces of each part of the loss, those of the main part first."""
        parts: dict[Hashable, list[Piece]] = defaultdict(list)
        for piece in pieces:
            split = {"": None, "site": piece.term.site, "place": piece.place}[self.split_by]
            parts[piece.term.key, split].append(piece)

        def importance(part: list[Piece]) -> tuple[bool, bool, float]:
            term = part[0].term
            size = sum(abs(piece.term.coefficient * piece.term.total) for piece in part)
            return term.key.startswith(_MAIN_FUNCTIONS), term.kind != "opaque", size

        return sorted(parts.values(), key=importance, reverse=True)

    def weights(self, pieces: list[Piece]) -> dict[Piece, float] | None:
        """Returns the factor on each piece's sum, or nothing if the reading does not apply."""
        if self.is_as_written or not pieces:
            return {piece: piece.term.coefficient for piece in pieces}
        main, *others = self.parts(pieces)
        factors = [piece.factor(self.factor) for piece in main]
        if not _is_uniform(factors) and not self._may_vary(main):
            return None
        counts = [piece.count(self.count) for piece in main]
        is_undivided = self.count == _UNDIVIDED and main[0].term.kind == "sum"
        weight = 1 / (1 if is_undivided else sum(counts) or 1)
        if self.spans_step:
            weight *= count_micro_batches(main) / count_micro_batches(pieces)
        weights = {
            piece: math.copysign(weight * factor, main[0].term.coefficient)
            for piece, factor in zip(main, factors, strict=True)
        }

        # The other parts keep the total weight that the script gives them beside the main one.
        written = sum(p.term.coefficient * count for p, count in zip(main, counts, strict=True))
        right = sum(weights[piece] * count for piece, count in zip(main, counts, strict=True))
        averaging = right / written if written else weights[main[0]]
        shares: dict[int, float] = defaultdict(float)
        for piece, count in zip(main, counts, strict=True):
            shares[id(piece.micro_batch)] += count
        for part in others:
            sizes = [piece.size for piece in part]
            total = sum(piece.written_weight for piece in part)
            wanted = [shares[id(p.micro_batch)] for p in part] if self.follows_main else sizes
            if self._may_vary(part):
                wanted = [w * p.factor(self.factor) for w, p in zip(wanted, part, strict=True)]
            for piece, size, share in zip(part, sizes, wanted, strict=True):
                weights[piece] = averaging * total * share / (sum(wanted) or 1) / size
        return weights

    def _may_vary(self, part: list[Piece]) -> bool:
        """Whether the part may have another weight in each micro-batch, as under mixup. A sum's
        multiplier may be the inverse of its count, so the counts must then be equal."""
        is_mean = part[0].term.kind == "mean"
        return self.factor == "multipliers" and (is_mean or _is_uniform([p.count() for p in part]))


def _may_be_recipe(reading: Reading, steps: list[list[Piece]], ranks: int) -> bool:
    """A factor that is not a literal must be constant, and must not look like a slip."""
    if reading.factor not in ("fractions", "line"):
        return True
    mains = [reading.parts(pieces)[0][0] for pieces in steps if pieces]
    for piece in mains:
        alike = [other for other in mains if other.term.site == piece.term.site]
        if not _is_uniform([other.factor(reading.factor) for other in alike]):
            return False
    if reading.factor == "fractions":
        return True
    batches = max((1 + piece.index for pieces in steps for piece in pieces), default=1)
    return not any(
        math.isclose(piece.factor("line"), slip * piece.factor("spelled"))
        for piece in mains
        for slip in (batches, ranks, batches * ranks)
    )


def readings_of(
    steps: list[list[Piece]], ranks: int
) -> list[tuple[Reading, list[dict[Piece, float]]]]:
    """Returns the readings that differ, the plainest first, with their weights in each step."""
    if all(count_micro_batches(pieces) <= 1 for pieces in steps):
        readings = [Reading(is_as_written=True)]
    else:
        terms = [piece.term for pieces in steps for piece in pieces]
        counts = dict.fromkeys(["", *(name for term in terms for name in term.counts), _UNDIVIDED])
        if any(term.key.startswith("counted") for term in terms):
            counts = {"": None}
        factors = ("own", "spelled", "fractions", "weight", "multipliers", "line")
        choices = itertools.product(("", "site", "place"), counts, factors, (False, True))
        readings = [Reading(False, *choice) for choice in choices]
        readings += [replace(reading, spans_step=True) for reading in readings]
    found: dict[Hashable, tuple[Reading, list[dict[Piece, float]]]] = {}
    for reading in readings:
        weights = [reading.weights(pieces) for pieces in steps]
        applied = [step for step in weights if step is not None]
        if len(applied) == len(steps) and _may_be_recipe(reading, steps, ranks):
            key = tuple(f"{w[p]:.9g}" for w, ps in zip(applied, steps, strict=True) for p in ps)
            found.setdefault(key, (reading, applied))
    return list(found.values())
