"""The loader: it fills the operand ring, one slot for each K step."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ... import language as bl
from ...toolchain.frontend import Record, builtin
from ..hopper import BAND_ROWS
from .config import CONSUMERS
from .scheduler import BAND, Work


class KSegment(NamedTuple):
    """One of the products that add up to the accumulators."""

    a: Any  # a descriptor
    b: tuple[Any, ...]  # a descriptor for each N segment
    steps: int


class TmaLoader(Record):
    """Loads dense operands by TMA. A slot of `ring` holds the bands of `a`, and the panels of `b`.

    `side_inputs` are the epilogue's full-size inputs, which the loader only brings as far as L2.
    """

    @gluon.jit
    def load(self, work: Work, position: gl.tensor, CONFIG: gl.constexpr) -> gl.tensor:
        """Load the steps of `work` into the ring, from `position` on. Returns the next position."""
        first = work.first_step
        for index in gl.static_range(len(self.k_segments)):
            segment = self.k_segments[index]
            for step in range(gl.maximum(first, 0), gl.minimum(first + work.steps, segment.steps)):
                _load_step(self.ring.acquire(position), segment, work.origin, step * CONFIG.tiling.depth, CONFIG)
                position += 1
            first -= segment.steps
        if CONFIG.streamed_inputs:
            # The epilogue starts a few steps from now, and its own ring is too shallow to hide the memory's latency.
            batch, row, column = work.origin
            for chunk in range(CONFIG.chunks * CONFIG.tiling.panels):
                for band in gl.static_range(CONFIG.tiling.rows // BAND):
                    self.side_inputs.fetch((batch, row + band * BAND, column + chunk * CONFIG.chunk))
        return position


@builtin
def tma_loader(k_segments: tuple[KSegment, ...], side_inputs: bl.TilePrefetcher, constants: Any) -> TmaLoader:
    config, dtype = constants.source, k_segments[0].a.dtype
    a = bl.alloc(dtype, (config.stages, config.tiling.rows // BAND_ROWS, *config.a_block))
    b = bl.alloc(dtype, (config.stages, config.tiling.panels, *config.b_tile))
    return TmaLoader(
        ring=bl.ring((a, b), consumers=1 if config.tiling.pingpong else CONSUMERS),
        k_segments=k_segments,
        side_inputs=side_inputs,
    )


@gluon.jit
def _load_step(slot: bl.Slot, segment: KSegment, origin: gl.tuple, k: gl.tensor, CONFIG: gl.constexpr) -> None:
    batch, row, column = origin
    a_bands, panels = slot.buffers
    for band in gl.static_range(CONFIG.tiling.rows // BAND):
        m = row + band * BAND
        slot.load(segment.a, (batch, k, m) if CONFIG.a_transposed else (batch, m, k), a_bands[band])
    for panel in gl.static_range(CONFIG.tiling.panels):
        n, b_tile = column + panel * CONFIG.width, panels[panel]
        for j in gl.static_range(CONFIG.n_segments):
            if CONFIG.b_transposed:
                slot.load(segment.b[j], (batch, n, k), b_tile.subview((j * CONFIG.width, 0), CONFIG.b_block))
            else:
                slot.load(segment.b[j], (batch, k, n), b_tile.subview((0, j * CONFIG.width), CONFIG.b_block))
