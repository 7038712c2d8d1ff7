"""The device code. Each block counts its keys, the counts are added up over the blocks, and each key finds its place.

No two threads count into one bin, so there are no atomics, and equal keys keep their order.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ... import language as bl

BLOCK_KEYS = 128  # one for each thread
THREADS = gl.constexpr(BLOCK_KEYS)
SHARED = gl.constexpr(32)  # values that every thread holds at once
LAYOUT = gl.constexpr(gl.BlockedLayout([1, 1], [1, 32], [1, 4], [1, 0]))  # of [SHARED, THREADS]


class Keys(NamedTuple):
    pointer: Any  # to contiguous keys
    count: int
    bins: int  # each key is below this
    blocks: int
    histograms: Any  # [blocks, bins]


class Results(NamedTuple):
    order: Any  # the position of each key, in sorted order
    inverse: Any  # where each key went
    counts: Any
    ends: Any  # the running sum of `counts`


@gluon.jit
def _axes() -> tuple[gl.tensor, gl.tensor]:
    return gl.arange(0, SHARED, gl.SliceLayout(1, LAYOUT)), gl.arange(0, THREADS, gl.SliceLayout(0, LAYOUT))


@gluon.jit
def _load(keys: Keys, positions: gl.tensor) -> gl.tensor:
    return gl.load(keys.pointer + positions, positions < keys.count, -1).to(gl.int32)


@gluon.jit
def _equals_before(keys: Keys, values: gl.tensor, limits: gl.tensor) -> gl.tensor:
    """How many of the block's keys equal each thread's value, and stand before its limit."""
    shared, _ = _axes()
    counts = gl.zeros_like(values)
    for first in gl.static_range(0, THREADS, SHARED):
        positions = gl.program_id(0) * THREADS + first + shared
        matches = (_load(keys, positions)[:, None] == values[None, :]) & (positions[:, None] < limits[None, :])
        counts += gl.sum(matches.to(gl.int32), 0)
    return counts


@gluon.jit
def _keys_below(keys: Keys, counts: gl.tensor, values: gl.tensor) -> gl.tensor:
    shared, _ = _axes()
    below = gl.zeros_like(values)
    for first in range(0, keys.bins, SHARED):
        loaded = gl.load(counts + first + shared, first + shared < keys.bins, 0)
        below += gl.sum(gl.where((first + shared)[:, None] < values[None, :], loaded[:, None], 0), 0)
    return below


@gluon.jit
def _add(left: gl.tensor, right: gl.tensor) -> gl.tensor:
    return left + right


@gluon.jit
def bufops_count_keys(keys: Keys, results: Results, CONFIG: gl.constexpr) -> None:
    """A thread counts one bin of its block's histogram."""
    bins = gl.program_id(1) * THREADS + _axes()[1]
    bl.follow_previous_kernel()
    counts = _equals_before(keys, bins, gl.zeros_like(bins) + keys.count)
    gl.store(keys.histograms + gl.program_id(0) * keys.bins + bins, counts, bins < keys.bins)


@gluon.jit
def bufops_add_counts(keys: Keys, results: Results, CONFIG: gl.constexpr) -> None:
    """A block takes one bin, and leaves in each histogram the count of all earlier ones."""
    STEP: gl.constexpr = 4 * THREADS
    offsets = gl.arange(0, STEP, gl.BlockedLayout([4], [32], [4], [0]))
    bl.follow_previous_kernel()
    total = 0
    for first in range(0, keys.blocks, STEP):
        entries, exists = (
            keys.histograms + (first + offsets) * keys.bins + gl.program_id(0),
            first + offsets < keys.blocks,
        )
        counts = gl.load(entries, exists, 0)
        gl.store(entries, total + gl.associative_scan(counts, 0, _add) - counts, exists)
        total += gl.sum(counts, 0)
    gl.store(results.counts + gl.program_id(0), total)


@gluon.jit
def bufops_place_keys(keys: Keys, results: Results, CONFIG: gl.constexpr) -> None:
    """A key goes after all smaller keys, and after the equal ones of earlier blocks and of its own."""
    positions = gl.program_id(0) * THREADS + _axes()[1]
    exists = positions < keys.count
    bl.follow_previous_kernel()
    own = _load(keys, positions)
    places = gl.load(keys.histograms + gl.program_id(0) * keys.bins + own, exists, 0)
    places += _equals_before(keys, own, positions) + _keys_below(keys, results.counts, own)
    gl.store(results.order + places, positions.to(gl.int64), exists)
    gl.store(results.inverse + positions, places.to(gl.int64), exists)
    if gl.program_id(0) * THREADS < keys.bins:
        gl.store(results.ends + positions, _keys_below(keys, results.counts, positions + 1), positions < keys.bins)
