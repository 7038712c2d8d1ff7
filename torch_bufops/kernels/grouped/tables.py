"""Small kernels that check the offsets, and write the table from which the GEMM's scheduler reads its work.

They have a block for each group. An assertion is a function call, which in the GEMM itself would serialize the MMAs.
Whatever the offsets hold, every entry names rows that exist.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ... import language as bl
from ...toolchain.frontend import require

ENTRY_WORDS = 4  # an entry holds a group, its first row and its limit, within one sector of the cache
ENTRY = gl.constexpr(ENTRY_WORDS)
OFFSET_UNIT = gl.constexpr(16)  # divides offsets along the K of FP8, where a box must start on 16 bytes
THREADS = gl.constexpr(128)
LAYOUT = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


class Offsets(NamedTuple):
    pointer: Any  # to the int32 end of each group
    stride: int
    groups: int
    total: int  # the size of the axis that they cut


@gluon.jit
def _bounds(offsets: Offsets, group: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Where groups start and end. One more group holds what lies past the last offset."""
    ends = offsets.pointer + group.to(gl.int64) * offsets.stride
    start = gl.load(ends - offsets.stride, (group > 0) & (group <= offsets.groups), 0)
    return start, gl.load(ends, group < offsets.groups, offsets.total)


@gluon.jit
def _clamped(offsets: Offsets, start: gl.tensor, end: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    start = gl.minimum(gl.maximum(start, 0), offsets.total)
    return start, gl.minimum(gl.maximum(end, start), offsets.total)


@gluon.jit
def span_of(offsets: Offsets, group: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Where groups start and end, within the axis whatever the offsets hold."""
    return _clamped(offsets, *_bounds(offsets, group))


@gluon.jit
def _own_bounds(offsets: Offsets) -> tuple[gl.tensor, gl.tensor]:
    start, end = _bounds(offsets, gl.program_id(0))
    require(end <= offsets.total, "bufops: an offset of a grouped matmul lies past the end of its operand")
    require((start <= end) | (start > offsets.total), "bufops: the offsets of a grouped matmul decrease")
    return _clamped(offsets, start, end)


@gluon.jit
def _write(entry: gl.tensor, start: gl.tensor, limit: gl.tensor, mask: gl.tensor) -> None:
    gl.store(entry, gl.program_id(0), mask)
    gl.store(entry + 1, start, mask)
    gl.store(entry + 2, limit, mask)


@gluon.jit
def bufops_list_groups(offsets: Offsets, table: gl.tensor, CONFIG: gl.constexpr) -> None:
    """An entry for each group, the largest first."""
    bl.follow_previous_kernel()
    start, end = _own_bounds(offsets)
    lanes = gl.arange(0, THREADS, LAYOUT)
    ahead = gl.zeros((THREADS,), gl.int32, LAYOUT)
    for first in range(0, offsets.groups, THREADS):
        others = first + lanes
        starts, ends = span_of(offsets, others)
        is_ahead = (ends - starts > end - start) | ((ends - starts == end - start) & (others < gl.program_id(0)))
        ahead += (is_ahead & (others < offsets.groups)).to(gl.int32)
    if CONFIG.itemsize == 1:
        require(end % OFFSET_UNIT == 0, "bufops: an offset along the K of an FP8 grouped matmul is no multiple of 16")
        start, end = start // OFFSET_UNIT * OFFSET_UNIT, end // OFFSET_UNIT * OFFSET_UNIT
    _write(table + ENTRY * gl.sum(ahead, 0), start, end, True)


@gluon.jit
def bufops_list_row_tiles(offsets: Offsets, table: gl.tensor, capacity: gl.tensor, CONFIG: gl.constexpr) -> None:
    """An entry for each row of tiles. No tile spans two groups. The number of entries follows the last possible one."""
    bl.follow_previous_kernel()
    start, end = _own_bounds(offsets)
    lanes = gl.arange(0, THREADS, LAYOUT)
    counts = gl.zeros((THREADS,), gl.int64, LAYOUT)
    for first in range(0, gl.program_id(0), THREADS):
        starts, ends = span_of(offsets, first + lanes)
        counts += gl.where(first + lanes < gl.program_id(0), gl.cdiv(ends - starts, CONFIG.rows), 0)
    earlier = gl.minimum(gl.sum(counts, 0), capacity).to(gl.int32)
    own = gl.minimum(gl.cdiv(end - start, CONFIG.rows), capacity - earlier)
    for first in range(0, own, THREADS):
        tiles = first + lanes
        _write(table + ENTRY * (earlier + tiles), start + tiles * CONFIG.rows, end, tiles < own)
    gl.store(table + ENTRY * capacity, earlier + own, gl.program_id(0) == offsets.groups)
