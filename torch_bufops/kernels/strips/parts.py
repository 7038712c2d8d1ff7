"""The device code that the generated kernels share.

A block holds a strip of whole rows in registers, as a few tiles side by side. If there are sums down the columns, it
adds each of its strips to running ones, and a second launch adds up the blocks' sums in a fixed order.
"""

from dataclasses import dataclass
from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ... import language as bl
from ...epilogue import functions
from ...epilogue.functions import combine_max
from ...runtime.views import ALIGNED_COLUMNS
from ..access import Access
from ..pointers import Extent, address, load_tile

RUN = gl.constexpr(ALIGNED_COLUMNS)


@dataclass(frozen=True)
class Strip:
    threads: int  # that share a row
    tiles: int
    registers: int  # of a thread

    @property
    def warps(self) -> int:
        return max(4, self.threads // 32)

    @property
    def rows(self) -> int:
        return 32 * self.warps // self.threads

    @property
    def tile_columns(self) -> int:
        return self.threads * ALIGNED_COLUMNS

    @property
    def columns(self) -> int:
        return self.tiles * self.tile_columns

    def __str__(self) -> str:
        return f"strips of {self.rows}x{self.columns} with {self.threads} threads to a row, {self.registers} registers"


@dataclass(frozen=True)
class StripConfig:
    strip: Strip
    accesses: tuple[Access, ...]  # of the inputs, and then of the outputs but the sums
    inputs: int
    whole_tiles: int  # those that end within the row
    distance: int = 0  # of the pairs of columns that lie furthest apart

    @property
    def launch_warps(self) -> int:
        return self.strip.warps

    @property
    def shape(self) -> tuple[int, int]:
        return self.strip.rows, self.strip.tile_columns


@dataclass(frozen=True)
class FinishConfig:
    launch_warps: int = 16
    shape: tuple[int, int] = (512, 16)
    by_samples: bool = False


@gluon.constexpr_function
def _layout(threads: int, run: int, warps: int) -> gl.BlockedLayout:
    lanes = min(threads, 32)
    return gl.BlockedLayout([1, run], [32 // lanes, lanes], [warps * lanes // threads, threads // lanes], [1, 0])


@gluon.constexpr_function
def _strip_layout(constants: Any) -> gl.BlockedLayout | gl.DistributedLinearLayout:
    """A thread holds a run of 8 columns, or two runs of 4 where that gives it both columns of each pair."""
    config = constants.source
    if not ALIGNED_COLUMNS <= config.distance < config.strip.tile_columns:
        return _layout(config.strip.threads, ALIGNED_COLUMNS, config.strip.warps)
    rows, columns = ([1 << bit for bit in range(size.bit_length() - 1)] for size in config.shape)
    own = (1, 2, config.distance)
    threads = [[0, step] for step in columns if step not in own] + [[step, 0] for step in rows]
    return gl.DistributedLinearLayout([[0, step] for step in own], threads[:5], threads[5:], [], list(config.shape))


@gluon.jit
def own_sample(extent: Extent, partials: gl.tensor, SUMS: gl.constexpr, CONFIG: gl.constexpr) -> gl.tuple:
    """Its first row, an extent that ends with it, and its partial sums. The grid is (blocks, samples)."""
    rows = extent.rows // gl.num_programs(1)
    first = gl.program_id(1) * rows
    partials += (gl.program_id(1) * gl.num_programs(0)).to(gl.int64) * (SUMS * CONFIG.strip.columns)
    return first, Extent(first + rows, extent.columns), partials


@gluon.jit
def zeros(CONFIG: gl.constexpr) -> gl.tensor:
    return gl.zeros(CONFIG.shape, gl.float32, _strip_layout(CONFIG))


@gluon.jit
def _columns(TILE: gl.constexpr, CONFIG: gl.constexpr) -> gl.tensor:
    return TILE * CONFIG.shape[1] + gl.arange(0, CONFIG.shape[1], gl.SliceLayout(0, _strip_layout(CONFIG)))


@gluon.jit
def load(
    tensors: gl.tuple, extent: Extent, row: gl.tensor, PORT: gl.constexpr, TILE: gl.constexpr, CONFIG: gl.constexpr
) -> gl.tensor:
    origin = (0, row, TILE * CONFIG.shape[1])
    return load_tile(tensors[PORT], extent, origin, CONFIG.shape, _strip_layout(CONFIG), CONFIG.accesses[PORT])


@gluon.jit
def prefetch_next(tensors: gl.tuple, extent: Extent, row: gl.tensor, CONFIG: gl.constexpr) -> None:
    """Registers hold too few rows to keep the memory busy while a block computes."""
    LAYOUT: gl.constexpr = _layout(CONFIG.strip.threads, 1, CONFIG.strip.warps)
    rows = row + gl.num_programs(0) * CONFIG.strip.rows + gl.arange(0, CONFIG.strip.rows, gl.SliceLayout(1, LAYOUT))
    rows = gl.minimum(rows, extent.rows - 1).to(gl.int64)[:, None]
    runs = gl.arange(0, CONFIG.strip.threads, gl.SliceLayout(0, LAYOUT))[None, :] * RUN
    for port in gl.static_range(CONFIG.inputs):
        if len(tensors[port][2]) == 1 and CONFIG.accesses[port].contiguous:
            pointer, _, row_parts, _ = tensors[port]
            for tile in gl.static_range(CONFIG.strip.tiles):
                last = extent.columns - 1 - tile * CONFIG.shape[1]
                columns = runs if tile < CONFIG.whole_tiles else gl.minimum(runs, last)
                bl.prefetch_to_l2(pointer + rows * row_parts[0][1] + columns + tile * CONFIG.shape[1])


@gluon.jit
def store(
    tensors: gl.tuple,
    extent: Extent,
    row: gl.tensor,
    value: gl.tensor,
    PORT: gl.constexpr,
    TILE: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    origin = (0, row, TILE * CONFIG.shape[1])
    # In a run of several columns, a row's one value would be stored as many times.
    SINGLE: gl.constexpr = _layout(CONFIG.strip.threads, 1, CONFIG.strip.warps)
    LAYOUT: gl.constexpr = _strip_layout(CONFIG) if CONFIG.accesses[PORT].has_columns else SINGLE
    limits = (extent.rows, extent.columns)
    pointers, exists = address(tensors[PORT], limits, origin, CONFIG.shape, LAYOUT, CONFIG.accesses[PORT])
    gl.store(pointers, gl.convert_layout(value, LAYOUT), exists)


@gluon.jit
def _exists(extent: Extent, TILE: gl.constexpr, CONFIG: gl.constexpr) -> gl.tensor:
    return ((CONFIG.whole_tiles > TILE) | (_columns(TILE, CONFIG) < extent.columns))[None, :]


@gluon.jit
def row_sum(tiles: gl.tuple, extent: Extent, CONFIG: gl.constexpr) -> gl.tensor:
    total = zeros(CONFIG)
    for tile in gl.static_range(len(tiles)):
        total += gl.where(_exists(extent, tile, CONFIG), tiles[tile], 0.0)
    return gl.sum(total, 1)[:, None]


@gluon.jit
def row_max(tiles: gl.tuple, extent: Extent, CONFIG: gl.constexpr) -> gl.tensor:
    top = gl.where(_exists(extent, 0, CONFIG), tiles[0], float("-inf"))
    for tile in gl.static_range(1, len(tiles)):
        top = combine_max(top, gl.where(_exists(extent, tile, CONFIG), tiles[tile], float("-inf")))
    return gl.reduce(top, 1, combine_max)[:, None]


@gluon.jit
def broadcast_to_tile(x: gl.tensor, CONFIG: gl.constexpr) -> gl.tensor:
    return gl.broadcast(x, zeros(CONFIG))[0]


@gluon.jit
def pair_up(x: gl.tensor, y: gl.tensor, DISTANCE: gl.constexpr, PICKS: gl.constexpr, CONFIG: gl.constexpr) -> gl.tensor:
    return functions.pair_up(broadcast_to_tile(x, CONFIG), broadcast_to_tile(y, CONFIG), DISTANCE, PICKS)


@gluon.jit
def accumulate(total: gl.tensor, value: gl.tensor, extent: Extent, row: gl.tensor) -> gl.tensor:
    rows = row + gl.arange(0, total.shape[0], gl.SliceLayout(1, total.type.layout))
    return gl.where((rows < extent.rows)[:, None], total + value, total)


@gluon.jit
def store_partial_sum(
    partials: gl.tensor, total: gl.tensor, SUM: gl.constexpr, TILE: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    """`partials` is [sums, blocks, the strip's columns]."""
    line = SUM * gl.num_programs(0) + gl.program_id(0)
    # Each thread first gets whole columns, so that the sum crosses no warps.
    LAYOUT: gl.constexpr = gl.BlockedLayout([CONFIG.shape[0], 1], [1, 32], [1, CONFIG.strip.warps], [1, 0])
    columns = TILE * CONFIG.shape[1] + gl.arange(0, CONFIG.shape[1], gl.SliceLayout(0, LAYOUT))
    gl.store(partials + line * CONFIG.strip.columns + columns, gl.sum(gl.convert_layout(total, LAYOUT), 0))


@gluon.jit
def bufops_finish_column_sums(
    partials: gl.tensor, results: gl.tuple, blocks: gl.tensor, pitch: gl.tensor, width: gl.tensor, CONFIG: gl.constexpr
) -> None:
    """The grid is (runs of columns, sums, samples)."""
    ROWS: gl.constexpr = CONFIG.shape[0]
    COLUMNS: gl.constexpr = CONFIG.shape[1]
    LAYOUT: gl.constexpr = _layout(COLUMNS // 4, 4, CONFIG.launch_warps)
    columns = gl.program_id(0) * COLUMNS + gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))
    total = gl.zeros(CONFIG.shape, gl.float32, LAYOUT)
    sample = gl.program_id(2).to(gl.int64) if CONFIG.by_samples else 0
    partials += sample * len(results) * blocks * (pitch // COLUMNS * COLUMNS)
    bl.follow_previous_kernel()
    for first in range(0, blocks, ROWS):
        lines = first + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
        starts = (gl.program_id(1) * blocks + lines) * (pitch // COLUMNS * COLUMNS)  # which proves their alignment
        total += gl.load(partials + starts[:, None] + columns[None, :], (lines < blocks)[:, None], 0.0)
    sums = gl.sum(total, 0)
    for index in gl.static_range(len(results)):
        gl.store(results[index] + sample * width + columns, sums, (columns < width) & (gl.program_id(1) == index))
