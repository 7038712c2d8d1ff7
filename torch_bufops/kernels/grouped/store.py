"""The store for ragged rows. TMA clips only at the end of a tensor, and would overwrite the next group's rows."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ... import language as bl
from ...toolchain.frontend import builtin
from ..gemm.problem import INDEX_LIMIT
from ..gemm.scheduler import BAND
from ..gemm.store import EpilogueStore
from ..hopper import BAND_ROWS
from ..pointers import Extent

NOWHERE = gl.constexpr(INDEX_LIMIT)  # a row that no tensor has
MAX_STRIDE = 2**31 // (2 * BAND_ROWS)


class Matrix(NamedTuple):
    """An output that has a descriptor, and so rows of whole multiples of 16 bytes."""

    pointer: Any
    stride: int  # below MAX_STRIDE


class RaggedRowsStore(EpilogueStore):
    """Stores a group's last, partly filled band from the queue's buffers into `matrices`, by pointers."""

    @gluon.jit
    def send(self, step: gl.tensor, values: gl.tuple, extent: Extent, origin: gl.tuple, CONFIG: gl.constexpr) -> None:
        _, row, column = origin
        is_whole = row + BAND <= extent.rows
        # The queue waits for its copies by count, so one is issued even where it must store nothing.
        staged = self.queue.store(step, values, self.outputs.descriptors, (gl.where(is_whole, row, NOWHERE), column))
        if (row < extent.rows) & ~is_whole:
            for i in gl.static_range(len(staged)):
                _store_rows(self.matrices[i], staged[i], extent, row, column)


@builtin
def ragged_rows_store(store: EpilogueStore, matrices: tuple[Matrix, ...]) -> RaggedRowsStore:
    return RaggedRowsStore(**vars(store), matrices=matrices)


@gluon.jit
def _store_rows(matrix: Matrix, chunk: bl.buffer, extent: Extent, row: gl.tensor, column: gl.tensor) -> None:
    """This code follows every chunk and seldom runs, so it is kept short: 32-bit offsets, of which none outlives it."""
    RUN: gl.constexpr = 128 // chunk.dtype.primitive_bitwidth
    tile = bl.to_tensor(chunk)
    LAYOUT: gl.constexpr = tile.type.layout
    rows = gl.arange(0, BAND, gl.SliceLayout(1, LAYOUT))[:, None]
    columns = gl.arange(0, tile.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    stride = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [matrix.stride], gl.int32, False, 1) // RUN * RUN
    corner = matrix.pointer + (row.to(gl.int64) * stride + column // RUN * RUN)
    exists = (rows < extent.rows - row) & (columns < (extent.columns - column) // RUN * RUN)
    gl.store(corner + (rows * stride + columns), tile, exists)
