"""The operators that a graph may call besides PyTorch's.

The engine has its own kernel for each; see worker/engine/archive/own_operators.cc. The bodies here
say in plain PyTorch what they compute, so that the code they replace can be checked against them.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils._python_dispatch import _disable_current_modes


@contextlib.contextmanager
def outside_trace() -> Iterator[None]:
    """Lets real tensors be computed with in the middle of a trace, from a fixed seed."""
    with torch._C.DisableTorchFunction(), _disable_current_modes(), torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        yield


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Attention over [rows, heads, length, size], whose mask is added to the scores."""
    sharing = query.shape[1] // key.shape[1]
    scores = query @ key.repeat_interleave(sharing, 1).mT * scale
    if softcap is not None:
        scores = (scores / softcap).tanh() * softcap
    if attn_mask is not None:
        scores = scores + attn_mask
    totals = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        totals = totals.logaddexp(sinks.view(-1, 1, 1))
    return F.dropout((scores - totals).exp(), dropout_p) @ value.repeat_interleave(sharing, 1)


def attend_causally(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor,
    position_ids: Tensor | None,
    window: int,
    dropout_p: float,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Each token sees the last `window` unmasked tokens of its document, or all if that is 0."""
    indices = torch.arange(query.shape[2])
    distances = indices[:, None] - indices
    sees = (
        (distances >= 0) & (distances < (window or len(indices))) & attention_mask[:, None].bool()
    )
    if position_ids is not None:
        documents = ((position_ids == 0) & attention_mask.bool()).cumsum(1)
        sees &= documents[:, :, None] == documents[:, None]
    mask = torch.where(sees[:, None], 0, torch.finfo(query.dtype).min)
    return attend(query, key, value, mask, dropout_p, scale, softcap, sinks)


class Gate(NamedTuple):
    """What an expert computes between its two maps; see worker/engine/ops/experts/gate.h."""

    layout: str
    activation: str
    slope: float = 1.0
    limit: float | None = None
    limits_activation: bool = False
    offset: float = 0.0

    def __call__(self, x: Tensor) -> Tensor:
        activate: Callable[[Tensor], Tensor] = {
            "silu": lambda x: x * torch.sigmoid(self.slope * x),
            "gelu": F.gelu,
            "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
            "relu": F.relu,
            "relu2": lambda x: F.relu(x) ** 2,
        }[self.activation]
        if self.layout == "none":
            return activate(x)
        gate, up = x.chunk(2, -1) if self.layout == "halves" else (x[..., ::2], x[..., 1::2])
        if self.limit is None:
            return activate(gate) * (up + self.offset)
        up = up.clamp(-self.limit, self.limit) + self.offset
        if self.limits_activation:
            return activate(gate).clamp(max=self.limit) * up
        return activate(gate.clamp(max=self.limit)) * up


def experts(
    input: Tensor,
    choices: Tensor,
    weights: Tensor,
    up: Tensor,
    up_bias: Tensor | None,
    down: Tensor,
    down_bias: Tensor | None,
    experts: int,
    is_transposed: bool,
    layout: str,
    activation: str,
    slope: float,
    limit: float | None,
    limits_activation: bool,
    offset: float,
) -> Tensor:
    """See worker/engine/ops/experts/experts.h."""

    def project(rows: Tensor, stack: Tensor, bias: Tensor | None) -> Tensor:
        result = (rows[:, :, None] @ (stack if is_transposed else stack.mT)[choices]).squeeze(2)
        return result if bias is None else result + bias[choices]

    gate = Gate(layout, activation, slope, limit, limits_activation, offset)
    inner = gate(project(input[:, None], up, up_bias))
    return (project(inner, down, down_bias) * weights[..., None]).sum(1)


def batch_loads(choices: Tensor, mask: Tensor, experts: int) -> Tensor:
    """See worker/engine/ops/experts/routing.h."""
    return torch.bincount(choices[mask.flatten() != 0].flatten(), minlength=experts)


def gated_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor
) -> Tensor:
    """See worker/engine/ops/delta_rule.h."""
    state = key.new_zeros(len(key), *key.shape[2:], value.shape[3])
    results = []
    for token in range(key.shape[1]):
        row = key[:, token, :, None]
        state = state * decay[:, token, :, None, None].exp()
        change = (value[:, token, :, None] - row @ state) * beta[:, token, :, None, None]
        state = state + row.mT @ change
        results.append(query[:, token, :, None] @ state)
    return torch.stack(results, 1).squeeze(3)


def _attention_result(query: Tensor, _: Tensor, value: Tensor, *others: object) -> Tensor:
    return query.new_empty(*query.shape[:3], value.shape[3])


for _body, _result in (
    (attend, _attention_result),
    (attend_causally, _attention_result),
    (experts, lambda input, *_: input.new_empty(input.shape)),
    (batch_loads, lambda choices, _, experts: choices.new_empty(experts)),
    (gated_delta_rule, lambda *arguments: arguments[2].new_empty(arguments[2].shape)),
):
    torch.library.custom_op(f"lockstep::{_body.__name__}", _body, mutates_args=()).register_fake(
        _result
    )
