"""The order in which a persistent grid works through tiles of rows, and the columns that each band needs."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..hopper import BAND_ROWS
from .gaps import ALL_PIECES, has_gaps, piece_shift, without_gaps
from .lists import listed_reach

BAND = gl.constexpr(BAND_ROWS)
SUMMARY_FIELDS = gl.constexpr(5)


class Schedule(NamedTuple):
    rows: int
    columns: int
    before: int  # row i sees the columns from i - before to i + after
    after: int
    heads: int  # that own rows, in one batch
    group: int  # query heads for each key head
    all_heads: int
    tiles: int  # of one head
    spare_bands: int  # that the first tile lacks; under a causal mask that tile is the cheapest to leave short
    section: int  # heads that are swept together, longest tiles first


@gluon.jit
def waves(schedule: Schedule) -> gl.tensor:
    """How many tiles this block gets."""
    units = schedule.all_heads * schedule.tiles
    whole = units // gl.num_programs(0)
    return whole + (_unit(whole) < units).to(gl.int32)


@gluon.jit
def _unit(wave: gl.tensor) -> gl.tensor:
    """Every other wave is dealt backwards, which evens out tiles of falling length."""
    return wave * gl.num_programs(0) + gl.where(
        wave & 1 == 1, gl.num_programs(0) - 1 - gl.program_id(0), gl.program_id(0)
    )


@gluon.jit
def _divide(number: gl.tensor, divisor: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    quotient = (number.to(gl.uint32) // divisor.to(gl.uint32)).to(gl.int32)
    return quotient, number - quotient * divisor


@gluon.jit
def place_of(schedule: Schedule, unit: gl.tensor) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """The batch and head of one of all tiles, and its rank by length within that head."""
    section, within = _divide(unit, schedule.section * schedule.tiles)
    first_head = section * schedule.section
    rank, member = _divide(within, gl.minimum(schedule.section, schedule.all_heads - first_head))
    batch, head = _divide(first_head + member, schedule.heads)
    return batch, head, rank


@gluon.jit
def tile_origin(schedule: Schedule, wave: gl.tensor, CONFIG: gl.constexpr) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """The batch, head and first row of a tile. Spare bands have negative rows."""
    batch, head, rank = place_of(schedule, _unit(wave))
    tile = rank if CONFIG.by_keys else schedule.tiles - 1 - rank
    return batch, head, (tile * CONFIG.tiling.consumers - schedule.spare_bands) * BAND


@gluon.jit
def _entry_of(summary: gl.tuple, origin: gl.tuple) -> gl.tensor:
    pointer, batch_stride, head_stride = summary
    return pointer + origin[0] * batch_stride + origin[1] * head_stride + origin[2] // BAND * SUMMARY_FIELDS


@gluon.jit
def _band_reach(schedule: Schedule, summary: gl.tuple, origin: gl.tuple, CONFIG: gl.constexpr) -> gl.tuple:
    """The columns that a band needs, if any, and those that all its rows see unmasked. `origin` has a query head."""
    row = origin[2]
    exists = (row >= 0) & (row < schedule.rows)
    end = gl.minimum(row + BAND, schedule.rows)
    first, last = gl.maximum(row - schedule.before, 0), gl.minimum(end + schedule.after, schedule.columns)
    clear_first, clear_last = end - 1 - schedule.before, gl.minimum(row + 1 + schedule.after, schedule.columns)
    if CONFIG.summarized:
        entry = _entry_of(summary, origin)
        first, last = gl.maximum(first, gl.load(entry, exists)), gl.minimum(last, gl.load(entry + 1, exists))
        clear_first = gl.maximum(clear_first, gl.load(entry + 2, exists, 0))
        clear_last = gl.minimum(clear_last, gl.load(entry + 3, exists, 0))
    elif CONFIG.mask is not None:
        clear_last = clear_first
    return exists & (first < last), first, last, (clear_first, clear_last)


@gluon.jit
def reach(schedule: Schedule, summary: gl.tuple, origin: gl.tuple, WHO: gl.constexpr, CONFIG: gl.constexpr) -> gl.tuple:
    """The blocks that a tile loads, those among them that band WHO uses, and that band's clear columns."""
    if CONFIG.listed:
        return listed_reach(summary, origin, CONFIG)
    elif CONFIG.skips_gaps:
        return _gapless_reach(schedule, summary, origin, WHO, CONFIG)
    else:
        return _ranged_reach(schedule, summary, origin, WHO, CONFIG)


