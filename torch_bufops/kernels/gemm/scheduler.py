"""The scheduler: the order in which a persistent grid works through a GEMM.

A unit of work is a whole tile or, for the tiles of a last, partly filled wave, one slice of a tile's K steps. A
slice leaves a partial sum, and a second kernel adds these in a fixed order.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...toolchain.frontend import Record, builtin
from ..hopper import BAND_ROWS
from ..pointers import Extent

BAND = gl.constexpr(BAND_ROWS)


class Schedule(NamedTuple):
    rows: int
    columns: int
    tile_rows: int
    tile_columns: int
    group: int  # tile rows that are rasterized together, to share operands in L2
    steps: int  # along K, for a whole tile
    whole_tiles: int
    sliced_tiles: int
    slice_steps: int
    units: int
    share: tuple[int, ...] = ()  # the first of this GEMM's blocks and their number, where others share the grid


class Work(NamedTuple):
    """One unit."""

    origin: tuple[Any, Any, Any]  # the tile's batch, first row and first column
    first_step: Any
    steps: Any


class TileScheduler(Record):
    """Deals the units of `schedule` to the blocks in turn. Whole tiles come first."""

    @gluon.jit
    def place(self) -> tuple[gl.tensor, gl.tensor]:
        """Which of the GEMM's blocks this is, and how many there are."""
        if len(self.schedule.share) == 0:
            return gl.program_id(0), gl.num_programs(0)
        else:
            return gl.program_id(0) - self.schedule.share[0], self.schedule.share[1]

    @gluon.jit
    def extent(self, work: Work) -> Extent:
        return Extent(self.schedule.rows, self.schedule.columns)

    @gluon.jit
    def units(self) -> gl.tensor:
        return self.schedule.units

    @gluon.jit
    def whole_tiles(self) -> gl.tensor:
        return self.schedule.whole_tiles

    @gluon.jit
    def origin(self, tile: gl.tensor, CONFIG: gl.constexpr) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
        return tile_origin(self.schedule, tile, CONFIG)

    @gluon.jit
    def steps(self, unit: gl.tensor, CONFIG: gl.constexpr) -> gl.tensor:
        return _k_range(self.schedule, unit)[2]

    @gluon.jit
    def work(self, unit: gl.tensor, CONFIG: gl.constexpr) -> Work:
        tile, first, steps = _k_range(self.schedule, unit)
        return Work(tile_origin(self.schedule, tile, CONFIG), first, steps)


@builtin
def tile_scheduler(schedule: Schedule) -> TileScheduler:
    return TileScheduler(schedule=schedule)


@gluon.jit
def tile_origin(schedule: Schedule, tile: gl.tensor, CONFIG: gl.constexpr) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """The batch, first row and first column of a tile."""
    batch, in_batch = _divmod(tile, schedule.tile_rows * schedule.tile_columns)
    group, in_group = _divmod(in_batch, schedule.group * schedule.tile_columns)
    height = gl.minimum(schedule.tile_rows - group * schedule.group, schedule.group)
    across, down = _divmod(in_group, height)
    # Every other group runs backwards, and so starts on the columns that are still in L2.
    column = gl.where(group % 2 == 1, schedule.tile_columns - 1 - across, across)
    return (
        batch,
        (group * schedule.group + down) * CONFIG.tiling.rows,
        column * (CONFIG.width * CONFIG.tiling.panels),
    )


@gluon.jit
def _k_range(schedule: Schedule, unit: gl.tensor) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """A unit's tile, its first K step, and its number of steps."""
    tile, first, steps = unit, 0, schedule.steps
    if unit >= schedule.whole_tiles:
        index, sliced_tile = _divmod(unit - schedule.whole_tiles, schedule.sliced_tiles)
        tile = schedule.whole_tiles + sliced_tile
        first = index * schedule.slice_steps
        steps = gl.minimum(schedule.slice_steps, schedule.steps - first)
    return tile, first, steps


@gluon.jit
def _divmod(number: gl.tensor, divisor: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Of numbers that are not negative. A signed division keeps more values in registers from tile to tile."""
    quotient = (number.to(gl.uint32) // divisor.to(gl.uint32)).to(gl.int32)
    return quotient, number - quotient * divisor
