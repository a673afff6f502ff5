"""Finds the random draws of a graph that only add noise, and rewrites them to follow the mode.

The engine's validation switches off dropout and nothing else. So a mask, as of stochastic depth,
becomes the dropout of ones, which has the same distribution. Other noise is blended with its mean
by a dropout of probability 1, which is 0 in training and 1 in eval mode.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

_aten = torch.ops.aten
_DRAWS = """
    bernoulli binomial cauchy exponential geometric log_normal multinomial normal poisson rand
    rand_like randint randint_like randn randn_like randperm uniform
"""
_BLANKS = "empty empty_like new_empty new_ones new_zeros ones ones_like zeros zeros_like"
_CASTS = ("to", "_to_copy", "type_as")
_ASSERTION = "_assert_tensor_metadata"


def name_of(node: object) -> str:
    """Returns the name of a node's operator, without the underscore of an in-place one."""
    if not isinstance(node, Node) or not isinstance(node.target, torch._ops.OpOverload):
        return ""
    return str(node.target._schema.name.partition("::")[2].removesuffix("_"))


def is_draw(node: Node) -> bool:
    return name_of(node) in _DRAWS.split()


@dataclass
class Noise:
    # The nodes that apply the noise, and that the model's eval mode should not have.
    nodes: list[Node]
    rewrite: Callable[[], None]
    # Whether the rewritten graph still has the draw, which eval mode then ignores.
    keeps_draw: bool


def _readers(node: Node) -> list[Node]:
    return [user for user in node.users if name_of(user) != _ASSERTION]


def _only_reader(node: Node, *names: str) -> Node | None:
    readers = _readers(node)
    is_plain = len(readers) == 1 and (name_of(readers[0]) in _CASTS or not readers[0].kwargs)
    return readers[0] if is_plain and name_of(readers[0]) in names else None


def _number(node: Node | None) -> float | None:
    """Returns the second operand of an operator that has two, if it is a constant."""
    operand = node.args[1] if node and len(node.args) == 2 else None
    return operand if isinstance(operand, int | float) else None


def _divides_by(node: Any, number: float) -> bool:
    divisor = _number(node) if name_of(node) == "div" and not node.kwargs else None
    return divisor is not None and math.isclose(divisor, number) and bool(_readers(node))


def _fills_blank(draw: Node) -> bool:
    return name_of(draw.args[0]) in _BLANKS.split() and _readers(draw.args[0]) == [draw]


def _after(node: Node, like: Node, operator: Any, *arguments: object) -> Node:
    """Inserts a node whose value has the shape and dtype of that of `like`."""
    with node.graph.inserting_after(node):
        new = node.graph.call_function(operator, arguments)
    new.meta = dict(like.meta)
    return new


def _erase(node: Node) -> None:
    """Erases a node that only assertions read."""
    for assertion in list(node.users):
        node.graph.erase_node(assertion)
    node.graph.erase_node(node)


def _as_mask(draw: Node) -> tuple[list[Node], float] | None:
    """Returns the nodes that make 0s and 1s of a draw, and the probability of a 1."""
    if name_of(draw) == "bernoulli" and (keep := _number(draw)) and _fills_blank(draw):
        return [draw], keep
    if name_of(draw) not in ("rand", "rand_like"):
        return None
    step = _only_reader(draw, "add", "lt", "le", "gt", "ge")
    if step is None or (bound := _number(step)) is None:
        return None
    if name_of(step) != "add":
        return [draw, step], bound if name_of(step) in ("lt", "le") else 1 - bound
    floor = _only_reader(step, "floor")
    return ([draw, step, floor], bound) if floor else None


def _find_mask(draw: Node) -> Noise | None:
    """Recognises x * mask, where the mask, x or the product may be divided by the mask's mean."""
    if "generator" in draw.kwargs or not (found := _as_mask(draw)) or not 0 < found[1] < 1:
        return None
    chain, keep = found
    while cast := _only_reader(chain[-1], *_CASTS):
        chain.append(cast)
    mask = chain[-1]
    scaled = _only_reader(mask, "div")
    product = _only_reader(scaled or mask, "mul")
    dtype = draw.meta["val"].dtype
    if product is None or product.meta["val"].dtype != dtype or not dtype.is_floating_point:
        return None
    factors = [one for one in product.args if isinstance(one, Node) and len(_readers(one)) == 1]
    divisions = [*factors, _only_reader(product, "div")]
    division = next((one for one in divisions if _divides_by(one, keep)), None)
    # Without the division, a product in place would overwrite the dividend.
    overwrites = product.target is _aten.mul_.Tensor and division is product.args[0]
    if overwrites or (scaled and division is not scaled):
        return None

    def rewrite() -> None:
        # The first argument is a size, or a tensor whose size the draw has.
        make_ones = _aten.ones if name_of(draw) == "rand" else _aten.ones_like
        ones = _after(draw, draw, make_ones.default, draw.args[0])
        ones.kwargs = draw.kwargs
        new = _after(ones, draw, _aten.dropout.default, ones, 1 - keep, True)
        if division:
            division.replace_all_uses_with(division.args[0])
            _erase(division)
        else:
            new = _after(new, draw, _aten.sign.default, new)
        product.replace_input_with(mask, new)
        for node in reversed(chain):
            _erase(node)

    return Noise([product, *filter(None, [division])], rewrite, keeps_draw=False)


def _mean_of(draw: Node) -> float | None:
    name, given = name_of(draw), draw.args[1:]
    if name in ("randn", "randn_like"):
        return 0
    if name in ("rand", "rand_like"):
        return 0.5
    is_in_place = draw.target in (_aten.uniform_.default, _aten.normal_.default)
    if not is_in_place or not _fills_blank(draw) or any(isinstance(one, Node) for one in given):
        return None
    first, second = list(given) + [0, 1][len(given) :]
    return float((first + second) / 2 if name == "uniform" else first)


def _without_effect(node: Node, value: float) -> Node | None:
    """Returns the sum or product that applies `node`, if `value` there would change nothing."""
    reader = _only_reader(node, "add", "sub", "mul", *_CASTS)
    if reader is None:
        return None
    name, number = name_of(reader), _number(reader)
    if name in _CASTS:
        return _without_effect(reader, value) if reader.args[0] is node else None
    if number is not None:
        results = {"add": value + number, "sub": value - number, "mul": value * number}
        return _without_effect(reader, results[name])
    is_zero, is_one = (math.isclose(value, one, abs_tol=1e-9) for one in (0, 1))
    if name == "mul":
        return reader if is_one else _without_effect(reader, 0) if is_zero else None
    return reader if is_zero and (name == "add" or reader.args[1] is node) else None


def _find_jitter(draw: Node) -> Noise | None:
    """Recognises x + noise with a mean of 0, and x * noise with a mean of 1."""
    if (mean := _mean_of(draw)) is None or not (applied := _without_effect(draw, mean)):
        return None

    def rewrite() -> None:
        readers = list(draw.users)
        ones = _after(draw, draw, _aten.ones_like.default, draw)
        is_eval = _after(ones, draw, _aten.dropout.default, ones, 1.0, True)
        means = _after(is_eval, draw, _aten.mul.Tensor, ones, mean)
        blend = _after(means, draw, _aten.lerp.Tensor, draw, means, is_eval)
        for reader in readers:
            reader.replace_input_with(draw, blend)

    return Noise([applied], rewrite, keeps_draw=True)


def find_noise(draw: Node) -> Noise | None:
    """Returns None unless the draw is a mask or a jitter that can be switched off."""
    return _find_mask(draw) or _find_jitter(draw)
