"""The device code. Each block counts its keys, the counts are added up over the blocks, and each key finds its place.

No two threads count into one bin, so there are no atomics, and equal keys keep their order.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ... import language as bl

BLOCK_KEYS = 128  # one for each thread
THREADS = gl.constexpr(BLOCK_KEYS)
LAYOUT = gl.constexpr(gl.BlockedLayout([4, 1], [1, 32], [1, 4], [1, 0]))  # of [what all threads hold, threads]


class Keys(NamedTuple):
    pointer: Any  # to contiguous keys
    count: int
    bins: int  # each key is below this
    blocks: int
    histograms: Any  # [bins, blocks]


class Results(NamedTuple):
    order: Any  # the position of each key, in sorted order
    inverse: Any  # where each key went
    counts: Any
    ends: Any  # the running sum of `counts`


@gluon.jit
def _threads() -> gl.tensor:
    return gl.arange(0, THREADS, gl.SliceLayout(0, LAYOUT))


@gluon.jit
def _shared(values: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Each thread's value, in all threads, as a column; and the column of the threads' numbers."""
    COLUMN: gl.constexpr = gl.SliceLayout(1, LAYOUT)
    return gl.convert_layout(values, COLUMN)[:, None], gl.arange(0, THREADS, COLUMN)[:, None]


@gluon.jit
def _own_keys(keys: Keys) -> gl.tensor:
    positions = gl.program_id(0) * THREADS + _threads()
    return gl.load(keys.pointer + positions, positions < keys.count, -1).to(gl.int32)


@gluon.jit
def _keys_below(keys: Keys, counts: gl.tensor, values: gl.tensor) -> gl.tensor:
    below = gl.zeros_like(values)
    for first in range(0, keys.bins, THREADS):
        loaded, bins = _shared(gl.load(counts + first + _threads(), first + _threads() < keys.bins, 0))
        below += gl.sum(gl.where(bins < (values - first)[None, :], loaded, 0), 0)
    return below


@gluon.jit
def _add(left: gl.tensor, right: gl.tensor) -> gl.tensor:
    return left + right


@gluon.jit
def bufops_count_keys(keys: Keys, results: Results, CONFIG: gl.constexpr) -> None:
    """A thread counts one bin of its block's histogram."""
    bins = gl.program_id(1) * THREADS + _threads()
    bl.follow_previous_kernel()
    counts = gl.sum((_shared(_own_keys(keys))[0] == bins[None, :]).to(gl.int32), 0)
    gl.store(keys.histograms + bins * keys.blocks + gl.program_id(0), counts, bins < keys.bins)


@gluon.jit
def bufops_add_counts(keys: Keys, results: Results, CONFIG: gl.constexpr) -> None:
    """A block takes one bin, and leaves in each histogram the count of all earlier ones."""
    STEP: gl.constexpr = 4 * THREADS
    offsets = gl.arange(0, STEP, gl.BlockedLayout([4], [32], [4], [0]))
    bl.follow_previous_kernel()
    total = 0
    for first in range(0, keys.blocks, STEP):
        entries = keys.histograms + gl.program_id(0) * keys.blocks + first + offsets
        exists = first + offsets < keys.blocks
        counts = gl.load(entries, exists, 0)
        gl.store(entries, total + gl.associative_scan(counts, 0, _add) - counts, exists)
        total += gl.sum(counts, 0)
    gl.store(results.counts + gl.program_id(0), total)


@gluon.jit
def bufops_place_keys(keys: Keys, results: Results, CONFIG: gl.constexpr) -> None:
    """A key goes after all smaller keys, and after the equal ones of earlier blocks and of its own."""
    positions = gl.program_id(0) * THREADS + _threads()
    exists = positions < keys.count
    bl.follow_previous_kernel()
    own = _own_keys(keys)
    places = gl.load(keys.histograms + own * keys.blocks + gl.program_id(0), exists, 0)
    others, threads = _shared(own)
    places += gl.sum(((others == own[None, :]) & (threads < _threads()[None, :])).to(gl.int32), 0)
    places += _keys_below(keys, results.counts, own)
    gl.store(results.order + places, positions.to(gl.int64), exists)
    gl.store(results.inverse + positions, places.to(gl.int64), exists)
    if gl.program_id(0) * THREADS < keys.bins:
        gl.store(results.ends + positions, _keys_below(keys, results.counts, positions + 1), positions < keys.bins)