@gluon.jit
def _ranged_reach(
    schedule: Schedule, summary: gl.tuple, origin: gl.tuple, WHO: gl.constexpr, CONFIG: gl.constexpr
) -> gl.tuple:
    batch, head, row = origin
    BLOCK: gl.constexpr = CONFIG.tiling.block
    start, stop = schedule.columns, 0
    for band in gl.static_range(CONFIG.tiling.consumers):
        needed, first, last, clear = _band_reach(schedule, summary, (batch, head, row + band * BAND), CONFIG)
        first, last = gl.where(needed, first // BLOCK, 0), gl.where(needed, gl.cdiv(last, BLOCK), 0)
        start, stop = gl.where(first < last, gl.minimum(start, first), start), gl.maximum(stop, last)
        if band == WHO:
            own_first, own_last, own_clear = first, last, clear
    start = gl.minimum(start, stop)
    return (start, stop), (gl.maximum(own_first, start), gl.maximum(own_last, start)), own_clear


@gluon.jit
def _gapless_reach(
    schedule: Schedule, summary: gl.tuple, origin: gl.tuple, WHO: gl.constexpr, CONFIG: gl.constexpr
) -> gl.tuple:
    """Counted without the pieces that no band of the tile sees. What `with_gaps` needs follows the clear run."""
    BLOCK: gl.constexpr = CONFIG.tiling.block
    pieces, shift = 0, piece_shift(schedule.columns)
    for band in gl.static_range(CONFIG.tiling.consumers):
        row = origin[2] + band * BAND
        pieces |= gl.load(_entry_of(summary, (origin[0], origin[1], row)) + 4, (row >= 0) & (row < schedule.rows), 0)
    loaded, used, clear = _ranged_reach(schedule, summary, origin, WHO, CONFIG)
    if has_gaps(pieces):
        loaded = _both_without_gaps(loaded, pieces, shift, BLOCK)
        used = _both_without_gaps(used, pieces, shift, BLOCK)
        clear = _both_without_gaps(clear, pieces, shift, 1)
    return loaded, used, (clear[0], clear[1], gl.where(has_gaps(pieces), pieces, ALL_PIECES), shift)


@gluon.jit
def _both_without_gaps(ends: gl.tuple, pieces: gl.tensor, shift: gl.tensor, UNIT: gl.constexpr) -> gl.tuple:
    return without_gaps(ends[0] * UNIT, pieces, shift) // UNIT, without_gaps(ends[1] * UNIT, pieces, shift) // UNIT


@gluon.jit
def sees_few_keys(schedule: Schedule, summary: gl.tuple, origin: gl.tuple, CONFIG: gl.constexpr) -> gl.tensor:
    batch, head, row = origin
    most = 0
    for band in gl.static_range(CONFIG.tiling.consumers):
        needed, first, last, _ = _band_reach(schedule, summary, (batch, head, row + band * BAND), CONFIG)
        most = gl.maximum(most, gl.where(needed, last - first, 0))
    return most <= CONFIG.few_keys


@gluon.jit
def is_edge(block: gl.tensor, clear: gl.tuple, CONFIG: gl.constexpr) -> gl.tensor:
    """Whether a block may hold a hidden or biased position."""
    return (block * CONFIG.tiling.block < clear[0]) | ((block + 1) * CONFIG.tiling.block > clear[1])


@gluon.jit
def clear_blocks(used: gl.tuple, clear: gl.tuple, CONFIG: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The run of blocks, among those used, that are no edges."""
    BLOCK: gl.constexpr = CONFIG.tiling.block
    first = gl.minimum(gl.maximum(gl.cdiv(gl.maximum(clear[0], 0), BLOCK), used[0]), used[1])
    return first, gl.minimum(gl.maximum(gl.maximum(clear[1], 0) // BLOCK, first), used[1])
