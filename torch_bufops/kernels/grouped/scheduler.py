"""Schedulers that read their work from a table on the device."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ... import language as bl
from ...toolchain.frontend import builtin
from ..gemm.scheduler import Schedule, TileScheduler, tile_origin
from ..pointers import Extent
from .tables import ENTRY

STEP_BYTES = 128  # along K, of one step in every tiling on offer


class Groups(NamedTuple):
    table: Any  # as `tables.py` writes it
    count: int


class GroupWork(NamedTuple):
    """One tile, whose batch is its group."""

    origin: tuple[Any, Any, Any]
    first_step: Any
    steps: Any
    start: Any  # along the ragged axis: the first of the tile's rows or of its K
    limit: Any  # and the end of its group


class TableScheduler(TileScheduler):
    """All that it knows of a unit comes from `work`."""

    @gluon.jit
    def origin(self, tile: gl.tensor, CONFIG: gl.constexpr) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
        return self.work(tile, CONFIG).origin

    @gluon.jit
    def steps(self, unit: gl.tensor, CONFIG: gl.constexpr) -> gl.tensor:
        return self.work(unit, CONFIG).steps


class RaggedRowsScheduler(TableScheduler):
    """Rasterizes the row tiles of all groups as those of one matrix."""

    @gluon.jit
    def extent(self, work: GroupWork) -> Extent:
        return Extent(work.limit, self.schedule.columns)

    @gluon.jit
    def work(self, unit: gl.tensor, CONFIG: gl.constexpr) -> GroupWork:
        _, place, column = tile_origin(self.schedule, unit, CONFIG)
        entry = self.groups.table + ENTRY * (place // CONFIG.tiling.rows)
        group, row, limit = gl.load(entry), gl.load(entry + 1), gl.load(entry + 2)
        # Rows past the last offset take their steps beyond the end of K, where both operands read as zeros.
        is_past = group == self.groups.count
        first_step = gl.where(is_past, self.schedule.steps, 0)
        steps = gl.where(is_past, CONFIG.fewest_steps, self.schedule.steps)
        return GroupWork((gl.minimum(group, self.groups.count - 1), row, column), first_step, steps, row, limit)


class RaggedDepthScheduler(TableScheduler):
    """A batch for each group, with as many K steps as the group needs. An empty group takes steps of zeros.

    The largest groups come first, and every other wave is dealt backwards, which evens out the blocks' loads.
    """

    @gluon.jit
    def work(self, unit: gl.tensor, CONFIG: gl.constexpr) -> GroupWork:
        block, blocks = self.place()
        wave = unit - block
        unit = gl.where(wave // blocks % 2 == 1, gl.minimum(wave + blocks, self.schedule.units) - 1 - block, unit)
        rank, row, column = tile_origin(self.schedule, unit, CONFIG)
        entry = self.groups.table + ENTRY * rank
        group, start, limit = gl.load(entry), gl.load(entry + 1), gl.load(entry + 2)
        runs = gl.maximum(gl.cdiv(limit - start, CONFIG.fewest_steps * CONFIG.tiling.depth), 1)
        return GroupWork((group, row, column), 0, runs * CONFIG.fewest_steps, start, limit)


@gluon.jit
def group_scheduler(schedule: Schedule, groups: Groups, CONFIG: gl.constexpr) -> TileScheduler:
    """With ragged rows, `schedule` is for the most row tiles that there can be."""
    bl.follow_previous_kernel()  # which writes the table
    if CONFIG.ragged == "m":
        tile_rows = gl.load(groups.table + ENTRY * schedule.tile_rows)
        return _with_row_tiles(schedule, groups, tile_rows, tile_rows * schedule.tile_columns)
    else:
        return _by_groups(schedule, groups)


@builtin
def _with_row_tiles(schedule: Any, groups: Groups, tile_rows: gl.tensor, tiles: gl.tensor) -> RaggedRowsScheduler:
    fields = {name: getattr(schedule, name) for name in Schedule._fields}
    fields |= {"tile_rows": tile_rows, "whole_tiles": tiles, "units": tiles}
    return RaggedRowsScheduler(schedule=gl.tuple(list(fields.values()), schedule.type), groups=groups)


@builtin
def _by_groups(schedule: Schedule, groups: Groups) -> RaggedDepthScheduler:
    return RaggedDepthScheduler(schedule=schedule, groups=groups)
