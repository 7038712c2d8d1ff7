"""Asynchronous matrix products on the tensor cores, for a role of four warps."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_init, warpgroup_mma_wait

from ..toolchain.frontend import builtin, emit
from .bundles import like, several
from .fragments import halves, joined
from .spaces import is_power_of_two
from .views import buffer, tile_of

_INSTRUCTION_BYTES = 32  # of each row, along K


@gluon.constexpr_function
def accumulator_layout(columns: int) -> Any:
    """How the tensor cores spread a tile of this width over a role's registers."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@builtin
def accumulator(rows: int, columns: int, itemsize: int = 2) -> Any:
    """fp32 zeros for `mma` to add to, with operands of `itemsize` bytes an element."""
    if rows % 64 or not 8 <= columns <= 256 or not is_power_of_two(rows * columns):
        raise ValueError(f"accumulator: {rows}x{columns} must be powers of two, with 64+ rows and 8 to 256 columns")
    if (warps := int(emit(gl.num_warps))) != 4:
        raise ValueError(f"accumulator: the tensor cores need a role of 4 warps, not {warps}")
    if itemsize not in (1, 2):
        raise ValueError(f"accumulator: itemsize is {itemsize}; use 2 for 16-bit operands, or 1 for FP8")
    layout = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, _INSTRUCTION_BYTES // itemsize])
    return emit(warpgroup_mma_init, emit(gl.full, (rows, columns), 0, gl.float32, layout))


@builtin
def mma(a: buffer, b: buffer, total: Any, add: Any = True, transpose_a: bool = False, transpose_b: bool = False) -> Any:
    """Start `total + a @ b`, or `a @ b` where `add` is false. Only `mma_result` makes the sum readable."""
    operands = [
        emit(tile_of(operand).permute, (1, 0)) if transpose else tile_of(operand)
        for operand, transpose in ((a, transpose_a), (b, transpose_b))
    ]
    (rows, depth), (b_depth, columns) = (operand.shape for operand in operands)
    kind = getattr(total.type, "tensor_type", total.type)
    summed = [int(size) for size in kind.shape]
    if depth != b_depth or summed != [rows, columns]:
        raise ValueError(f"mma: [{rows}, {depth}] @ [{b_depth}, {columns}] does not give an accumulator of {summed}")
    if a.dtype.is_fp8() and (transpose_a or not transpose_b):
        raise ValueError("mma: FP8 operands need K innermost; store a as [M, K], b as [N, K], and pass transpose_b")
    if a.dtype.is_fp8() != (kind.layout.instr_shape[-1] == _INSTRUCTION_BYTES):
        raise ValueError(f"mma: {a.dtype} operands need an accumulator made with itemsize={a.kind.bytes_of(1)}")
    for operand in (a, b):
        if operand.space.row_major and operand.kind.bytes_of(operand.strides[-2]) > 16:
            raise ValueError(f"mma: the tensor cores read swizzled buffers, not {operand}")
    return emit(warpgroup_mma, *operands, total, use_acc=add, is_async=True)


@builtin
def mma_wait(totals: Any, pending: int) -> Any:
    """Wait until at most `pending` MMAs are in flight. The buffers of the older ones may then be released."""
    return like(totals, tuple(emit(warpgroup_mma_init, total) for total in _wait(several(totals), pending)))


@builtin
def mma_result(totals: Any) -> Any:
    """Wait for all MMAs, and return the accumulators as tensors."""
    return like(totals, _wait(several(totals), 0))


@builtin
def split_columns(tile: gl.tensor, width: int) -> tuple[gl.tensor, ...]:
    """Cut an accumulator into tiles of `width` columns. No data moves."""
    parts = [tile]
    while int(parts[0].shape[1]) > width:
        parts = [half for part in parts for half in emit(halves, part, 1)]
    return tuple(emit(gl.convert_layout, part, accumulator_layout(width), assert_trivial=True) for part in parts)


@builtin
def join_columns(tiles: tuple[gl.tensor, ...]) -> gl.tensor:
    """Put one or two accumulators side by side. No data moves."""
    if len(tiles) not in (1, 2):
        raise ValueError(f"join_columns: takes one or two tiles, not {len(tiles)}")
    whole = emit(joined, *tiles, 1) if len(tiles) == 2 else tiles[0]
    return emit(gl.convert_layout, whole, accumulator_layout(int(whole.shape[1])), assert_trivial=True)


def _wait(totals: tuple[Any, ...], pending: int) -> tuple[gl.tensor, ...]:
    results = emit(warpgroup_mma_wait, pending, totals)
    return (results,) if len(totals) == 1 else tuple(results)
