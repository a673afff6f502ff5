"""Finds out whether a graph keeps the documents of a packed sample apart."""

from typing import Any

import torch
from torch.export.graph_signature import InputKind

# These treat all tokens alike and apart, and so do the operators that PyTorch tags as pointwise.
_TOKENWISE = """
    _assert_tensor_metadata _unsafe_view alias attend_causally batch_loads clone contiguous copy
    cross_entropy_loss detach dropout embedding expand expand_as experts flatten gelu
    layer_norm linear masked_fill new_empty new_zeros one_hot permute relu reshape rms_norm silu
    softplus square squeeze sym_size t to transpose type_as unflatten unsqueeze view view_as
    view_as_complex view_as_real where zeros_like
"""
_PRODUCTS = ("addmm", "bmm", "matmul", "mm")


def _token_dims(node: Any, length: Any) -> list[int]:
    value = node.meta.get("val")
    sizes = value.shape if isinstance(value, torch.Tensor) else []
    return [
        dim
        for dim, size in enumerate(sizes)
        if isinstance(size, torch.SymInt) and length in size.node.expr.free_symbols
    ]


def _mixes_tokens(node: torch.fx.Node, activations: list[torch.fx.Node], length: Any) -> bool:
    operands = [one for one in activations if _token_dims(one, length)]
    if not operands:
        return False
    if not isinstance(node.target, torch._ops.OpOverload):
        return True
    name = node.target._schema.name.partition("::")[2].removesuffix("_")
    if name in _TOKENWISE.split() or torch.Tag.pointwise in node.target.tags:
        return False
    if name in _PRODUCTS:
        left, right = node.args[-2:]
        sums_tokens = left.meta["val"].dim() - 1 in _token_dims(left, length)
        return sums_tokens or bool(_token_dims(right, length))
    if name == "index":
        return bool(_token_dims(node.args[0], length))
    if name == "slice" and str(node.meta["val"].shape) == str(operands[0].meta["val"].shape):
        return False
    named = node.normalized_arguments(None, normalize_to_only_use_kwargs=True)
    dims = named.kwargs.get("dim") if named else None
    if dims is None or dims == []:
        return True
    return any(
        dim % one.meta["val"].dim() in _token_dims(one, length)
        for one in operands
        for dim in (dims if isinstance(dims, list) else [dims])
    )


def _sums_for_the_loss(nodes: list[torch.fx.Node], length: Any) -> set[torch.fx.Node]:
    """Finds the sums that no token's values depend on, such as those of a balancing loss."""
    reach_tokens: set[torch.fx.Node] = set()
    for node in reversed(nodes):
        if _token_dims(node, length) or not reach_tokens.isdisjoint(node.users):
            reach_tokens.add(node)
    sums = {node for node in nodes if node.target is torch.ops.aten.sum.dim_IntList}
    return sums - reach_tokens


def find_mixing(program: torch.export.ExportedProgram) -> str:
    """Names a node other than our causal attention that may pass values from token to token.

    Returns "" if there is none. The graph's first input has its tokens along dim 1.
    """
    nodes = list(program.graph.nodes)
    kinds = dict(
        zip(nodes, (spec.kind for spec in program.graph_signature.input_specs), strict=False)
    )
    first = next(node for node in nodes if kinds.get(node) == InputKind.USER_INPUT)
    length = first.meta["val"].shape[1]
    if not isinstance(length, torch.SymInt) or not length.node.expr.is_symbol:
        return "code that works for only one length"
    # The tensors that depend on parameters. A size does not, whichever tensor it is read from.
    learnt = {node for node in nodes if kinds.get(node) == InputKind.PARAMETER}
    harmless = _sums_for_the_loss(nodes, length.node.expr)
    for node in nodes:
        activations = [one for one in node.all_input_nodes if one in learnt]
        if not activations or node.op != "call_function":
            continue
        if not isinstance(node.meta.get("val"), torch.SymInt):
            learnt.add(node)
        if node not in harmless and _mixes_tokens(node, activations, length.node.expr):
            *_, (path, _) = node.meta.get("nn_module_stack", {"": ("the model", "")}).values()
            return f"{node.target} in {path}"
    return ""
