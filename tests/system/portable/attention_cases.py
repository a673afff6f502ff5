"""Seeded calls of the engine's attention, and the textbook formula for each."""

import random
from dataclasses import dataclass

import kernels  # noqa: F401
import torch
from large_cases import numbers

# The seed, the counter, and the rows of a micro-batch that starts at row 2 of its batch.
PLACE = [11, 5, 2]


@dataclass
class Case:
    samples: int
    heads: int
    shared_heads: int
    queries: int
    keys: int
    size: int
    value_size: int
    is_causal: bool = True
    window: int = 0
    softcap: float | None = None
    has_sinks: bool = False
    dropout: float = 0
    # The start of each document in the rows laid end to end, and then their end.
    borders: list | None = None
    mask: torch.Tensor | None = None

    def inputs(self):
        query = numbers(self.samples, self.queries, self.heads, self.size).transpose(1, 2)
        key = numbers(self.samples, self.shared_heads, self.keys, self.size + 1)[..., 1:]
        value = numbers(self.samples, self.shared_heads, self.value_size, self.keys, 1)[..., 0].mT
        return [query, key, value] + [numbers(self.heads)] * self.has_sinks

    def place(self):
        return [*PLACE, self.samples, 0, 1, self.samples + 3]

    def attend(self, query, key, value, sinks=None):
        borders = self.borders and torch.tensor(self.borders, dtype=torch.int32)
        return torch.ops.lockstep.attention(
            *(query, key, value, self.mask, self.dropout, self.is_causal, None, True, True),
            *(self.place(), borders, self.softcap, sinks, self.window),
        )

    def visible(self):
        distances = torch.arange(self.queries)[:, None] - torch.arange(self.keys)
        visible = (distances >= 0) & (distances < (self.window or self.queries)) | (
            not self.is_causal
        )
        if self.borders is None:
            return visible
        tokens = torch.arange(self.samples * self.keys).view(self.samples, 1, -1)
        documents = torch.bucketize(tokens, torch.tensor(self.borders), right=True)
        return visible & (documents[..., None] == documents[:, :, None])

    def by_formula(self, query, key, value, sinks=None):
        key, value = (x.repeat_interleave(self.heads // self.shared_heads, 1) for x in (key, value))
        scores = query @ key.mT / self.size**0.5
        if self.softcap:
            scores = self.softcap * torch.tanh(scores / self.softcap)
        visible = self.visible()
        if self.mask is not None and self.mask.is_floating_point():
            scores = scores + self.mask
        elif self.mask is not None:
            visible = visible & self.mask
        terms = (scores.exp() * visible).contiguous()
        totals = terms.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
        weights = terms / totals.clamp_min(1e-100)
        return torch.ops.lockstep.dropout(weights, self.dropout, True, False, self.place()) @ value


def drawn(seed):
    draw = random.Random(seed)
    length = draw.choice([1, 2, 15, 16, 17, 63, 65, 129, 200, 301])
    shared, size = draw.choice([1, 2, 3]), draw.choice([1, 6, 16, 20, 64])
    case = Case(
        *(draw.choice([1, 3]), shared * draw.choice([1, 3]), shared, length, length),
        *(size, draw.choice([size, 7])),
        softcap=draw.choice([None, None, 1.5]),
        has_sinks=draw.random() < 0.3,
        dropout=draw.choice([0, 0, 0.3]),
    )
    kind = seed % 5
    if kind < 2:
        case.window = draw.choice([0, 1, 16, 37, 150])
    if kind == 1:
        tokens = case.samples * length
        starts = draw.sample(range(tokens), min(tokens, 3))
        case.borders = sorted({*starts, *range(0, tokens + 1, length)})
    if kind >= 2:
        case.keys, case.is_causal = draw.choice([1, 33, 140]), kind == 2
    if kind == 4:
        shape = draw.choice([(case.samples, 1, length), (case.heads, length), (case.samples, 1, 1)])
        mask = numbers(*shape, case.keys)
        case.mask = mask > 0.5 if draw.random() < 0.6 else mask
    return case
