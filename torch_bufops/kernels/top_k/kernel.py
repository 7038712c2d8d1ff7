"""The device code. A row lies in one warp's registers, and each round takes its largest remaining score."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ... import language as bl

TAKEN = gl.constexpr(-(2**31))  # below the key of every float
MAGNITUDE = gl.constexpr(2**31 - 1)


class Scores(NamedTuple):
    pointer: Any
    rows: int
    columns: int
    row_stride: int
    column_stride: int


@gluon.jit
def _ordered(bits: gl.tensor) -> gl.tensor:
    """From a float's bits to an integer that sorts as the float does, and back."""
    return bits ^ ((bits >> 31) & MAGNITUDE)


@gluon.jit
def bufops_top_k(scores: Scores, values: gl.tensor, indices: gl.tensor, k: gl.tensor, CONFIG: gl.constexpr) -> None:
    """Largest first. As in PyTorch, NaN is the largest; of equal scores, the first is taken."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1], [32 // CONFIG.lanes, CONFIG.lanes], [4, 1], [1, 0])
    rows = gl.program_id(0).to(gl.int64) * CONFIG.rows + gl.arange(0, CONFIG.rows, gl.SliceLayout(1, LAYOUT))
    columns = gl.arange(0, CONFIG.columns, gl.SliceLayout(0, LAYOUT))[None, :]
    exists = (rows < scores.rows)[:, None] & (columns < scores.columns)
    bl.follow_previous_kernel()
    loaded = gl.load(scores.pointer + rows[:, None] * scores.row_stride + columns * scores.column_stride, exists)
    loaded = loaded.to(gl.float32)
    keys = gl.where(loaded != loaded, MAGNITUDE, _ordered(loaded.to(gl.int32, bitcast=True)))
    keys = gl.where(exists, keys, TAKEN)
    ranks = gl.arange(0, CONFIG.lanes, gl.SliceLayout(0, LAYOUT))[None, :]
    tops = gl.zeros((CONFIG.rows, CONFIG.lanes), gl.int32, LAYOUT)
    places = gl.zeros((CONFIG.rows, CONFIG.lanes), gl.int32, LAYOUT)
    for rank in range(k):
        top = gl.max(keys, 1)[:, None]
        place = gl.min(gl.where(keys == top, columns, CONFIG.columns), 1)[:, None]
        keys = gl.where(columns == place, TAKEN, keys)
        tops, places = gl.where(ranks == rank, top, tops), gl.where(ranks == rank, place, places)
    results, is_chosen = rows[:, None] * k + ranks, (rows < scores.rows)[:, None] & (ranks < k)
    gl.store(values + results, _ordered(tops).to(gl.float32, bitcast=True).to(values.dtype.element_ty), is_chosen)
    gl.store(indices + results, places.to(gl.int64), is_chosen)
