"""The norm in front of a matmul for few rows. The consumer rewrites each step's rows in shared memory.

An RMSNorm of bfloat16 rows is deferred: the rows take only the gain, and the sums take the scale. Other norms need
their statistics first, for which each block reads the whole rows once more. Deferred, x * gain could overflow in
float16, and a mean would cancel against products of rounded rows.
"""

from typing import Any, NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ... import language as bl
from ..pointers import Extent, load_tile, row_major_layout

STATISTICS_ELEMENTS = gl.constexpr(8192)  # that are read at once: 64 for each thread


class Normalization(NamedTuple):
    """(x - mean) / sqrt(variance + epsilon) * (gain + offset) + bias"""

    epsilon: float
    centers: bool = False  # or else the mean counts as zero, as in an RMSNorm
    vectors: int = 1  # how many of the gain and the bias it has
    offset: float = 0.0

    def is_deferred(self, dtype: torch.dtype) -> bool:
        return dtype == torch.bfloat16 and not self.centers and self.vectors < 2

    def apply(self, x: torch.Tensor, vectors: list[torch.Tensor]) -> torch.Tensor:
        if self.offset or any(each.dtype != x.dtype for each in vectors) or (self.vectors == 2 and not self.centers):
            wide = self._replace(vectors=0, offset=0.0).apply(x.float(), [])
            scaled = wide * (vectors[0].float() + self.offset) if vectors else wide
            return sum(vectors[1:], scaled).to(x.dtype)
        norm: Any = torch.nn.functional.layer_norm if self.centers else torch.nn.functional.rms_norm
        return norm(x, x.shape[-1:], *vectors, eps=self.epsilon)


class Norm(NamedTuple):
    """A kernel's arguments."""

    rows: tuple[Any, ...]  # as kernels/pointers.py reaches them, unless the norm is deferred
    epsilon: float
    offset: float


@gluon.jit
def _by_slice(values: gl.tensor, CONFIG: gl.constexpr) -> gl.tensor:
    """A value for each row, as a column of a step's buffer."""
    repeated = values.reshape(CONFIG.rows, 1).broadcast_to(CONFIG.rows, CONFIG.slices).reshape(CONFIG.a_block[0])
    return gl.convert_layout(repeated, gl.SliceLayout(1, row_major_layout(CONFIG.depth, True)))[:, None]


@gluon.constexpr_function
def _statistics_layout(rows: int, vectorized: bool) -> gl.BlockedLayout:
    warps = min(4, rows)
    return gl.BlockedLayout([1, 8 if vectorized else 1], [1, 32] if rows < 64 else [2, 16], [warps, 4 // warps], [1, 0])


@gluon.jit
def statistics(norm: Norm, extent: Extent, CONFIG: gl.constexpr) -> gl.tuple:
    """Each row's mean and scale. The sums are of distances from its first element, so a large mean costs nothing."""
    SHAPE: gl.constexpr = (CONFIG.rows, STATISTICS_ELEMENTS // CONFIG.rows)
    LAYOUT: gl.constexpr = _statistics_layout(CONFIG.rows, CONFIG.norm_rows.vectorized)
    zero = gl.to_tensor(0)
    total = gl.zeros([CONFIG.rows], gl.float32, gl.SliceLayout(1, LAYOUT))
    squares, pivot = total, total[:, None]
    if CONFIG.centers:
        pivot = load_tile(norm.rows, extent, (zero, zero, zero), (CONFIG.rows, 1), LAYOUT, CONFIG.norm_rows)
    for column in range(0, extent.columns, SHAPE[1]):
        values = load_tile(norm.rows, extent, (zero, zero, column), SHAPE, LAYOUT, CONFIG.norm_rows).to(gl.float32)
        exists = gl.arange(0, SHAPE[1], gl.SliceLayout(0, LAYOUT))[None, :] < extent.columns - column
        values = gl.where(exists, values - pivot, 0.0)
        total, squares = total + gl.sum(values, 1), squares + gl.sum(values * values, 1)
    shift = total / extent.columns if CONFIG.centers else gl.zeros_like(total)
    scale = gl.rsqrt(squares / extent.columns - shift * shift + norm.epsilon)
    return _by_slice(shift[:, None] + pivot, CONFIG), _by_slice(scale, CONFIG)


@gluon.jit
def _vector(buffer: bl.buffer, CONFIG: gl.constexpr) -> gl.tensor:
    LAYOUT: gl.constexpr = row_major_layout(CONFIG.depth, True)
    values = bl.to_tensor(buffer, LAYOUT).to(gl.float32)
    if CONFIG.slices > 1:
        repeated = values.reshape(1, CONFIG.slices, CONFIG.depth).broadcast_to(CONFIG.rows, CONFIG.slices, CONFIG.depth)
        values = gl.convert_layout(repeated.reshape(CONFIG.a_block), LAYOUT)
    return values


@gluon.jit
def normalize(ring: bl.Ring, step: gl.tensor, norm: Norm, known: gl.tuple, CONFIG: gl.constexpr) -> gl.tensor:
    """Rewrite a step's rows, with `known` statistics if there are any. Returns each thread's sums of their squares."""
    buffers = ring.wait(step)
    given = bl.to_tensor(buffers[0], row_major_layout(CONFIG.depth, True)).to(gl.float32)
    values = given if CONFIG.defers_norm else (given - known[0]) * known[1]
    if len(buffers) > 1:
        values *= _vector(buffers[1], CONFIG) + norm.offset
    if len(buffers) > 2:
        values += _vector(buffers[2], CONFIG)
    bl.to_buffer(values.to(buffers[0].dtype), buffers[0])
    bl.fence_async_shared()
    bl.thread_barrier()
    return gl.sum((given * given).reshape(CONFIG.a_block[0], CONFIG.depth // 8, 8), 2)
