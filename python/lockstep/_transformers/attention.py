"""Puts our attention operators in the place of a model's eager attention.

The model runs as with `attn_implementation="eager"`, which is the form that has all of its maths.
A call is replaced only if the model's own function agrees with our operator on random tensors.
Otherwise that function is traced as it stands.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from transformers import masking_utils, modeling_utils

from lockstep._transformers import operators

_PROBE_LENGTH = 5


def _window_of(mask_function: Any) -> int | None:
    """Returns the window of a plain causal mask, with 0 for none, or None for any other mask."""
    if mask_function is masking_utils.causal_mask_function:
        return 0
    if not mask_function.__qualname__.startswith("and_masks."):
        return None
    overlay, *rest = inspect.getclosurevars(mask_function).nonlocals["mask_functions"]
    if rest != [masking_utils.causal_mask_function]:
        return None
    if not overlay.__qualname__.startswith("sliding_window_overlay."):
        return None
    window = inspect.getclosurevars(overlay).nonlocals["sliding_window"]
    return window if isinstance(window, int) and window > 0 else None


class _StandIn:
    """A module's attributes, with real sinks in place of those of the trace and no other tensor."""

    def __init__(self, module: torch.nn.Module, traced_sinks: object, sinks: object) -> None:
        self._module, self._traced_sinks, self._sinks = module, traced_sinks, sinks

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._module, name)
        if value is self._traced_sinks:
            return self._sinks
        if isinstance(value, torch.Tensor | torch.nn.Module):
            raise NotImplementedError(name)
        return value


def _settings(query: torch.Tensor, options: dict[str, Any]) -> list[Any]:
    """Returns the last arguments of our operators."""
    scale, softcap = options.get("scaling"), options.get("softcap")
    return [
        float(options.get("dropout", 0)),
        float(query.shape[-1] ** -0.5 if scale is None else scale),
        None if softcap is None else float(softcap),
        options.get("s_aux"),
    ]


def _agrees(
    eager: Callable[..., Any], module: Any, heads: list[torch.Tensor], options: dict[str, Any]
) -> bool:
    tensors = {name for name, value in options.items() if isinstance(value, torch.Tensor)}
    sizes = [(one.shape[1], one.shape[-1]) for one in heads if one.dim() == 4]
    is_fixed = len(sizes) == 3 and all(isinstance(size, int) for pair in sizes for size in pair)
    if not is_fixed or tensors - {"s_aux", "position_ids"}:
        return False
    real = {name: value for name, value in options.items() if name not in tensors}
    # A function that cannot run on the stand-ins does something that our operator does not.
    with operators.outside_trace(), contextlib.suppress(Exception):
        if "s_aux" in tensors:
            real["s_aux"] = torch.randn(sizes[0][0])
        stand_in = _StandIn(module, options.get("s_aux"), real.get("s_aux"))
        mask = torch.randn(2, 1, _PROBE_LENGTH, _PROBE_LENGTH)
        # Small scores show sinks, and large ones a soft cap.
        for spread in (1, 100):
            query, key, value = (torch.randn(2, n, _PROBE_LENGTH, size) for n, size in sizes)
            settings = _settings(query, real)
            query *= spread / (settings[1] * query.shape[-1] ** 0.5)
            with torch.random.fork_rng([]):
                wanted = eager(stand_in, query, key, value, mask, **real)[0]
            found = operators.attend(query, key, value, mask, *settings).transpose(1, 2)
            if not torch.allclose(found, wanted, atol=2e-5 * spread):
                return False
        return True
    return False


class Attention:
    """Replaces the attention of one trace, whose model gets these two inputs of the graph."""

    def __init__(self, attention_mask: torch.Tensor | None, position_ids: torch.Tensor | None):
        self._attention_mask = attention_mask
        self._position_ids = position_ids
        self._masks_own_input = False
        # By id: each plain causal mask, its version when it was made, and its window.
        self._causal: dict[int, tuple[torch.Tensor, int, int]] = {}
        # Whether the model has asked for a mask under which tokens see later ones.
        self.sees_ahead = False

    def _note_padding(self, usual: Any, *arguments: Any, **named: Any) -> Any:
        padding = inspect.signature(usual).bind(*arguments, **named).arguments["attention_mask"]
        self._masks_own_input = padding is not None and padding is self._attention_mask
        return usual(*arguments, **named)

    def _make_mask(self, **named: Any) -> Any:
        mask = masking_utils.eager_mask(**named)
        function = named["mask_function"]
        if self._masks_own_input and (window := _window_of(function)) is not None:
            self._causal[id(mask)] = mask, mask._version, window
        if self._masks_own_input and function is masking_utils.bidirectional_mask_function:
            self.sees_ahead = True
        self._masks_own_input = False
        return mask

    def _attend(self, eager: Any, module: Any, *arguments: Any, **named: Any) -> Any:
        names = list(inspect.signature(eager).parameters)[1:]
        options = dict(zip(names, arguments, strict=False)) | named
        heads = [options.pop(name, None) for name in ("query", "key", "value")]
        mask = options.pop("attention_mask", None)
        if any(one is None for one in heads) or not _agrees(eager, module, heads, options):
            return eager(module, *arguments, **named)
        settings = _settings(heads[0], options)
        _, version, window = self._causal.get(id(mask), (None, None, None))
        if mask is not None and version == mask._version:
            result = torch.ops.lockstep.attend_causally(
                *heads, self._attention_mask, self._position_ids, window, *settings
            )
        elif mask is None or mask.is_floating_point():
            result = torch.ops.lockstep.attend(*heads, mask, *settings)
        else:
            return eager(module, *arguments, **named)
        return result.transpose(1, 2).contiguous(), None

    @contextlib.contextmanager
    def replacing(self) -> Iterator[None]:
        note_padding = functools.partial(
            self._note_padding, masking_utils._preprocess_mask_arguments
        )
        with (
            mock.patch.object(masking_utils, "_preprocess_mask_arguments", note_padding),
            mock.patch.dict(
                masking_utils.AttentionMaskInterface._global_mapping, eager=self._make_mask
            ),
            mock.patch.object(
                modeling_utils.AttentionInterface,
                "get_interface",
                lambda _, __, eager: functools.partial(self._attend, eager),
            ),
        ):
            yield
