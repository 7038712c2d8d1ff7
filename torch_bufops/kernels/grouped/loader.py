"""Loaders for gathered rows, and for a K that ends within a step. Ragged rows alone need only the dense loader."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ... import language as bl
from ...toolchain.frontend import Record, builtin
from ..gemm.loader import KSegment, load_a, load_b, operand_ring, prefetch_side_inputs, tma_loader
from ..gemm.scheduler import BAND
from .scheduler import GroupWork
from .tables import OFFSET_UNIT


class Gathered(NamedTuple):
    """An operand that is `table[index]`."""

    table: bl.Table
    index: Any
    index_stride: int


class GatheredRowsLoader(Record):
    """Gathers the rows of `a`, and loads `b` by TMA."""

    @gluon.jit
    def load(self, work: GroupWork, position: gl.tensor, CONFIG: gl.constexpr) -> gl.tensor:
        DEPTH: gl.constexpr = CONFIG.tiling.depth
        rows = ()
        for band in gl.static_range(CONFIG.tiling.rows // BAND):
            rows += (_table_rows(self.a, work.start + band * BAND, work.start, work.limit),)
        for step in range(work.first_step, work.first_step + work.steps):
            slot = self.ring.acquire(position)
            load_b(slot, self.b, work.origin, step * DEPTH, CONFIG)
            for band in gl.static_range(len(rows)):
                slot.gather(self.a.table, rows[band], step * DEPTH, slot.buffers[0][band])
            slot.commit()
            position += 1
        prefetch_side_inputs(self.side_inputs, work.origin, CONFIG)
        return position


class RaggedDepthLoader(Record):
    """What a step holds beyond its group arrives as zeros, in both operands.

    TMA clips only at the edges of a tensor. So a descriptor shows an operand as overlapping windows of one step's K,
    and a step is a box that hangs over the edge of a window. 16-bit operands lie with K outermost, and a window starts
    at each row. FP8 lies with K innermost, and one starts every 16 bytes.
    """

    @gluon.jit
    def load(self, work: GroupWork, position: gl.tensor, CONFIG: gl.constexpr) -> gl.tensor:
        DEPTH: gl.constexpr = CONFIG.tiling.depth
        _, row, column = work.origin
        upcoming = self._rows_of_step(work.start, work.limit, CONFIG)
        for step in range(work.steps):
            k = work.start + step * DEPTH
            a_rows, b_rows = upcoming
            upcoming = self._rows_of_step(k + DEPTH, work.limit, CONFIG)  # a step ahead, which hides their latency
            window, shift = _window(k, work.limit, DEPTH)
            if not CONFIG.a_transposed:
                window //= OFFSET_UNIT
            slot = self.ring.acquire(position)
            bands, panels = slot.buffers
            if not CONFIG.gathers_a:
                load_a(slot, self.a, (window, row, column), shift, CONFIG)
            if not CONFIG.gathers_b:
                load_b(slot, self.b, (window, row, column), shift, CONFIG)
            if CONFIG.gathers_a:
                for band in gl.static_range(CONFIG.tiling.rows // BAND):
                    slot.gather(self.a.table, a_rows, row + band * BAND, bands[band])
            if CONFIG.gathers_b:
                for panel in gl.static_range(CONFIG.tiling.panels):
                    slot.gather(self.b[0].table, b_rows, column + panel * CONFIG.width, panels[panel])
            if CONFIG.gathers:
                slot.commit()
            position += 1
        prefetch_side_inputs(self.side_inputs, work.origin, CONFIG)
        return position

    @gluon.jit
    def _rows_of_step(self, k: gl.tensor, limit: gl.tensor, CONFIG: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
        """For each gathered operand, in the places where TMA would put them."""
        window, shift = _window(k, limit, CONFIG.tiling.depth)
        a_rows, b_rows = 0, 0
        if CONFIG.gathers_a:
            a_rows = _table_rows(self.a, window + shift, k, limit)
        if CONFIG.gathers_b:
            b_rows = _table_rows(self.b[0], window + shift, k, limit)
        return a_rows, b_rows


@builtin
def group_loader(k_segments: tuple[KSegment, ...], side_inputs: bl.TilePrefetcher, constants: Any) -> Record:
    config = constants.source
    if config.ragged == "m" and not config.gathers:
        return tma_loader(k_segments, side_inputs, constants)
    (segment,) = k_segments
    dtype = segment.a.table.pointer.dtype.element_ty if config.gathers_a else segment.a.dtype
    b_dtype = dtype if config.gathers_b else segment.b[0].dtype
    ring = operand_ring(dtype, config, (config.gathers_a, config.gathers_b), b_dtype)
    kind = GatheredRowsLoader if config.ragged == "m" else RaggedDepthLoader
    return kind(ring=ring, a=segment.a, b=segment.b, side_inputs=side_inputs)


@gluon.jit
def _window(k: gl.tensor, limit: gl.tensor, DEPTH: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """A window, and where a box starts in it so as to hold just the rows from `k` to `limit`, or DEPTH of them.

    The window ends with those rows. Where it would then start before the tensor, it starts with them instead.
    """
    end = gl.minimum(k + DEPTH, limit)
    absent = DEPTH - (end - k)
    return gl.where(end >= DEPTH, end - DEPTH, k), gl.where(end >= DEPTH, absent, -absent)


@gluon.jit
def _table_rows(operand: Gathered, first: gl.tensor, start: gl.tensor, limit: gl.tensor) -> gl.tensor:
    """The index at 64 places from `first` on, and -1 at those outside `start` to `limit`."""
    places = first + gl.arange(0, BAND, bl.gather_layout(operand.table.pointer.dtype.element_ty))
    return gl.load(operand.index + places * operand.index_stride, (places >= start) & (places < limit), -1)
