"""Buffers in shared memory: allocation, views, and copies to and from registers."""

import math
from dataclasses import dataclass
from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..toolchain.descriptors import swizzled_layout
from ..toolchain.frontend import Record, builtin, emit

VIEW_ALIGNMENT = 32  # bytes


@dataclass(frozen=True)
class buffer_type:
    """What is known of a buffer at compile time. The last two dimensions are a tile; the others count slots."""

    dtype: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements, before swizzling

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.primitive_bitwidth // 8

    def __str__(self) -> str:
        return f"buffer<{'x'.join(map(str, self.shape))}x{self.dtype}, strides={list(self.strides)}>"


class buffer(Record):
    """A view of shared memory.

    `memory` is one tile, or the allocation's whole stack of tiles with the view starting at `first`. Gluon cannot
    index a slice, so slot offsets add up in `first` until one tile is left.
    """

    @property
    def dtype(self) -> Any:
        return self.kind.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.kind.shape

    @builtin
    def subview(self, offsets: Any, sizes: Any, strides: Any = None) -> "buffer":
        return subview(self, offsets, sizes, strides)

    @builtin
    def __getitem__(self, slot: Any) -> "buffer":
        """One slot of the leading dimension, without that dimension."""
        if len(self.shape) < 3:
            raise TypeError(f"{self.kind} is a single tile and has no slots; cut it with subview")
        rest = self.shape[1:]
        view = subview(self, (slot, *(0 for _ in rest)), (1, *rest))
        return buffer(memory=view.memory, first=view.first, kind=buffer_type(self.dtype, rest, self.kind.strides[1:]))


@builtin
def alloc(dtype: Any, shape: tuple[int, ...]) -> buffer:
    """Swizzled shared memory, uninitialized."""
    if len(shape) < 2 or not all(isinstance(size, int) and size > 0 for size in shape):
        raise ValueError(f"alloc: shape {list(shape)} must be two or more positive sizes known at compile time")
    tile = shape[-2:]
    _check_powers_of_two("alloc", tile)
    slots = math.prod(shape[:-2])
    memory = emit(gl.allocate_shared_memory, dtype, (slots, *tile) if slots > 1 else tile, swizzled_layout(dtype, tile))
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return buffer(memory=memory, first=emit(gl.to_tensor, 0), kind=buffer_type(dtype, shape, strides))


@builtin
def subview(source: buffer, offsets: tuple[Any, ...], sizes: tuple[int, ...], strides: Any = None) -> buffer:
    """Part of `source`, never a copy. A slot's offset may be a run-time value; a tile is cut at compile time."""
    _check_view(source, offsets, sizes, strides or (1,) * len(sizes))
    memory, first = source.memory, source.first
    if memory.rank == 3:
        for offset, stride in zip(offsets[:-2], source.kind.strides, strict=False):
            if not isinstance(offset, int) or offset:
                first = emit(_advance, first, offset, stride // source.kind.strides[-3])
        if math.prod(sizes[:-2]) == 1:
            memory = emit(memory.index, first)
    for axis, (offset, size) in enumerate(zip(offsets[-2:], sizes[-2:], strict=True)):
        if size != source.shape[axis - 2]:
            memory = emit(memory.slice, offset, size, axis)
    return buffer(memory=memory, first=first, kind=buffer_type(source.dtype, sizes, source.kind.strides))


@builtin
def to_tensor(source: buffer, layout: Any = None) -> gl.tensor:
    """Load one tile into registers, by default in a layout that reads 16 bytes a thread."""
    return emit(tile_of(source).load, layout or _row_major_layout(source.dtype, source.shape[-1]))


@builtin
def to_buffer(value: gl.tensor, bind_buffer: buffer | None = None) -> buffer:
    """Store registers into `bind_buffer`, or into a new buffer."""
    target = alloc(value.dtype, tuple(map(int, value.shape))) if bind_buffer is None else bind_buffer
    emit(tile_of(target).store, value)
    return target


def tile_of(source: buffer) -> Any:
    """Gluon's descriptor of a buffer that is one tile."""
    if source.memory.rank == 3:
        raise TypeError(f"{source.kind} holds several tiles; pick one with [slot] first")
    return source.memory


@gluon.jit
def _advance(first: gl.tensor, offset: gl.tensor, TILES: gl.constexpr) -> gl.tensor:
    return first + gl.cast(offset, gl.int32) * TILES


def _row_major_layout(dtype: Any, columns: int) -> Any:
    vector = min(columns, 128 // dtype.primitive_bitwidth)
    lanes = min(32, columns // vector)
    return gl.BlockedLayout([1, vector], [32 // lanes, lanes], [int(emit(gl.num_warps)), 1], [1, 0])


def _check_powers_of_two(caller: str, tile: tuple[int, ...]) -> None:
    if any(size & (size - 1) for size in tile):
        raise ValueError(f"{caller}: tile sizes {list(tile)} must be powers of two")


def _check_view(source: buffer, offsets: tuple[Any, ...], sizes: tuple[int, ...], strides: tuple[int, ...]) -> None:
    """Gluon aborts the process on some bad views, so none may reach it."""
    rank = len(source.shape)
    if not len(offsets) == len(sizes) == len(strides) == rank:
        raise ValueError(f"subview: {source.kind} needs {rank} offsets, sizes and strides")
    if not all(isinstance(number, int) for number in (*sizes, *strides)):
        raise ValueError("subview: sizes and strides must be known at compile time")
    if any(stride != 1 for stride in strides):
        raise ValueError(f"subview: strides {list(strides)} must all be 1")
    for axis, (offset, size, extent) in enumerate(zip(offsets, sizes, source.shape, strict=True)):
        if not isinstance(offset, int):
            if axis >= rank - 2 or size != 1:
                raise ValueError(f"subview: the run-time offset in dimension {axis} may only pick one slot")
        elif offset < 0 or size < 1 or offset + size > extent:
            raise ValueError(f"subview: offset {offset} and size {size} leave dimension {axis} of size {extent}")
    if sizes[-2:] != source.shape[-2:]:
        _check_tile_cut(source, offsets[-2:], sizes)


def _check_tile_cut(source: buffer, offsets: tuple[int, ...], sizes: tuple[int, ...]) -> None:
    if math.prod(sizes[:-2]) != 1:
        raise ValueError(f"subview: sizes {list(sizes)} cut the tiles of several slots; pick one slot first")
    rows, columns = tile = sizes[-2:]
    _check_powers_of_two("subview", tile)
    if any(offset % size for offset, size in zip(offsets, tile, strict=True)):
        raise ValueError(f"subview: offsets {list(offsets)} must be multiples of the sizes {list(tile)}")
    row_bytes = columns * source.dtype.primitive_bitwidth // 8
    swizzle = max(source.memory.layout.swizzle_byte_width, VIEW_ALIGNMENT)
    if row_bytes < swizzle or rows < 8:
        raise ValueError(f"subview: {rows} rows of {row_bytes} bytes cut the swizzle's 8 rows of {swizzle} bytes")
