"""Slices of the product's columns, and concatenations of them.

The halves of a whole row become two N segments. Halves of something narrower, as RoPE takes of each head, stay in one
tile as pairs of columns: such a half is computed in both places of its pair, and cannot be stored until it is rejoined,
unless it is every other column.
"""

import operator
from typing import Any, NamedTuple

import sympy
from torch.fx import Node

from .....epilogue.builder import Unsupported
from .....epilogue.table import PAIR_DISTANCES
from .....toolchain.sizes import expression_of
from .layout import Dimension, Piece, layout_of, missing_columns, quotient, size_of
from .nodes import argument, aten, example, first_input, shape_of
from .region import Halves, Member, Region

CUTS = (aten.slice.Tensor, aten.select.int, operator.getitem)


class Cut(NamedTuple):
    axis: int
    start: sympy.Expr
    length: sympy.Expr
    step: Any = 1


def place_cut(node: Node, source: Member, region: Region) -> Member:
    cut = cut_of(node)
    dimension = source.layout[cut.axis] or (Piece("", sympy.Integer(1)),)

    def with_dimension(*pieces: Piece) -> Any:
        kept = [pieces] * (example(node).dim() == len(source.layout))
        return layout_of(*source.layout[: cut.axis], *kept, *source.layout[cut.axis :][1:])

    outermost, *inner = dimension
    part: Any = quotient(cut.start, size_of(inner))
    if outermost.axis == "s" and (cut.step, sympy.expand(cut.length)) == (1, size_of(inner)):
        if part in range(len(source.parts)):
            return Member(with_dimension(*inner), (source.parts[int(part)],), int(part))
    elif (half := half_of(cut, dimension)) and not missing_columns(source.layout, region.extents["n"]):
        rest, distance, upper = half
        # A single head's halves are two N segments, unless its norm already holds the row in one tile.
        is_in_a_tile = 2 * distance != region.extents["n"] or any(each.reduction for each in region.members.values())
        if distance in PAIR_DISTANCES and is_in_a_tile:
            return Member(with_dimension(*rest), source.parts, upper, distance=int(distance))
    if cut.step != 1:
        raise Unsupported("it takes a strided slice of the result")
    raise (Halves if outermost.axis == "n" else Unsupported)("it takes only part of the result")


def place_concatenation(node: Node, region: Region) -> Member:
    tensors: Any = node.args[0]
    members = [region.members[each] for each in tensors if each in region.members]
    axis, layout = argument(node, 1, "dim", 0) % example(node).dim(), members[0].layout
    alike = len(members) == len(tensors) and len({example(each).dtype for each in tensors}) == 1
    alike = alike and all(member.layout == layout for member in members)

    def with_outermost(piece: Piece) -> Any:
        return layout_of(*layout[:axis], (piece, *layout[axis]), *layout[axis + 1 :])

    missing = missing_columns(layout, region.extents["n"])
    if alike and len(members) == 2 and region.is_half(layout):
        parts = tuple(one | other for one, other in zip(members[0].parts, members[1].parts, strict=True))
        return Member(with_outermost(missing[0]), parts, distance=int(missing[0].step))
    tops = [each for each in layout[axis][:1] if each.axis == "n" and each.size * each.step == region.extents["n"]]
    if alike and tops and not missing and all(len(member.parts) == 1 for member in members):
        return Member(with_outermost(Piece("s", sympy.Integer(len(members)))), tuple(each.parts[0] for each in members))
    raise Unsupported("it does not put whole results of the region side by side")


def half_of(cut: Cut, dimension: Dimension) -> tuple[Dimension, sympy.Expr, int] | None:
    """If `cut` takes one of each pair of columns: what is left of the dimension, the pairs' distance, and which one."""
    piece = dimension[0 if cut.step == 1 else -1]
    size = quotient(piece.size, 2)
    if piece.axis != "n" or size is None or sympy.expand(2 * cut.length) != size_of(dimension):
        return None
    if cut.step == 1 and cut.start in (0, cut.length):
        return (piece._replace(size=size), *dimension[1:]), piece.step * size, int(cut.start != 0)
    if cut.step == 2 and cut.start in (0, 1):
        return (*dimension[:-1], Piece("n", size, 2 * piece.step)), piece.step, int(cut.start)
    return None


def cut_of(node: Node) -> Cut:
    """A slice, a selection or one part of a split."""
    source, one = first_input(node), sympy.Integer(1)
    if source.target is aten.unbind.int:
        return Cut(argument(source, 1, "dim", 0) % (example(node).dim() + 1), sympy.Integer(node.args[1]), one)
    if node.target is operator.getitem:
        axis = argument(source, 2, "dim", 0) % example(node).dim()
        earlier = source.meta["val"][: node.args[1]]
        return Cut(axis, sympy.Add(*(expression_of(part.shape[axis]) for part in earlier)), shape_of(node)[axis])
    axis = argument(node, 1, "dim", 0) % example(source).dim()
    start = expression_of(argument(node, 2, "start") or 0)
    start += shape_of(source)[axis] if start.is_negative else 0
    if node.target is aten.select.int:
        return Cut(axis, start, one)
    return Cut(axis, start, shape_of(node)[axis], expression_of(argument(node, 4, "step", 1)))
