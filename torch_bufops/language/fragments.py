"""Make Triton emit a chosen matrix copy.

Gluon has no such op. Triton lowers an ordinary load or store to one if the register layout spreads each 16-byte row
over a warp as the instruction does, and then moves as many matrices at once as it can. So the layout is checked here,
and for fewer matrices the tile is cut until a warp has no more than that in each piece.
"""

from dataclasses import replace
from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..toolchain.frontend import emit, launch_options, to_python
from .matrix_copies import matrix_copy
from .spaces import SWIZZLE_ROWS

_THREAD_BITS = 128  # the most that one instruction moves for a thread


def fragment_layout(copy: matrix_copy, shape: tuple[int, ...], warps: int) -> Any:
    """The bits of a position go to one matrix, then one instruction, then the warps, then further instructions."""
    _check_target(copy)
    if problem := _size_problem(copy, shape):
        raise ValueError(f"{copy}: {problem}")
    (height, width), fragment = copy.fragment.shape, copy.fragment
    down = [[height << bit, 0] for bit in range(_log2(shape[0] // height))]
    across = [[0, width << bit] for bit in range(_log2(shape[1] // width))]
    matrices = [(first or second).pop(0) for first, second in ((down, across), (across, down))[: _log2(copy.matrices)]]
    warp_bases = [(down or across or [[0, 0]]).pop(0) for _ in range(_log2(warps))]
    registers = [*map(list, fragment.registers), *matrices, *across, *down]
    return gl.DistributedLinearLayout(registers, list(map(list, fragment.lanes)), warp_bases, [], list(shape))


def load_fragments(copy: matrix_copy, memory: Any, layout: Any) -> gl.tensor:
    linear = _checked(copy, memory, layout)
    if not _is_too_large(copy, linear):
        return emit(memory.load, layout)
    axis, half = _halve(copy, linear)
    low, high = (load_fragments(copy, part, half) for part in _memory_halves(memory, axis))
    return emit(gl.convert_layout, emit(joined, low, high, axis), layout, assert_trivial=True)


def store_fragments(copy: matrix_copy, memory: Any, value: gl.tensor) -> None:
    linear = _checked(copy, memory, value.type.layout)
    if not _is_too_large(copy, linear):
        emit(memory.store, value)
        return
    axis, half = _halve(copy, linear)
    for part, piece in zip(_memory_halves(memory, axis), emit(halves, value, axis), strict=True):
        store_fragments(copy, part, emit(gl.convert_layout, piece, half, assert_trivial=True))


def obstacle(copy: matrix_copy, memory: Any, layout: Any) -> str | None:
    """Why `copy` cannot move `memory` to or from registers in `layout`."""
    shape = tuple(memory.shape)
    if memory.dtype.primitive_bitwidth != copy.bits:
        return f"it moves {copy.bits}-bit elements, not {memory.dtype}"
    if problem := _size_problem(copy, shape):
        return problem
    if not _keeps_rows_together(memory.layout, copy.fragment.shape[1]):
        return f"it needs 16 adjacent bytes of each row, which {memory.layout} does not give"
    if isinstance(layout, (gl.AutoLayout, gl.CoalescedLayout)) or not _matches(copy, _linear(layout, shape)):
        return f"the register layout {layout} does not hold its matrices; use bl.register_layout(dtype, shape, copy)"
    return None


@gluon.jit
def halves(tile: gl.tensor, AXIS: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """No data moves, so each thread must hold the same places of both halves."""
    if AXIS == 0:
        return tile.reshape(2, tile.shape[0] // 2, tile.shape[1]).permute(1, 2, 0).split()
    else:
        return tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()


@gluon.jit
def joined(low: gl.tensor, high: gl.tensor, AXIS: gl.constexpr) -> gl.tensor:
    if AXIS == 0:
        return gl.join(low, high).permute(2, 0, 1).reshape(2 * low.shape[0], low.shape[1])
    else:
        return gl.join(low, high).permute(0, 2, 1).reshape(low.shape[0], 2 * low.shape[1])


def _checked(copy: matrix_copy, memory: Any, layout: Any) -> Any:
    _check_target(copy)
    if problem := obstacle(copy, memory, layout):
        raise ValueError(f"{copy}: {problem}")
    return _linear(layout, tuple(memory.shape))


def _check_target(copy: matrix_copy) -> None:
    capability = int(launch_options().arch.removeprefix("sm"))
    if capability < copy.capability:
        raise ValueError(f"{copy} needs sm_{copy.capability}, and the kernel is compiled for sm_{capability}")


def _size_problem(copy: matrix_copy, shape: tuple[int, ...]) -> str | None:
    height, width = copy.fragment.shape
    if len(shape) != 2 or (shape[0] // height) * (shape[1] // width) < copy.matrices:
        return f"a tile of {list(shape)} does not hold {copy.matrices} matrices of {height} rows by {width} columns"
    return None


def _keeps_rows_together(layout: Any, width: int) -> bool:
    if isinstance(layout, gl.SwizzledSharedLayout):
        return list(layout.order) == [1, 0] and (layout.max_phase == 1 or layout.vec >= width)
    return isinstance(layout, gl.NVMMASharedLayout) and not layout.transposed and not layout.fp4_padded


def _linear(layout: Any, shape: tuple[int, ...]) -> Any:
    """`layout` as bases, without the registers that only repeat others."""
    linear = to_python(emit(gl.to_linear_layout, layout, list(shape)))
    return replace(linear, reg_bases=[list(basis) for basis in linear.reg_bases if any(basis)])


def _matches(copy: matrix_copy, linear: Any) -> bool:
    """Rows may lie anywhere, but the columns within a row must be spread exactly as in the fragment."""
    fragment, width = copy.fragment, copy.fragment.shape[1]

    def within_row(bases: Any) -> list[Any]:
        return [tuple(basis) if basis[1] % width else None for basis in bases]

    return (
        within_row(linear.lane_bases) == within_row(fragment.lanes)
        and set(within_row(linear.reg_bases)) - {None} == set(within_row(fragment.registers)) - {None}
        and not any(within_row(linear.warp_bases))
        and 1 << len(linear.reg_bases) >= _elements(copy)
    )


def _elements(copy: matrix_copy) -> int:
    """That one instruction moves for a thread."""
    return copy.matrices << len(copy.fragment.registers)


def _is_too_large(copy: matrix_copy, linear: Any) -> bool:
    return min(1 << len(linear.reg_bases), _THREAD_BITS // copy.bits) > _elements(copy)


def _halve(copy: matrix_copy, linear: Any) -> tuple[int, Any]:
    """An axis along which each thread holds both halves of the tile, and the layout of a half."""
    rows, columns = linear.shape
    for axis, basis, least in ((1, [0, columns // 2], copy.fragment.shape[1]), (0, [rows // 2, 0], SWIZZLE_ROWS)):
        if basis in linear.reg_bases and basis[axis] >= least:
            registers = [each for each in linear.reg_bases if each != basis]
            return axis, replace(linear, reg_bases=registers, shape=[rows - basis[0], columns - basis[1]])
    held = (1 << len(linear.reg_bases)) * copy.matrices // _elements(copy)
    raise ValueError(
        f"{copy}: this register layout gives a warp {held} matrices in a piece of {[rows, columns]} that cannot be "
        f"cut further; move {held} at once, or use bl.register_layout(dtype, shape, copy)"
    )


def _memory_halves(memory: Any, axis: int) -> list[Any]:
    size = memory.shape[axis] // 2
    return [emit(memory.slice, start, size, axis) for start in (0, size)]


def _log2(number: int) -> int:
    return number.bit_length() - 1
