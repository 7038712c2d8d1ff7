"""How a node is computed in a row program, given where its elements lie among the rows and columns.

Half of a head, as RoPE takes it, has a layout that lacks one bit of the column. Its value stands in both places of
each pair of columns.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import sympy
from torch.fx import Node

from ....epilogue.builder import Unsupported, Value
from ....epilogue.rows import RowBuilder
from ....epilogue.table import PAIR_DISTANCES
from ..epilogues.regions.branches import Side
from ..epilogues.regions.cuts import CUTS, Cut, cut_of, half_of
from ..epilogues.regions.elementwise import translate_node
from ..epilogues.regions.feeds import Feed, feed_for
from ..epilogues.regions.layout import (
    Dimension,
    Layout,
    Piece,
    before_permuting,
    broadcast_from,
    layout_of,
    missing_columns,
    pieces_of,
    reshaped,
    size_of,
)
from ..epilogues.regions.nodes import RESHAPES, argument, aten, example, first_input, is_view, shape_of
from ..moments import is_layer_norms
from ..rotations import assigned_places
from .regions import ROW_REDUCTIONS, Rows, is_row_reduction, is_translatable, tensor_inputs

JOINS = (aten.cat.default, aten.slice_scatter.default, aten.select_scatter.default)


class Window(NamedTuple):
    """Stands for the axis of a piece that is a whole dimension of a tensor, of which only some are our rows."""

    start: sympy.Expr
    rows: Dimension


class Step(NamedTuple):
    operands: list[Side]
    write: Callable[..., Value] = lambda build, value: value  # of a builder and the operands' values


def step_of(side: Side, rows: Rows) -> Step | None:
    """None if the kernel can only load it."""
    node, layout = side
    if node.target is aten.permute.default:
        return Step([Side(first_input(node), before_permuting(layout, argument(node, 1, "dims")))])
    if node.target in RESHAPES:
        return _reshape(side)
    if node.target in (aten.expand.default, aten.clone.default):
        return Step([_beside(first_input(node), layout)])
    if node.target is aten.copy.default and example(source := node.args[1]).dtype == example(node).dtype:  # type: ignore[arg-type]
        return Step([_beside(source, layout)])  # type: ignore[arg-type]
    if node.target in JOINS:
        return _join(side)
    if node.target in CUTS and is_view(node):
        return _half(side, rows) or _some_rows(side)
    if is_row_reduction(node) or is_moment(node):
        return _reduction(side, rows)
    if not is_translatable(node):
        return None
    inputs = tensor_inputs(node)
    return Step([_beside(each, layout) for each in inputs], partial(_elementwise, node, inputs))


def is_moment(node: Node) -> bool:
    return node.target is operator.getitem and is_layer_norms(first_input(node))


def _beside(node: Node, layout: Layout) -> Side:
    return Side(node, broadcast_from(layout, shape_of(node)))


def _reshape(side: Side) -> Step | None:
    source = first_input(side.node)
    try:
        layout = reshaped(side.layout, shape_of(source))
    except Unsupported:
        return None
    return Step([Side(source, layout)]) if _windowed(layout) == _windowed(side.layout) else None


def _windowed(layout: Layout) -> list[Dimension]:
    return [dimension for dimension in layout if any(isinstance(piece.axis, Window) for piece in dimension)]


def _elementwise(node: Node, inputs: list[Node], build: RowBuilder, *values: Value) -> Value:
    return translate_node(build, node, dict(zip(inputs, values, strict=True)).__getitem__)


def _reduction(side: Side, rows: Rows) -> Step | None:
    node, layout = side
    terms = first_input(first_input(node) if is_moment(node) else node)
    pieces = pieces_of(layout)
    is_by_rows = all(each.axis == "m" for each in pieces) and size_of(pieces) == sympy.expand(rows.count)
    if not is_by_rows or shape_of(terms)[-1] != rows.columns:
        return None

    def write(build: RowBuilder, value: Value) -> Value:
        if not build.is_wide(value):
            raise Unsupported("it reduces a broadcast value")
        total = build.reduce(ROW_REDUCTIONS.get(node.target, "row_sum"), value)
        if node.target in ROW_REDUCTIONS and node.target is not aten.mean.dim:
            return total
        mean = build("div", total, int(rows.columns))
        if not is_moment(node) or node.args[1] == 1:
            return mean
        distance = build("sub", value, mean)
        return build("div", build.reduce("row_sum", build("mul", distance, distance)), int(rows.columns))

    return Step([Side(terms, layout_of(*layout[: example(terms).dim() - 1], [Piece("n", rows.columns)]))], write)


def _half(side: Side, rows: Rows) -> Step | None:
    """The other half is loaded or computed too, into columns on which this one does not depend."""
    (node, layout), cut = side, cut_of(side.node)
    source = _source_of_cut(node)
    if example(node).dim() < example(source).dim():
        layout = (*layout[: cut.axis], (), *layout[cut.axis :])
    own, inner, two = layout[cut.axis], pieces_of(layout[cut.axis :]), sympy.Integer(2)
    if cut.step == 2 and own:
        pair = Piece("n", two, own[-1].step / 2)
    else:
        pair = Piece("n", two, inner[0].size * inner[0].step if inner else sympy.Integer(1))
    free = (each for each in missing_columns(layout, rows.columns) if each.step.is_Integer and each.size.is_Integer)
    is_free = any(pair.step % each.step == each.size * each.step % (2 * pair.step) == 0 for each in free)
    if pair.step not in PAIR_DISTANCES or not is_free or shape_of(source)[cut.axis] != 2 * cut.length:
        return None
    whole = layout_of(*layout[: cut.axis], (*own, pair) if cut.step == 2 else (pair, *own), *layout[cut.axis + 1 :])
    if (cut.step, cut.start) not in ((1, 0), (1, cut.length), (2, 0), (2, 1)):
        return None

    def write(build: RowBuilder, value: Value) -> Value:
        return build.pair_member(value, int(pair.step), cut.start != 0) if build.is_wide(value) else value

    return Step([Side(source, whole)], write)


def _some_rows(side: Side) -> Step | None:
    """As the backward pass of a `cat` takes the text's tokens, and the image's."""
    (node, layout), cut, source = side, cut_of(side.node), _source_of_cut(side.node)
    own = layout[cut.axis] if example(node).dim() == example(source).dim() and cut.step == 1 else ()
    if {each.axis for each in own} != {"m"}:
        return None
    whole = Piece(Window(cut.start, own), shape_of(source)[cut.axis])  # type: ignore[arg-type]
    return Step([Side(source, (*layout[: cut.axis], (whole,), *layout[cut.axis + 1 :]))])


def _source_of_cut(node: Node) -> Node:
    return first_input(first_input(node) if node.target is operator.getitem else node)


def _join(side: Side) -> Step | None:
    """Two halves side by side, or one assigned to a whole tensor."""
    node, layout = side
    is_cat, is_selection = node.target is aten.cat.default, node.target is aten.select_scatter.default
    parts: Any = node.args[0] if is_cat else node.args[:2]
    axis = argument(node, 1 if is_cat else 2, "dim", 0) % example(node).dim()
    size = shape_of(node)[axis]
    if len(parts) != 2 or not (size.is_Integer and layout[axis]) or len({example(each).dtype for each in parts}) > 1:
        return None
    if is_cat:
        places = range(size // 2) if shape_of(parts[0]) == shape_of(parts[1]) else None
    else:
        places = range(size)[argument(node, 3, "index") :][:1] if is_selection else assigned_places(node, size)
    half = places and half_of(Cut(axis, places.start, sympy.Integer(len(places)), places.step), layout[axis])
    if not half or half[1] not in PAIR_DISTANCES:
        return None
    rest, distance, is_upper = half
    halved = layout_of(*layout[:axis], *[rest] * (not is_selection), *layout[axis + 1 :])
    operands = [Side(parts[0], halved if is_cat else layout), Side(parts[1], halved)]

    def write(build: RowBuilder, lower: Value, upper: Value) -> Value:
        return build.paired(lower, upper, int(distance))

    return Step(operands if is_cat or is_upper else operands[::-1], write)


def feed_of(side: Side, rows: Rows) -> tuple[Feed, str]:
    """The view of it that the kernel loads, and its axes."""
    layout, slices = list(side.layout), list[Any]()
    for axis, dimension in enumerate(side.layout):
        if dimension and isinstance(window := dimension[0].axis, Window):
            layout[axis] = window.rows
            slices.append((aten.slice.Tensor, axis, window.start, window.start + size_of(window.rows)))
    feed, axes = feed_for(Side(side.node, tuple(layout)), 0, {"m": rows.count, "n": rows.columns})
    steps = *slices, *feed.steps
    if rows.count == 1:
        return Feed(side.node, (*steps, (aten.unsqueeze.default, 0))), f"m{axes}"
    return Feed(side.node, steps if axes else (*steps, (aten.expand.default, [rows.columns]))), axes or "n"


def sides_behind(start: list[Side], rows: Rows, computes: Callable[[Node], bool]) -> dict[Side, Step | None]:
    """All that `start` is made from, with None for what is loaded."""
    found: dict[Side, Step | None] = {}
    pending = list(start)
    while pending:
        if (side := pending.pop()) not in found:
            found[side] = step = step_of(side, rows) if computes(side.node) else None
            pending += step.operands if step else []
    return found
