"""Store a result straight into the order that its node has in memory, such as [batch, head, position, size]."""

from collections.abc import Callable
from functools import partial

import torch
from torch.fx import Node

from .....epilogue.spec import Part
from .....toolchain.sizes import hint_of
from .layout import Layout, layout_of, memory_order, pieces_of
from .nodes import add_call, aten, example, shape_of

STORED_RUN = 8  # columns; a shorter run would be stored an element at a time


def outermost_first(node: Node) -> list[int]:
    axes = [axis for axis, size in enumerate(shape_of(node)) if size != 1]
    return sorted(axes, key=lambda axis: -hint_of(example(node).stride(axis)))


def axes_in_memory(node: Node) -> list[int]:
    """Outermost first. Those of size 1 keep their places."""
    larger = iter(outermost_first(node))
    return [axis if size == 1 else next(larger) for axis, size in enumerate(shape_of(node))]


def with_strides_of(old: Node, new: Node) -> Node:
    """`new`, or a copy at the insertion point, with its axes in memory as those of `old` are."""
    if outermost_first(old) == outermost_first(new):
        return new
    copy = partial(add_call, new, aten.clone.default, memory_format=torch.contiguous_format)
    return in_order_of(old, lambda physical, _: copy(*physical), [new])


def in_order_of(old: Node, make: Callable[[list[Node], list[int]], Node], operands: list[Node]) -> Node:
    """What `make` builds of the operands with their axes in the memory order of `old`, which it is also given."""
    order = axes_in_memory(old)
    if order == sorted(order):
        return make(operands, order)
    made = make([add_call(each, aten.permute.default, each, order) for each in operands], order)
    return add_call(made, aten.permute.default, made, [order.index(axis) for axis in range(len(order))])


def own_order(node: Node, layout: Layout) -> list[int]:
    """The indices of the layout's pieces, as they lie in the memory of `node`."""
    starts = [len(pieces_of(layout[:axis])) for axis in range(len(layout))]
    return [starts[axis] + index for axis in outermost_first(node) for index in range(len(layout[axis]))]


def parts_of(node: Node, layout: Layout) -> tuple[Part, ...] | None:
    """Empty if `node` lies as the product does, and None if the kernel cannot store it as it lies."""
    pieces = pieces_of(layout)
    if (order := own_order(node, layout)) == memory_order(pieces):
        return ()
    (stored,) = layout_of([pieces[index] for index in order])
    axes, run = {piece.axis for piece in stored}, stored[-1]
    if not {"m", "n"} <= axes or "s" in axes or (run.axis, run.step, run.size % STORED_RUN) != ("n", 1, 0):
        return None
    # One size along each axis is left open, so it may change from call to call.
    open_ones = {piece.axis: piece for piece in sorted(stored, key=lambda piece: not piece.size.is_Integer)}
    if any(not piece.size.is_Integer and piece not in open_ones.values() for piece in stored):
        return None
    sizes = [0 if piece in open_ones.values() else int(piece.size) for piece in stored]
    return tuple(Part(stored[place].axis, sizes[place], place) for place in memory_order(stored))
