"""Turns a tensor that is made empty and then filled part by part into a concatenation.

Multi-head latent attention builds its keys in that way. The engine cannot shard a tensor that is
written in place, so it would gather those keys on every rank.
"""

import torch

_ATEN = torch.ops.aten


def _filling(empty: torch.fx.Node, order: dict[torch.fx.Node, int]) -> list[torch.fx.Node]:
    """Returns the copies that fill the last dim in turn before anything reads it, or none."""
    shape = empty.meta["val"].shape
    copies: list[torch.fx.Node] = []
    filled = 0
    for user in sorted(empty.users, key=order.__getitem__):
        if filled == shape[-1]:
            return copies if order[user] > max(map(order.__getitem__, copies)) else []
        if user.target is not _ATEN.slice.Tensor or len(user.args) != 4 or len(user.users) != 1:
            return []
        (copy,) = user.users
        if copy.target is not _ATEN.copy_.default or copy.args[0] is not user or copy.users:
            return []
        source, part = copy.all_input_nodes[-1].meta["val"], user.meta["val"]
        is_next = user.args[1] in (-1, len(shape) - 1) and (user.args[2] or 0) == filled
        if not is_next or (str(source.shape), source.dtype) != (str(part.shape), part.dtype):
            return []
        copies.append(copy)
        filled += part.shape[-1]
    return []


def join_filled_tensors(program: torch.export.ExportedProgram) -> None:
    graph = program.graph
    order = {node: index for index, node in enumerate(graph.nodes)}
    for empty in graph.find_nodes(op="call_function", target=_ATEN.new_empty.default):
        shape = empty.meta["val"].shape
        if not shape or not isinstance(shape[-1], int) or shape[-1] == 0:
            continue
        copies = _filling(empty, order)
        # Only slices and copies lie between the first copy and the last, so no source changes.
        if not copies or order[copies[-1]] - order[copies[0]] != 2 * len(copies) - 2:
            continue
        with graph.inserting_after(copies[-1]):
            joined = graph.call_function(_ATEN.cat.default, ([one.args[1] for one in copies], -1))
        joined.meta = dict(empty.meta)
        order[joined] = order[copies[-1]]
        for copy in copies:
            part = copy.all_input_nodes[0]
            graph.erase_node(copy)
            graph.erase_node(part)
        empty.replace_all_uses_with(joined)
        graph.erase_node(empty)
