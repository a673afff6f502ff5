"""Puts our operators in the place of a model's experts, and of its balancing loss.

As with attention, our form is used only where it agrees with the model's own on random tensors.
"""

import contextlib
import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from transformers.integrations import moe

from lockstep._errors import PreparationError
from lockstep._transformers import operators
from lockstep._transformers.operators import Gate

_BALANCING_LOSS = "load_balancing_loss_func"


def _possible_gates(module: Any) -> Iterator[Gate]:
    """Yields the plainest gates first. Their numbers come from the module's attributes."""

    def numbers(word: str) -> list[float]:
        values = (getattr(module, name) for name in list(vars(module)) if word in name)
        return [float(one) for one in values if isinstance(one, int | float) and math.isfinite(one)]

    activations = [(name, 1.0) for name in ("silu", "gelu", "gelu_tanh", "relu", "relu2")]
    activations += [("silu", slope) for slope in numbers("alpha")]
    if not module.has_gate:
        yield from (Gate("none", *activation) for activation in activations)
        return
    limits = [(None, False), *itertools.product(numbers("limit"), (False, True))]
    for limit, offset, layout, activation in itertools.product(
        limits, (0.0, 1.0), ("halves", "pairs"), activations
    ):
        yield Gate(layout, *activation, *limit, offset)


def _gate_of(module: Any) -> Gate:
    with operators.outside_trace():
        # The rows grow, so that the last lie beyond any limit.
        x = torch.randn(64, 8, dtype=torch.float64) * torch.logspace(-1, 6, 64)[:, None]
        wanted = module._apply_gate(x) if module.has_gate else module.act_fn(x)
        for gate in _possible_gates(module):
            if torch.allclose(gate(x), wanted, rtol=1e-7, atol=1e-9):
                return gate
    raise PreparationError(
        f"Lockstep has no kernel for the activation of {type(module).__name__}; it has SiLU, GELU, "
        "ReLU and squared ReLU, with or without a gate and its limits"
    )


def _run_experts(
    module: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> Any:
    """An experts function, as Transformers' ExpertsInterface defines them."""
    stacks = []
    for name in ("gate_up_proj" if module.has_gate else "up_proj", "down_proj"):
        stacks += [
            getattr(module, name),
            getattr(module, f"{name}_bias") if module.has_bias else None,
        ]
    return torch.ops.lockstep.experts(
        hidden_states,
        top_k_index.long(),
        top_k_weights,
        *stacks,
        len(module.down_proj),
        module.is_transposed,
        *_gate_of(module),
    )


def _balancing_loss(
    count: Callable[..., torch.Tensor],
    gate_logits: tuple[torch.Tensor, ...],
    num_experts: int,
    top_k: int,
    attention_mask: torch.Tensor,
) -> torch.Tensor:
    """Switch Transformer's loss, in a form that is linear in the sums over a batch's rows.

    `count` gives the one factor that is not, for the whole batch.
    """
    probabilities = torch.stack(gate_logits, 1).softmax(-1)
    choices = probabilities.detach().topk(top_k).indices.flatten(1)
    sums = (probabilities.float().sum(1) * attention_mask.reshape(-1, 1)).sum(0)
    tokens = (attention_mask.sum() * len(gate_logits)).clamp(min=1)
    shares = count(choices, attention_mask, num_experts).float() / tokens
    return (sums / tokens * shares).sum() * num_experts


def _is_our_balancing_loss(function: Callable[..., Any]) -> bool:
    # A function that cannot run on these arguments does something else.
    with operators.outside_trace(), contextlib.suppress(Exception):
        arguments = tuple(3 * torch.randn(3, 14, 5)), 5, 2, torch.randint(2, (2, 7))
        found = _balancing_loss(operators.batch_loads, *arguments)
        return bool(torch.allclose(found, function(*arguments), rtol=1e-5))
    return False


def _balance(own: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    if named or len(arguments) != 4 or not isinstance(arguments[0], tuple) or arguments[3] is None:
        return own(*arguments, **named)
    return _balancing_loss(torch.ops.lockstep.batch_loads, *arguments)


@contextlib.contextmanager
def replacing(model: torch.nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(
            mock.patch.object(moe.ExpertsInterface, "get_interface", return_value=_run_experts)
        )
        source = sys.modules[type(model).__module__]
        own = getattr(source, _BALANCING_LOSS, None)
        if own is not None and _is_our_balancing_loss(own):
            ours = functools.partial(_balance, own)
            stack.enter_context(mock.patch.object(source, _BALANCING_LOSS, ours))
        yield
