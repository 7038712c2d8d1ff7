"""Asynchronous matrix products on the tensor cores, for a role of four warps."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_init, warpgroup_mma_wait

from ..toolchain.frontend import builtin, emit
from .buffers import buffer, tile_of


@gluon.constexpr_function
def accumulator_layout(columns: int) -> Any:
    """How the tensor cores spread a tile of this width over a role's registers."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@builtin
def accumulator(rows: int, columns: int) -> Any:
    """fp32 zeros for `mma` to add to."""
    return emit(warpgroup_mma_init, emit(gl.full, (rows, columns), 0, gl.float32, accumulator_layout(columns)))


@builtin
def mma(a: buffer, b: buffer, total: Any, add: Any = True, transpose_a: bool = False, transpose_b: bool = False) -> Any:
    """Start `total + a @ b`, or `a @ b` where `add` is false. Only `mma_result` makes the sum readable."""
    operands = [
        emit(tile_of(operand).permute, (1, 0)) if transpose else tile_of(operand)
        for operand, transpose in ((a, transpose_a), (b, transpose_b))
    ]
    return emit(warpgroup_mma, *operands, total, use_acc=add, is_async=True)


@builtin
def mma_wait(totals: tuple[Any, ...], pending: int) -> tuple[Any, ...]:
    """Wait until at most `pending` MMAs are in flight. The buffers of the older ones may then be released."""
    return tuple(emit(warpgroup_mma_init, total) for total in _wait(totals, pending))


@builtin
def mma_result(totals: tuple[Any, ...]) -> tuple[gl.tensor, ...]:
    """Wait for all MMAs, and return the accumulators as tensors."""
    return _wait(totals, 0)


@builtin
def split_columns(tile: gl.tensor, width: int) -> tuple[gl.tensor, ...]:
    """Cut an accumulator into tiles of `width` columns. No data moves."""
    parts = [tile]
    while int(parts[0].shape[1]) > width:
        parts = [half for part in parts for half in emit(_halves, part)]
    return tuple(emit(gl.convert_layout, part, accumulator_layout(width), assert_trivial=True) for part in parts)


@gluon.jit
def _halves(tile: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    return tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()


def _wait(totals: tuple[Any, ...], pending: int) -> tuple[gl.tensor, ...]:
    results = emit(warpgroup_mma_wait, pending, totals)
    return (results,) if len(totals) == 1 else tuple(results)
