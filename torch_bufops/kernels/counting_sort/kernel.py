"""The device code. Each block takes a run of the keys, and each thread a bin, so no two threads count one key."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ... import language as bl

LAYOUT = gl.constexpr(gl.BlockedLayout([1, 1], [1, 32], [1, 4], [1, 0]))  # of [keys, bins]
SPREAD = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))  # a key to a thread


class Keys(NamedTuple):
    pointer: Any
    stride: int
    count: int
    bins: int  # each key is below this
    run: int  # keys of one block, in whole tiles


class Results(NamedTuple):
    order: Any  # the position of each key, in sorted order
    inverse: Any  # where each key went
    counts: Any
    ends: Any  # the running sum of `counts`


@gluon.jit
def _axes(CONFIG: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    return gl.arange(0, CONFIG.keys, gl.SliceLayout(1, LAYOUT)), gl.arange(0, CONFIG.bins, gl.SliceLayout(0, LAYOUT))


@gluon.jit
def _own_run(keys: Keys) -> tuple[gl.tensor, gl.tensor]:
    start = gl.program_id(0) * keys.run
    return start, gl.minimum(start + keys.run, keys.count)


@gluon.jit
def _matches(keys: Keys, positions: gl.tensor, bins: gl.tensor) -> gl.tensor:
    loaded = gl.load(keys.pointer + positions.to(gl.int64) * keys.stride, positions < keys.count, -1)
    return loaded.to(gl.int32)[:, None] == bins[None, :]


@gluon.jit
def bufops_count_keys(keys: Keys, histograms: gl.tensor, CONFIG: gl.constexpr) -> None:
    """Writes a histogram for each block."""
    offsets, bins = _axes(CONFIG)
    start, stop = _own_run(keys)
    bl.follow_previous_kernel()
    counts = gl.zeros_like(bins)
    for first in range(start, stop, CONFIG.keys):
        counts += gl.sum(_matches(keys, first + offsets, bins).to(gl.int32), 0)
    gl.store(histograms + gl.program_id(0) * CONFIG.bins + bins, counts)


@gluon.jit
def bufops_place_keys(keys: Keys, histograms: gl.tensor, results: Results, CONFIG: gl.constexpr) -> None:
    """A key goes after all smaller keys, and after the equal ones of earlier blocks and of its own."""
    offsets, bins = _axes(CONFIG)
    start, stop = _own_run(keys)
    bl.follow_previous_kernel()
    counts, earlier = gl.zeros_like(bins), gl.zeros_like(bins)
    for first in range(0, gl.num_programs(0), CONFIG.keys):
        blocks = (first + offsets)[:, None]
        loaded = gl.load(histograms + blocks * CONFIG.bins + bins[None, :], blocks < gl.num_programs(0), 0)
        counts += gl.sum(loaded, 0)
        earlier += gl.sum(gl.where(blocks < gl.program_id(0), loaded, 0), 0)
    ends = gl.sum(gl.associative_scan(counts[None, :], 1, _add), 0)  # Triton scans no vector with a sliced layout
    gl.store(results.counts + bins, counts, (bins < keys.bins) & (gl.program_id(0) == 0))
    gl.store(results.ends + bins, ends, (bins < keys.bins) & (gl.program_id(0) == 0))
    free = ends - counts + earlier
    for first in range(start, stop, CONFIG.keys):
        ones = _matches(keys, first + offsets, bins).to(gl.int32)
        places = gl.sum(ones * (free[None, :] + gl.associative_scan(ones, 0, _add) - 1), 1)
        places, positions = gl.convert_layout(places, SPREAD), first + gl.arange(0, CONFIG.keys, SPREAD)
        gl.store(results.order + places, positions.to(gl.int64), positions < stop)
        gl.store(results.inverse + positions, places.to(gl.int64), positions < stop)
        free += gl.sum(ones, 0)


@gluon.jit
def _add(left: gl.tensor, right: gl.tensor) -> gl.tensor:
    return left + right
