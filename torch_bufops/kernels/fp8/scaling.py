"""Apply the scales of rows and columns as soon as the sums are complete.

They are inputs of the epilogue's program. Left there, they would hold 32 registers or more through all of it, and RoPE
or a gate's gradient would spill.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ... import language as bl
from ...toolchain.frontend import Record, builtin
from ..gemm.mainloop import wgmma_mainloop
from ..gemm.scheduler import BAND, Work
from ..pointers import Extent, load_tile
from .mainloop import pinned_fma, promoting_mainloop


class ScalingMainloop(Record):
    @gluon.jit
    def multiply(self, position: gl.tensor, work: Work, turn: gl.tensor, CONFIG: gl.constexpr) -> gl.tuple:
        """Scales are loaded ahead of the inner loop, which hides their latency."""
        loaded = self._load(work.origin, CONFIG)
        totals = self.inner.multiply(position, work, turn, CONFIG)
        results = ()
        for band in gl.static_range(CONFIG.bands):
            segments, scaled = bl.split_columns(totals[band], CONFIG.width), ()
            for segment in gl.static_range(CONFIG.n_segments):
                scaled += (_scaled(segments[segment], loaded[segment], band, CONFIG.scales[segment]),)
            results += (bl.join_columns(scaled),)
        return results

    @gluon.jit
    def _load(self, origin: gl.tuple, CONFIG: gl.constexpr) -> gl.tuple:
        """By N segment, vector and band. Only a vector along the rows differs from band to band."""
        LAYOUT: gl.constexpr = bl.accumulator_layout(CONFIG.width)
        segments = ()
        for segment in gl.static_range(CONFIG.n_segments):
            vectors = ()
            for index in gl.static_range(len(self.scales[segment])):
                tensor, bands = self.scales[segment][index], ()
                for band in gl.static_range(CONFIG.bands if CONFIG.scales[segment][index].has_rows else 1):
                    row, column = origin[1] + (CONFIG.first_band + band) * BAND, origin[2] + CONFIG.panel * CONFIG.width
                    at = (origin[0], row, column)
                    bands += (
                        load_tile(tensor, self.extent, at, (BAND, CONFIG.width), LAYOUT, CONFIG.scales[segment][index]),
                    )
                vectors += (bands,)
            segments += (vectors,)
        return segments


@gluon.jit
def scaled_mainloop(
    ring: bl.Ring, block_scales: gl.tuple, line_scales: gl.tuple, extent: Extent, CONFIG: gl.constexpr
) -> gl.base_value:
    """The main loop for any operands. `line_scales` holds the vectors of each N segment, reached through pointers."""
    inner = promoting_mainloop(ring, block_scales) if CONFIG.promoted_steps else wgmma_mainloop(ring, CONFIG)
    return _scaling_mainloop(inner, line_scales, extent)


@builtin
def _scaling_mainloop(inner: Any, scales: tuple[Any, ...], extent: Extent) -> Any:
    return ScalingMainloop(inner=inner, scales=scales, extent=extent) if len(scales) else inner


@gluon.jit
def _scaled(sums: gl.tensor, vectors: gl.tuple, BAND_INDEX: gl.constexpr, ACCESSES: gl.constexpr) -> gl.tensor:
    of_rows, of_columns = gl.to_tensor(1.0), gl.to_tensor(1.0)
    for index in gl.static_range(len(vectors)):
        if ACCESSES[index].has_columns:
            of_columns = of_columns * vectors[index][0]
        else:
            of_rows = of_rows * vectors[index][BAND_INDEX if ACCESSES[index].has_rows else 0]
    return pinned_fma(sums * of_rows, of_columns, 0.0)
