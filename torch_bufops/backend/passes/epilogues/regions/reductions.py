"""Reductions over the product's rows or columns.

A row that fits a tile, or a head that is one span wide, is reduced whole, and the region grows on through it. Anything
longer leaves one value for each group of columns or rows, which a small reduction of Inductor's finishes in order.
"""

from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node

from .....epilogue.builder import Unsupported
from .....epilogue.spec import SPANS, span_for
from .layout import Layout, broadcast_from, missing_columns, pieces_of, size_of
from .nodes import argument, aten, example, first_input, is_tensor, shape_of, unwidened

KINDS: dict[Any, str] = {
    aten.sum.dim_IntList: "sum",
    aten.mean.dim: "sum",
    aten.amax.default: "max",
    aten.amin.default: "min",
    aten.max.default: "max",
}


@dataclass(frozen=True)
class Reduction:
    source: Node
    op: str  # a name among the epilogue's REDUCTIONS
    layout: Layout  # of the result
    kept_layout: Layout  # of the result with keepdim
    scale: float = 1  # of the result; or, for an exponential sum, of the exponent
    span: int | None = None  # in which a tile can finish it
    by_heads: bool = False
    of_everything: bool = False  # the maximum of the whole tensor, which is found from those of its columns
    # An exponential sum is sum(exp(scale * (source - shift))), where the shift is the same along a row.
    shift: Node | None = None
    chain: tuple[Node, ...] = ()  # its nodes from the subtraction to the exponential


def reduction_at(node: Node, layout: Layout, extents: dict[str, sympy.Expr]) -> Reduction:
    """`node`, which reduces a tensor of `layout`."""
    axes = {axis % len(layout) for axis in argument(node, 1, "dim") or range(len(layout))}
    pieces = pieces_of(tuple(layout[axis] for axis in axes))
    along, present = {piece.axis for piece in pieces}, {piece.axis for piece in pieces_of(layout)}
    size = size_of(pieces)
    takes_all = along >= {"m", "n"} and len(pieces) == len(pieces_of(layout))
    of_everything = node.target is aten.max.default or (node.target is aten.amax.default and takes_all)
    along = {"m"} if of_everything and "m" in along else along
    whole = along == {"m"} if of_everything else along in ({"m"}, {"n"}) and size == sympy.expand(extents[min(along)])
    by_heads = (
        not (whole or of_everything) and along == {"n"} and size in SPANS and [piece.step for piece in pieces] == [1]
    )
    if not (whole or by_heads) or "n" not in present or missing_columns(layout, extents["n"]):
        raise Unsupported(f"it reduces neither whole rows, whole columns, nor heads of {SPANS} columns")
    if along == {"n"} and "s" in present:
        raise Unsupported("it reduces only part of each row")
    if {example(each).dtype for each in (node, first_input(node))} - {torch.float32, torch.bfloat16, torch.float16}:
        raise Unsupported("the epilogue reduces only floats")
    if node.target is aten.mean.dim and not size.is_Integer:
        raise Unsupported("it divides by a size that changes from call to call")
    kept = tuple(() if axis in axes else each for axis, each in enumerate(layout))
    result = tuple(each for axis, each in enumerate(kept) if example(node).dim() == len(kept) or axis not in axes)
    op = f"{'row' if along == {'n'} else 'column'}_{KINDS[node.target]}"
    scale = 1 / int(size) if node.target is aten.mean.dim else 1
    span = span_for(int(size)) if along == {"n"} and size.is_Integer else None
    return Reduction(first_input(node), op, result, kept, scale, span, by_heads, of_everything)


def exponential_sum_from(difference: Node, layout: Layout, extents: dict[str, sympy.Expr]) -> dict[Node, Reduction]:
    """The sum in a softmax, if `difference` begins one. Each group of columns can use its own maximum as the shift."""
    if difference.target is not aten.sub.Tensor or difference.kwargs or not all(map(is_tensor, difference.args)):
        return {}
    source, shift = (each for each in difference.args if isinstance(each, Node))
    if shape_of(difference) != shape_of(source) or example(source).dtype != torch.float32:
        return {}
    if any(piece.axis == "n" for piece in pieces_of(broadcast_from(layout, shape_of(shift)))):
        return {}
    for scaled, scale in [(difference, 1), *((user, _constant_factor(user)) for user in difference.users)]:
        for power in (user for user in scaled.users if user.target is aten.exp.default and scale > 0):
            for total in (user for user in power.users if user.target is aten.sum.dim_IntList):
                try:
                    plain = reduction_at(total, layout, extents)
                except Unsupported:
                    continue
                if plain.op == "row_sum" and not plain.by_heads:
                    chain = tuple(dict.fromkeys((difference, scaled, power)))
                    return {total: replace(plain, source=source, scale=scale, shift=shift, chain=chain)}
    return {}


def drop_second_softmax(graph: Graph) -> None:
    """Newer releases of Inductor scale a softmax in two ways, and take the second for rows that are not all finite.

    For a constant scale the first, `(x - max(x)) * scale`, already gives NaN and infinity where the second does.
    """
    choices = [
        node for node in graph.find_nodes(op="call_function", target=aten.where.self) if _are_equal(*node.args[1:])
    ]
    for choice in choices:
        choice.replace_all_uses_with(choice.args[1])
    if choices:
        graph.eliminate_dead_code()


def _are_equal(stable: Node, plain: Node) -> bool:
    """Whether these are `(s * x - max(s * x)) * |c|` and `c * x - max(c * x)`, with s the sign of c."""
    if _constant_factor(stable) <= 0 or not _minus_own_maximum(plain) or not _minus_own_maximum(first_input(stable)):
        return False
    signed, scaled = first_input(first_input(stable)), unwidened(first_input(plain))
    return (
        0 != _constant_factor(signed) * _constant_factor(stable) == _constant_factor(scaled)
        and first_input(stable).all_input_nodes[1].args[1:] == plain.all_input_nodes[1].args[1:]
        and unwidened(first_input(signed)) is unwidened(first_input(scaled))
    )


def _constant_factor(node: Node) -> float:
    """By what finite constant `node` multiplies its input, or 0."""
    number: Any = node.args[-1] if node.target in (aten.mul.Tensor, aten.div.Tensor) else 0
    if not isinstance(number, (int, float)) or not 1e-30 < abs(number) < 1e30:
        return 0
    return number if node.target is aten.mul.Tensor else 1 / number


def _minus_own_maximum(node: Node) -> bool:
    top: Any = node.args[1] if node.target is aten.sub.Tensor else None
    return isinstance(top, Node) and top.target is aten.amax.default and top.args[0] is node.args[0]
