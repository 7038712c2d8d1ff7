"""Attention's backward writes the gradient of a packed projection of Q, K and V in place, with no `cat` after it."""

import operator
from typing import Any

import sympy
from torch.fx import Graph, Node

from ...epilogue.builder import Unsupported
from ...ops.attention_fused import fused_attention_backward, packed_attention_backward
from ..options import Options
from .epilogues.regions.layout import Layout, Piece, layout_of, memory_order, permuted, pieces_of, reshaped
from .epilogues.regions.nodes import RESHAPES, add_call, argument, aten, example, named_arguments, shape_of
from .epilogues.regions.sizes import Sizes

_NOT_PASSED_ON = ("sinks", "heads_inner", "learned")


def pack_attention_gradients(graph: Graph, options: Options) -> None:
    sizes = Sizes(graph)
    for call in graph.find_nodes(op="call_function", target=fused_attention_backward):
        if (packed := _packed_gradient(call)) and sizes.can_compute(shape_of(packed)):
            arguments = (each for name, each in named_arguments(call).items() if name not in _NOT_PASSED_ON)
            with graph.inserting_before(call):
                new = add_call(min(call.users), packed_attention_backward, *arguments)
                shape = sizes.argument(list(shape_of(packed)), packed)
                packed.replace_all_uses_with(add_call(packed, aten.reshape.default, new, shape))
    graph.eliminate_dead_code()


def _packed_gradient(call: Node) -> Node | None:
    """The node that holds each token's three gradients side by side, if nothing else needs them."""
    items: Any = sorted(call.users, key=lambda item: item.args[1] if item.target is operator.getitem else -1)
    is_plain = named_arguments(call)["sinks"] is None and named_arguments(call).get("learned") is None
    if not is_plain or [item.args[1:] for item in items] != [(0,), (1,), (2,)] or len(set(map(shape_of, items))) > 1:
        return None
    batch, heads, length, size = shape_of(items[0])
    start = layout_of([Piece("b", batch)], [Piece("n", heads, size)], [Piece("m", length)], [Piece("n", size)])
    parts, layouts = zip(*(_rearrangements(item, start)[-1] for item in items), strict=True)
    cat = next(iter(parts[0].users), call)
    is_joined = cat.target is aten.cat.default and tuple(cat.args[0]) == parts  # type: ignore[arg-type]
    if not is_joined or any(len(part.users) > 1 for part in parts) or len(set(layouts)) > 1:
        return None
    axis, layout = argument(cat, 1, "dim", 0) % example(cat).dim(), layouts[0]
    joined = layout_of(*layout[:axis], (Piece("s", sympy.Integer(3)), *layout[axis]), *layout[axis + 1 :])
    return next((node for node, each in _rearrangements(cat, joined) if _is_row_major(node, each)), None)


def _rearrangements(node: Node, layout: Layout) -> list[tuple[Node, Layout]]:
    """`node`, and the views and copies that follow it as its only user, with their layouts."""
    chain = [(node, layout)]
    while len(node.users) == 1:
        (node,) = node.users
        if node.target is aten.permute.default:
            layout = permuted(layout, argument(node, 1, "dims"))
        elif node.target in RESHAPES:
            try:
                layout = reshaped(layout, shape_of(node))
            except Unsupported:
                break
        elif node.target is not aten.clone.default:
            break
        chain.append((node, layout))
    return chain


def _is_row_major(node: Node, layout: Layout) -> bool:
    pieces = pieces_of(layout)
    return memory_order(pieces) == list(range(len(pieces))) and example(node).is_contiguous()
