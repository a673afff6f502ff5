"""Replaces the layers whose Python code a trace could follow for only one routing or one length."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from lockstep._errors import PreparationError
from lockstep._transformers import experts, operators

_DELTA_RULE = "torch_chunk_gated_delta_rule"


def _delta_rule(
    operator: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: object,
) -> tuple[torch.Tensor, None]:
    def unit(x: torch.Tensor) -> torch.Tensor:
        x = x.float()
        return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()

    if use_qk_l2norm_in_kernel:
        query, key = unit(query), unit(key)
    return operator(query * query.shape[-1] ** -0.5, key, value, g, beta), None


def _is_our_delta_rule(function: Callable[..., Any]) -> bool:
    with operators.outside_trace(), contextlib.suppress(Exception):
        query, key, value = torch.randn(3, 2, 70, 3, 4) / 2
        gates = {"g": -torch.rand(2, 70, 3), "beta": torch.rand(2, 70, 3)}
        for normalises in (False, True):
            options = gates | {"use_qk_l2norm_in_kernel": normalises}
            found, _ = _delta_rule(operators.gated_delta_rule, query, key, value, **options)
            if not torch.allclose(found, function(query, key, value, **options)[0], atol=1e-4):
                return False
        return True
    return False


@contextlib.contextmanager
def replacing(model: torch.nn.Module) -> Iterator[None]:
    """Makes the model call our operators for its experts and for the gated delta rule."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(experts.replacing(model))
        for source in {sys.modules[type(module).__module__] for module in model.modules()}:
            own = getattr(source, _DELTA_RULE, None)
            if own is not None and _is_our_delta_rule(inspect.unwrap(own)):
                ours = functools.partial(_delta_rule, torch.ops.lockstep.gated_delta_rule)
                stack.enter_context(mock.patch.object(source, _DELTA_RULE, ours))
        yield


def settle_rotary_tables(model: torch.nn.Module, length: int, has_positions: bool) -> bool:
    """Fixes the frequencies of a rotary embedding that chooses them by the length, like LongRoPE.

    Returns whether the model has one, and so now holds for `length` alone.
    """
    has_any = False
    for module in model.modules():
        given = getattr(module, "rope_type", None)
        kinds = dict(given) if isinstance(given, dict) else {None: given}
        for layer_type, kind in kinds.items():
            if kind not in ("dynamic", "longrope"):
                continue
            if has_positions:
                raise PreparationError(
                    f"its {kind} rotary embedding depends on the largest position in a batch; "
                    "remove data.packing, or position_ids from the data"
                )
            has_any = True
            chosen = {"layer_type": layer_type} if layer_type else {}
            module(torch.zeros(1), torch.tensor([[length - 1]]), **chosen)
            module.rope_type = module.rope_type | {layer_type: "default"} if chosen else "default"
    return has_any
