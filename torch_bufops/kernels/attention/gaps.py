"""Hidden blocks in the middle of what a tile sees.

A mask's summary cuts the columns into at most 32 pieces, and has a word for each band, with a bit for each piece that
it sees. As under block lists, a tile then counts its blocks as if the pieces that it sees lay side by side.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.extra import libdevice

from .config import LIST_BLOCK

ALL_PIECES = gl.constexpr(-1)
_LEAST_SHIFT = gl.constexpr(LIST_BLOCK.bit_length() - 1)


@gluon.jit
def piece_shift(columns: gl.tensor) -> gl.tensor:
    """The binary logarithm of a piece's width. No block is wider than a piece."""
    return gl.maximum(32 - libdevice.clz(columns - 1) - 5, _LEAST_SHIFT)


@gluon.jit
def bit_of(column: gl.tensor, columns: gl.tensor) -> gl.tensor:
    return 1 << ((column >> piece_shift(columns)) & 31)


@gluon.jit
def has_gaps(pieces: gl.tensor) -> gl.tensor:
    """Adding its lowest bit clears a word's first run of ones."""
    return (pieces + (pieces & -pieces)) & pieces != 0


@gluon.jit
def _count_before(pieces: gl.tensor, piece: gl.tensor) -> gl.tensor:
    return libdevice.popc(pieces & ~(-1 << piece))


@gluon.jit
def without_gaps(column: gl.tensor, pieces: gl.tensor, shift: gl.tensor) -> gl.tensor:
    """How many of the columns before this one lie in the pieces."""
    piece = gl.minimum(gl.maximum(column >> shift, 0), 31)
    return (_count_before(pieces, piece) << shift) + ((pieces >> piece) & 1) * (column - (piece << shift))


@gluon.jit
def with_gaps(count: gl.tensor, pieces: gl.tensor, shift: gl.tensor) -> gl.tensor:
    """The column in the pieces that has `count` of theirs before it."""
    column = count + 0
    if pieces != ALL_PIECES:
        rank, piece = count >> shift, count * 0
        for bit in gl.static_range(4, -1, -1):
            piece = gl.where(_count_before(pieces, piece + (1 << bit)) <= rank, piece + (1 << bit), piece)
        column = count + ((piece - rank) << shift)
    return column
