"""The device code that generated row kernels share. A sweep takes a row in tiles, with a line for each thread."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...epilogue import functions
from ...runtime.views import ALIGNED_COLUMNS

RUN = gl.constexpr(ALIGNED_COLUMNS)


class Matrix(NamedTuple):
    pointer: Any
    row_stride: int
    column_stride: int
    columns: int


@dataclass(frozen=True)
class RowConfig:
    launch_warps: int
    runs: int  # of 16 bytes, that a thread has of each tile
    aligned: tuple[bool, ...] = ()  # for each tensor, whether its rows are contiguous and start on a whole run
    whole_runs: bool = False  # the number of columns is a multiple of a run

    @property
    def threads(self) -> int:
        return 32 * self.launch_warps

    @property
    def tile(self) -> int:
        return self.threads * self.runs * ALIGNED_COLUMNS


@gluon.constexpr_function
def _layout(warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, ALIGNED_COLUMNS], [32, 1], [warps, 1], [1, 0])


@gluon.jit
def columns_of_tile(CONFIG: gl.constexpr) -> gl.tensor:
    """Neighbouring threads have neighbouring runs, so that a warp's accesses coalesce."""
    LAYOUT: gl.constexpr = _layout(CONFIG.launch_warps)
    threads = gl.arange(0, CONFIG.threads, gl.SliceLayout(1, LAYOUT))[:, None]
    own = gl.arange(0, CONFIG.runs * RUN, gl.SliceLayout(0, LAYOUT))[None, :]
    return (threads + own // RUN * CONFIG.threads) * RUN + own % RUN


@gluon.jit
def for_each_thread(VALUE: gl.constexpr, CONFIG: gl.constexpr) -> gl.tensor:
    return gl.full([CONFIG.threads], VALUE, gl.float32, gl.SliceLayout(1, _layout(CONFIG.launch_warps)))


@gluon.jit
def within(columns: gl.tensor, count: gl.tensor, CONFIG: gl.constexpr) -> gl.tensor:
    return columns < (count // RUN * RUN if CONFIG.whole_runs else count)  # the same for a whole run, and provably so


@gluon.jit
def address(matrix: Matrix, row: gl.tensor, columns: gl.tensor, ALIGNED: gl.constexpr) -> gl.tensor:
    if ALIGNED:
        return matrix.pointer + row * (matrix.row_stride // RUN * RUN) + columns
    else:
        return matrix.pointer + row * matrix.row_stride + columns * matrix.column_stride


@gluon.jit
def load_one(matrix: Matrix, row: gl.tensor, column: gl.tensor) -> gl.tensor:
    return gl.load(address(matrix, row, column, False), (column >= 0) & (column < matrix.columns), 0)


@gluon.jit
def store_one(matrix: Matrix, row: gl.tensor, column: gl.tensor, value: gl.tensor) -> None:
    gl.store(address(matrix, row, column, False), value, (column >= 0) & (column < matrix.columns))


@gluon.jit
def add_exponentials(top: gl.tensor, total: gl.tensor, scores: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Each thread's largest score so far, and its sum of exponentials below that."""
    new_top = gl.maximum(top, gl.reduce(scores, 1, functions.combine_max), tl.PropagateNan.ALL)
    shift = gl.where(new_top == float("-inf"), 0.0, new_top)  # or a stretch of masked classes would give NaN
    terms = functions.exp_flushed(functions.sub_exact(scores, shift[:, None]))
    return new_top, total * functions.exp_flushed(top - shift) + gl.reduce(terms, 1, functions.combine_sum)


@gluon.jit
def join_exponentials(tops: gl.tensor, totals: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    top = gl.reduce(tops, 0, functions.combine_max)
    return top, gl.reduce(totals * functions.exp_flushed(tops - top), 0, functions.combine_sum)
