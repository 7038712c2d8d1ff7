"""The loader: it fills the operand ring, one slot for each K step."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ... import language as bl
from ...toolchain.frontend import Record, builtin
from ..hopper import BAND_ROWS
from .config import CONSUMERS, Config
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
                slot, k = self.ring.acquire(position), step * CONFIG.tiling.depth
                load_a(slot, segment.a, work.origin, k, CONFIG)
                load_b(slot, segment.b, work.origin, k, CONFIG)
                position += 1
            first -= segment.steps
        prefetch_side_inputs(self.side_inputs, work.origin, CONFIG)
        return position


@builtin
def tma_loader(k_segments: tuple[KSegment, ...], side_inputs: bl.TilePrefetcher, constants: Any) -> TmaLoader:
    ring = operand_ring(k_segments[0].a.dtype, constants.source, b_dtype=k_segments[0].b[0].dtype)
    return TmaLoader(ring=ring, k_segments=k_segments, side_inputs=side_inputs)


def operand_ring(
    dtype: Any, config: Config, gathered: tuple[bool, bool] = (False, False), b_dtype: Any = None
) -> bl.Ring:
    """For a builtin to call. `gathered` says of `a` and of `b` whether the loader's threads copy it, and not TMA."""
    a = bl.alloc(dtype, (config.stages, config.tiling.rows // BAND_ROWS, *config.a_block))
    b = bl.alloc(b_dtype or dtype, (config.stages, config.tiling.panels, *config.b_tile))
    consumers = 1 if config.tiling.pingpong else CONSUMERS
    if any(gathered):
        return bl.gather_ring((a, b), gathered, config.loader_warps, consumers)
    return bl.ring((a, b), consumers)


@gluon.jit
def load_a(slot: bl.Slot, a: gl.base_value, origin: gl.tuple, k: gl.tensor, CONFIG: gl.constexpr) -> None:
    batch, row, _ = origin
    for band in gl.static_range(CONFIG.tiling.rows // BAND):
        m = row + band * BAND
        slot.load(a, (batch, k, m) if CONFIG.a_transposed else (batch, m, k), slot.buffers[0][band])


@gluon.jit
def load_b(slot: bl.Slot, b: gl.tuple, origin: gl.tuple, k: gl.tensor, CONFIG: gl.constexpr) -> None:
    batch, _, column = origin
    for panel in gl.static_range(CONFIG.tiling.panels):
        n, b_tile = column + panel * CONFIG.width, slot.buffers[1][panel]
        for j in gl.static_range(CONFIG.n_segments):
            if CONFIG.b_transposed:
                slot.load(b[j], (batch, n, k), b_tile.subview((j * CONFIG.width, 0), CONFIG.b_block))
            else:
                slot.load(b[j], (batch, k, n), b_tile.subview((0, j * CONFIG.width), CONFIG.b_block))


@gluon.jit
def prefetch_side_inputs(side_inputs: bl.TilePrefetcher, origin: gl.tuple, CONFIG: gl.constexpr) -> None:
    """The epilogue starts a few steps from now, and its own ring is too shallow to hide the memory's latency."""
    if CONFIG.streamed_inputs:
        batch, row, column = origin
        for chunk in range(CONFIG.chunks * CONFIG.tiling.panels):
            for band in gl.static_range(CONFIG.tiling.rows // BAND):
                side_inputs.fetch((batch, row + band * BAND, column + chunk * CONFIG.chunk))
