"""Buffers and their views."""

import math
from dataclasses import replace
from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..toolchain.drift import reinterpret
from ..toolchain.frontend import Record, builtin, emit
from .footprint import note_use
from .spaces import address_space
from .view_rules import check_bounds, check_cut


class buffer(Record):
    """A view of shared memory.

    `memory` is one tile, or the allocation's whole stack of tiles with the view starting at `first`. A vector is a
    tile of one row. Gluon cannot index a slice, so slot offsets add up in `first` until one tile is left, and a cut
    that must wait for an index stays in `corner`, as its row and column.
    """

    corner = (0, 0)

    @property
    def dtype(self) -> Any:
        return self.kind.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.kind.shape

    @property
    def strides(self) -> tuple[int, ...]:
        return self.kind.strides

    @property
    def space(self) -> address_space:
        return self.kind.space

    def __str__(self) -> str:
        return f"{self.kind} at {list(self.corner)}" if any(self.corner) else str(self.kind)

    @builtin
    def subview(self, offsets: Any, sizes: Any, strides: Any = None) -> "buffer":
        return subview(self, offsets, sizes, strides)

    @builtin
    def __getitem__(self, slot: Any) -> "buffer":
        """One slot of the leading dimension, without that dimension."""
        if len(self.shape) < 2:
            raise TypeError(f"{self.kind} is a vector and has no slots; cut it with subview")
        rest = self.shape[1:]
        view = subview(self, (slot, *(0 for _ in rest)), (1, *rest))
        kind = replace(self.kind, shape=rest, strides=self.strides[1:])
        return buffer(memory=view.memory, first=view.first, kind=kind, corner=view.corner)


@builtin
def subview(source: buffer, offsets: tuple[Any, ...], sizes: tuple[int, ...], strides: Any = None) -> buffer:
    """Part of `source`, never a copy. A slot's offset may be a run-time value; a tile is cut at compile time."""
    require_buffer("subview", source)
    check_bounds(source.kind, offsets, sizes, (1,) * len(source.shape) if strides is None else strides)
    memory, first = source.memory, source.first
    tile = tuple(memory.type.alloc_shape[-2:])
    slot_axes = max(0, len(sizes) - (1 if tile[0] == 1 else 2))
    check_cut(source.kind, offsets, sizes, slot_axes, tile)
    note_use(memory)

    row, column = (0, *offsets[slot_axes:])[-2:]
    corner = (_add(source.corner[0], row), source.corner[1] + column)
    if memory.rank == 3:
        for offset, stride in zip(offsets[:slot_axes], source.strides, strict=False):
            if not isinstance(offset, int) or offset:
                first = emit(_advance, first, offset, stride // math.prod(tile))
        if math.prod(sizes[:slot_axes]) == 1:
            memory = emit(memory.index, first)
    if memory.rank == 2:
        cut = _cut_rows_first if source.space.row_major else _slice
        memory, corner = cut(memory, source.space, corner, (1, *sizes[slot_axes:])[-2:])
    if memory is source.memory and first is source.first:
        first = emit(_advance, first, 0, 1)  # Triton takes views with the same IR values for the same view
    return buffer(memory=memory, first=first, kind=replace(source.kind, shape=sizes), corner=corner)


def tile_of(source: buffer, rank: int | None = None) -> Any:
    """Gluon's descriptor of a buffer that is one tile. A single row may be had with `rank` 1 or 2."""
    memory, columns = source.memory, source.shape[-1]
    if memory.rank == 3:
        raise TypeError(f"{source.kind} holds several tiles; pick one with [slot] first")
    note_use(memory)
    if (rank or len(source.shape)) == 1:
        return _regroup(memory, source.space, (), (columns,))
    return memory if memory.shape[1] == columns else emit(memory.slice, source.corner[1], columns, 1)


def require_buffer(caller: str, value: Any) -> None:
    if not isinstance(value, buffer):
        raise TypeError(f"{caller}: expected a buffer, not {type(value).__name__} {value}")


def _slice(memory: Any, space: address_space, corner: Any, sizes: Any) -> tuple[Any, tuple[int, int]]:
    for axis, (offset, size) in enumerate(zip(corner, sizes, strict=True)):
        if size != memory.shape[axis]:
            memory = emit(memory.slice, offset, size, axis)
    return memory, (0, 0)


def _cut_rows_first(memory: Any, space: address_space, corner: Any, sizes: Any) -> tuple[Any, tuple[int, int]]:
    """A contiguous part of a row-major tile is one slot of a stack of such parts, so its offset may be run-time."""
    (height, width), (row, column), (rows, columns) = memory.shape, corner, sizes
    if rows != height:
        stack = _regroup(memory, space, (height // rows,), (rows, width))
        memory = emit(stack.index, row // rows if isinstance(row, int) else row)
    if rows == 1 and columns != width:
        stack = _regroup(memory, space, (width // columns,), (1, columns))
        return emit(stack.index, column // columns), (0, 0)
    return memory, (0, column)


def _regroup(memory: Any, space: address_space, slots: tuple[int, ...], tile: tuple[int, ...]) -> Any:
    return emit(getattr(memory, reinterpret), memory.dtype, (*slots, *tile), space.layout(memory.dtype, tile))


def _add(known: int, offset: Any) -> Any:
    return known + offset if isinstance(offset, int) else emit(_advance, known, offset, 1)


@gluon.jit
def _advance(first: gl.tensor, offset: gl.tensor, TILES: gl.constexpr) -> gl.tensor:
    return first + gl.cast(offset, gl.int32) * TILES
