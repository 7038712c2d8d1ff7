"""Allocate buffers, and copy between them and registers."""

import math
from typing import Any

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from ..toolchain.frontend import allocate_for_whole_kernel, builtin, emit
from .footprint import note_allocation
from .fragments import fragment_layout, load_fragments, store_fragments
from .matrix_copies import ldmatrix, matrix_copy, stmatrix
from .spaces import address_space, buffer_type, default_space, is_power_of_two
from .views import buffer, require_buffer, tile_of


@builtin
def alloc(dtype: Any, shape: tuple[int, ...], space: address_space | None = None, exclusive: bool = False) -> buffer:
    """Uninitialized shared memory. No other buffer ever occupies the bytes of an `exclusive` one."""
    if not isinstance(dtype, gl.dtype) or getattr(dtype, "primitive_bitwidth", 0) < 8:
        raise TypeError(f"alloc: {dtype} is not an integer or float type of 8 bits or more, such as bl.float32")
    _check_shape("alloc", shape)
    rows, columns = (1, *shape)[-2:]
    space = default_space(dtype, (rows, columns)) if space is None else space
    if not isinstance(space, address_space):
        raise TypeError(f"alloc: {space!r} is not an address space, such as bl.SWIZZLED or bl.PLAIN")
    if len(shape) == 1 and not space.row_major:
        raise ValueError(f"alloc: a vector of {columns} cannot be {space}; use bl.PLAIN")
    tile = (1 if space.row_major and not is_power_of_two(rows) else rows, columns)
    if not all(map(is_power_of_two, tile)):
        raise ValueError(f"alloc: tile sizes {list(shape[-2:])} must be powers of two")
    slots = math.prod(shape) // math.prod(tile)
    arguments = (dtype, (slots, *tile) if slots > 1 else tile, space.layout(dtype, tile))
    memory = allocate_for_whole_kernel(*arguments) if exclusive else emit(gl.allocate_shared_memory, *arguments)
    kind = buffer_type(dtype, shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))), space)
    note_allocation(memory, kind, exclusive)
    return buffer(memory=memory, first=emit(gl.to_tensor, 0), kind=kind, corner=(0, 0))


@builtin
def to_tensor(
    source: buffer,
    layout: Any = None,
    *,
    writable: bool = False,
    target_shape: tuple[int, ...] | None = None,
    copy: ldmatrix | None = None,
) -> gl.tensor:
    """Load one tile into registers. `writable` fences the reads, so that TMA may then overwrite the buffer."""
    require_buffer("to_tensor", source)
    _require_copy("to_tensor", copy, ldmatrix)
    memory = tile_of(source)
    shape = tuple(memory.shape)
    if target_shape not in (None, shape):
        _check_shape("to_tensor", target_shape)
        if math.prod(target_shape or ()) != math.prod(shape):
            raise ValueError(
                f"to_tensor: target_shape {target_shape} must hold the {math.prod(shape)} elements of {source}"
            )
        value = emit(gl.reshape, to_tensor(source, writable=writable, copy=copy), target_shape)
        return value if layout is None else emit(gl.convert_layout, value, layout)
    layout = layout or register_layout(source.dtype, shape, copy)
    value = emit(memory.load, layout) if copy is None else load_fragments(copy, memory, layout)
    if writable:
        emit(fence_async_shared)
    return value


@builtin
def to_buffer(
    value: gl.tensor,
    bind_buffer: buffer | None = None,
    *,
    space: address_space | None = None,
    copy: stmatrix | None = None,
) -> buffer:
    """Store registers into `bind_buffer`, or into a new buffer."""
    if not isinstance(value, gl.tensor) or not value.shape:
        raise TypeError(f"to_buffer: expected a tensor with at least one dimension, not {value}")
    _require_copy("to_buffer", copy, stmatrix)
    shape = tuple(map(int, value.shape))
    target = alloc(value.dtype, shape, space) if bind_buffer is None else bind_buffer
    require_buffer("to_buffer", target)
    if space not in (None, target.space):
        raise ValueError(f"to_buffer: space is {space}, but bind_buffer is {target}")
    if value.dtype != target.dtype or squeezed(shape) != squeezed(target.shape):
        raise ValueError(f"to_buffer: a {value.dtype} tensor of {list(shape)} does not match {target}")
    memory = tile_of(target, min(len(shape), 2))
    if len(shape) > 2:
        value = emit(gl.reshape, value, shape[-2:])
    if isinstance(value.type.layout, gl.AutoLayout):
        value = emit(gl.set_auto_layout, value, register_layout(value.dtype, shape[-2:], copy))
    if copy is None:
        emit(memory.store, value)
    else:
        store_fragments(copy, memory, value)
    return target


@builtin
def register_layout(dtype: Any, shape: tuple[int, ...], copy: matrix_copy | None = None) -> Any:
    """The layout that `to_tensor` chooses: one that suits `copy`, or else gives a thread up to 16 adjacent bytes."""
    _check_shape("register_layout", shape)
    warps = int(emit(gl.num_warps))
    if copy is not None:
        return fragment_layout(copy, shape, warps)
    vector = min(shape[-1], 128 // dtype.primitive_bitwidth)
    if len(shape) == 1:
        return gl.BlockedLayout([min(vector, max(1, shape[0] // (32 * warps)))], [32], [warps], [0])
    lanes, ones = min(32, shape[-1] // vector), [1] * (len(shape) - 2)
    order = list(reversed(range(len(shape))))
    return gl.BlockedLayout([*ones, 1, vector], [*ones, 32 // lanes, lanes], [*ones, warps, 1], order)


def squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """`shape` without its leading ones."""
    return squeezed(shape[1:]) if len(shape) > 1 and shape[0] == 1 else shape


def _check_shape(caller: str, shape: Any) -> None:
    if not (isinstance(shape, tuple) and shape and all(isinstance(size, int) and size > 0 for size in shape)):
        shown = f"[{', '.join(map(str, shape))}]" if isinstance(shape, tuple) else shape
        raise ValueError(f"{caller}: shape {shown} must be a tuple of positive sizes known at compile time")


def _require_copy(caller: str, copy: Any, kind: type) -> None:
    if not (copy is None or isinstance(copy, kind)):
        raise TypeError(f"{caller}: copy must be a bl.{kind.__name__}, not {copy}")
