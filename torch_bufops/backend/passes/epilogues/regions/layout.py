"""Where each element of a tensor lies in the matmul's result, whatever views came between.

Each dimension of a tensor is a run of pieces of the result's axes: b, m, s and n. The s axis counts equal parts that
lie side by side along the columns, such as the two halves of a packed gate. A broadcast tensor lacks some pieces.
"""

from collections.abc import Sequence
from typing import NamedTuple

import sympy

from .....epilogue.builder import Unsupported
from .....toolchain.sizes import hint_of

AXES = "bmsn"  # in memory order
ONE = sympy.Integer(1)


class Piece(NamedTuple):
    axis: str
    size: sympy.Expr
    step: sympy.Expr = ONE  # along the axis, from one index of the piece to the next


Dimension = tuple[Piece, ...]  # outermost piece first
Layout = tuple[Dimension, ...]


def layout_of(*dimensions: Sequence[Piece]) -> Layout:
    return tuple(map(_merged, dimensions))


def size_of(dimension: Sequence[Piece]) -> sympy.Expr:
    return sympy.expand(sympy.Mul(*(piece.size for piece in dimension)))


def pieces_of(layout: Layout) -> list[Piece]:
    return [piece for dimension in layout for piece in dimension]


def strides_of_pieces(layout: Layout, strides: Sequence[sympy.Expr]) -> list[sympy.Expr]:
    """In a tensor with `layout` and `strides`."""
    pairs = zip(layout, strides, strict=True)
    return [sympy.expand(stride * size_of(each[index + 1 :])) for each, stride in pairs for index in range(len(each))]


def memory_order(pieces: Sequence[Piece], axes: str = AXES) -> list[int]:
    return sorted(range(len(pieces)), key=lambda index: (axes.index(pieces[index].axis), -hint_of(pieces[index].step)))


def quotient(dividend: sympy.Expr, divisor: sympy.Expr) -> sympy.Expr | None:
    """None unless the division is exact for all values of the symbols."""
    ratio = dividend / divisor
    ratio = ratio if ratio.is_Number else sympy.expand(sympy.cancel(ratio))
    return ratio if ratio.is_integer else None


def reshaped(layout: Layout, shape: Sequence[sympy.Expr]) -> Layout:
    remaining = list(_merged(pieces_of(layout)))
    dimensions = []
    for size in shape:
        dimension = []
        while size != 1:
            piece = remaining.pop(0) if remaining else None
            if piece and (rest := quotient(size, piece.size)) is not None:
                dimension.append(piece)
                size = rest
            elif piece and (inner := quotient(piece.size, size)) is not None:
                dimension.append(Piece(piece.axis, size, sympy.expand(piece.step * inner)))
                remaining.insert(0, Piece(piece.axis, inner, piece.step))
                break
            else:
                raise Unsupported("its shape mixes the matmul's rows and columns")
        dimensions.append(dimension)
    return layout_of(*dimensions)


def permuted(layout: Layout, order: Sequence[int]) -> Layout:
    return tuple(layout[axis] for axis in order)


def before_permuting(layout: Layout, order: Sequence[int]) -> Layout:
    order = [axis % len(layout) for axis in order]
    return tuple(layout[order.index(axis)] for axis in range(len(layout)))


def broadcast_from(layout: Layout, shape: Sequence[sympy.Expr]) -> Layout:
    """The layout of a tensor of `shape` that is broadcast against one with `layout`."""
    trailing = layout[len(layout) - len(shape) :]
    return tuple(() if size == 1 else dimension for size, dimension in zip(shape, trailing, strict=True))


def with_gaps(pieces: Sequence[Piece], axis: str, extent: sympy.Expr) -> list[tuple[sympy.Expr, bool]]:
    """Sizes that tile one axis, outermost first, each with whether a piece covers it. `pieces` is in memory order."""
    parts: list[tuple[sympy.Expr, bool]] = []
    for piece in (piece for piece in pieces if piece.axis == axis):
        parts += [(quotient(extent, piece.size * piece.step), False), (piece.size, True)]
        extent = piece.step
    return [(size, covered) for size, covered in [*parts, (extent, False)] if size != 1] if parts else []


def missing_columns(layout: Layout, extent: sympy.Expr) -> list[Piece]:
    """The pieces of the n axis that a slice or a reduction took away."""
    missing = []
    for piece in sorted((each for each in pieces_of(layout) if each.axis == "n"), key=lambda each: -hint_of(each.step)):
        above = sympy.expand(piece.size * piece.step)
        missing.append(Piece("n", quotient(extent, above), above))
        extent = piece.step
    return [piece for piece in (*missing, Piece("n", extent)) if piece.size != 1]


def _merged(pieces: Sequence[Piece]) -> Dimension:
    merged: list[Piece] = []
    for piece in pieces:
        if merged and merged[-1].axis == piece.axis and merged[-1].step == sympy.expand(piece.step * piece.size):
            merged[-1] = piece._replace(size=size_of((merged[-1], piece)))
        elif piece.size != 1:
            merged.append(piece._replace(size=sympy.expand(piece.size)))
    return tuple(merged)
