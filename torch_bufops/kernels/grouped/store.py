"""The store for ragged rows. TMA clips only at the end of a tensor, and would overwrite the next group's rows."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ... import language as bl
from ...toolchain.frontend import builtin
from ..gemm.problem import INDEX_LIMIT
from ..gemm.scheduler import BAND
from ..gemm.store import EpilogueStore
from ..pointers import Extent, row_major_layout, store_tile

NOWHERE = gl.constexpr(INDEX_LIMIT)  # a row that no tensor has


class RaggedRowsStore(EpilogueStore):
    """Stores a group's last, partly filled band from the queue's buffers through `pointers`."""

    @gluon.jit
    def send(self, step: gl.tensor, values: gl.tuple, extent: Extent, origin: gl.tuple, CONFIG: gl.constexpr) -> None:
        _, row, column = origin
        is_whole = row + BAND <= extent.rows
        # The queue waits for its copies by count, so one is issued even where it must store nothing.
        staged = self.queue.store(step, values, self.outputs.descriptors, (gl.where(is_whole, row, NOWHERE), column))
        if (row < extent.rows) & ~is_whole:
            for i in gl.static_range(len(staged)):
                tile = bl.to_tensor(staged[i], row_major_layout(CONFIG.chunk, CONFIG.streamed[i].vectorized))
                store_tile(self.pointers[i], extent, origin, tile, CONFIG.streamed[i])


@builtin
def ragged_rows_store(store: EpilogueStore, pointers: tuple[Any, ...]) -> RaggedRowsStore:
    return RaggedRowsStore(**vars(store), pointers=pointers)
