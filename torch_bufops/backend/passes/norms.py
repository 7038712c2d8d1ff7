"""Recognize an RMSNorm in a graph after autograd."""

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from .epilogues.regions.nodes import (
    CONVERT,
    RESHAPES,
    argument,
    aten,
    example,
    first_input,
    is_tensor,
    reduces_last_axis,
    shape_of,
    unwidened,
)

_DTYPES = (torch.bfloat16, torch.float32)


class Norm(NamedTuple):
    """x * rsqrt(mean(x ** 2) + epsilon) * gain"""

    x: Node
    gain: Node
    epsilon: float
    nodes: frozenset[Node]  # that compute it from x and the gain


def normalized_by(scale: Node) -> Node | None:
    """x, where the only use of `scale` is in `x * rsqrt(mean(x ** 2) + eps)`. So nothing is saved for backward."""
    total = first_input(scale)
    if total.target not in (aten.add.Tensor, aten.add.Scalar) or total.kwargs or len(scale.users) != 1:
        return None
    mean: Any
    mean, eps = total.args
    if not isinstance(eps, float) or not eps > 0 or mean.target is not aten.mean.dim:
        return None
    squares, (product,) = first_input(mean), scale.users
    x = first_input(squares) if squares.all_input_nodes else squares
    is_square = (squares.target, squares.args) in ((aten.pow.Tensor_Scalar, (x, 2)), (aten.mul.Tensor, (x, x)))
    over_rows = reduces_last_axis(mean)
    factors = [unwidened(each) for each in product.all_input_nodes if each is not scale]
    scales_x = product.target is aten.mul.Tensor and factors == [unwidened(x)]
    return factors[0] if is_square and over_rows and argument(mean, 2, "keepdim") and scales_x else None


def norm_behind(result: Node) -> Norm | None:
    """The norm of which `result` is a reshaped or rounded form, if it is of bfloat16 rows and has one plain gain.

    A kernel rounds x * gain in the place of the normalized row. That is as fine in bfloat16, and could overflow in
    float16.
    """
    node, width = result, shape_of(result)[-1:]
    gains: list[Node] = []
    while (
        node.op == "call_function"
        and is_tensor(node)
        and shape_of(node)[-1:] == width
        and example(node).dtype in _DTYPES
    ):
        inputs = node.all_input_nodes
        if node.target in (*RESHAPES, CONVERT):
            node = inputs[0]
            continue
        if node.target is not aten.mul.Tensor or len(inputs) != 2:
            return None
        if scales := [each for each in inputs if each.target is aten.rsqrt.default]:
            x = normalized_by(scales[0])
            if not x or example(x).dtype != torch.bfloat16 or shape_of(x)[-1:] != width or len(gains) != 1:
                return None
            epsilon: Any = first_input(scales[0]).args[1]
            return Norm(x, gains[0], epsilon, frozenset(_between(result, {x, gains[0]})))
        vectors = [each for each in inputs if _is_gain(unwidened(each), width)]
        if len(vectors) != 1:
            return None
        gains.append(unwidened(vectors[0]))
        (node,) = set(inputs) - set(vectors)
    return None


def _is_gain(node: Node, width: tuple[Any, ...]) -> bool:
    """One that the graph computes would take a launch of its own."""
    is_given = node.op in ("placeholder", "get_attr") and is_tensor(node)
    return is_given and shape_of(node) == width and example(node).dtype in _DTYPES


def _between(node: Node, sources: set[Node]) -> set[Node]:
    return set() if node in sources else {node}.union(*(_between(each, sources) for each in node.all_input_nodes))
