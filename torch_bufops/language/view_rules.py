"""Which views exist. Gluon aborts the process on some bad ones, so none may reach it."""

import math
from typing import Any

from triton.experimental.gluon import language as gl

from .spaces import buffer_type, is_power_of_two

VIEW_ALIGNMENT = 32  # bytes


def check_bounds(kind: buffer_type, offsets: Any, sizes: Any, strides: Any) -> None:
    rank = len(kind.shape)
    if not all(isinstance(each, tuple) and len(each) == rank for each in (offsets, sizes, strides)):
        raise ValueError(f"subview: {kind} needs tuples of {rank} offsets, sizes and strides")
    for axis, (offset, size, stride, extent) in enumerate(zip(offsets, sizes, strides, kind.shape, strict=True)):
        for name, number in (("size", size), ("stride", stride)):
            if not isinstance(number, int):
                raise ValueError(f"subview: the {name} in dimension {axis} must be an integer known at compile time")
        if stride != 1:
            raise ValueError(f"subview: the stride in dimension {axis} is {stride}, and must be 1")
        if size < 1:
            raise ValueError(f"subview: the size in dimension {axis} is {size}, and must be at least 1")
        if isinstance(offset, int):
            if offset < 0:
                raise ValueError(f"subview: the offset in dimension {axis} is {offset}, and must not be negative")
            if offset + size > extent:
                raise ValueError(f"subview: offset {offset} and size {size} leave dimension {axis} of size {extent}")
        elif not (isinstance(offset, gl.tensor) and offset.dtype.is_int() and not offset.shape):
            raise TypeError(f"subview: the offset in dimension {axis} must be one integer, not {offset}")
        elif axis == rank - 1 or size != 1:
            raise ValueError(
                f"subview: a run-time offset picks one slot or row, not {size} of {extent} in dimension {axis} "
                f"of {kind}; the offsets of tiles and of columns must be known at compile time"
            )


def check_cut(kind: buffer_type, offsets: Any, sizes: Any, slot_axes: int, tile: tuple[int, ...]) -> None:
    """The first `slot_axes` dimensions count tiles, which were allocated with the shape `tile`."""
    if sizes[-2:] == kind.shape[-2:]:
        return
    inner = list(zip(offsets[slot_axes:], sizes[slot_axes:], strict=True))
    if not all(is_power_of_two(size) for _, size in inner):
        raise ValueError(f"subview: tile sizes {list(sizes[slot_axes:])} must be powers of two")
    for axis, (offset, size) in enumerate(inner, start=slot_axes):
        if isinstance(offset, int) and offset % size:
            raise ValueError(f"subview: offset {offset} in dimension {axis} must be a multiple of the size {size}")
        if not isinstance(offset, int) and math.prod(sizes[:slot_axes]) > 1:
            raise ValueError(f"subview: sizes {list(sizes)} span several slots; pick one before a run-time row")
    if (start := kind.bytes_of(offsets[-1])) % VIEW_ALIGNMENT:
        raise ValueError(
            f"subview: column {offsets[-1]} starts at byte {start}, which must be a multiple of {VIEW_ALIGNMENT}"
        )
    if len(sizes) > 1 and (pitch := kind.bytes_of(kind.strides[-2])) % VIEW_ALIGNMENT:
        raise ValueError(
            f"subview: the row pitch of {kind} is {pitch} bytes, and must be a multiple of {VIEW_ALIGNMENT}"
        )
    rows, columns = (1, *sizes)[-2:]
    least_rows, least_columns = kind.space.smallest_cut(kind.dtype, tile)
    if rows < least_rows or columns < least_columns:
        raise ValueError(
            f"subview: {rows} rows of {kind.bytes_of(columns)} bytes cut the {kind.space} pattern of {least_rows} rows "
            f"of {kind.bytes_of(least_columns)} bytes; take more, or allocate with space=bl.PLAIN"
        )
