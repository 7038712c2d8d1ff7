"""Block lists: for each tile of 128 rows, the blocks of 128 columns that it visits.

They arrive as FlexAttention's: partial blocks, which need the mask program, and full ones, which do not. A small kernel
ahead of each main launch joins the two into one record for each tile, and ranks the tiles by length.

A record holds the number of partial blocks, the number of blocks before the first full one that crosses the end of the
columns, the number of all blocks, and then each block's first column.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ... import language as bl
from .config import LIST_BLOCK
from .gaps import with_gaps

SIDE, HEADER = gl.constexpr(LIST_BLOCK), gl.constexpr(3)
_STRIDE = gl.constexpr(128)  # entries that one step examines


class Lists(NamedTuple):
    """What the main kernels read. A mask with one batch or one head serves all."""

    records: object  # [batch, head, tile, pitch]
    order: object  # [batch, head, rank]: the tiles, longest first
    counter: object  # of the tiles that blocks have claimed after their first
    batches: int
    heads: int
    tiles: int
    pitch: int


class Geometry(NamedTuple):
    """Of the given lists, whose blocks may be multiples of ours."""

    rows: int  # that have lists
    tiles_in_row: int
    blocks_in_entry: int
    columns: int  # of the scores


@gluon.jit
def slice_of(lists: Lists, batch: gl.tensor, head: gl.tensor) -> gl.tensor:
    """The position of the first tile of a query head's mask, among those of all."""
    return (gl.minimum(batch, lists.batches - 1) * lists.heads + gl.minimum(head, lists.heads - 1)) * lists.tiles


@gluon.jit
def listed_reach(lists: Lists, origin: gl.tuple, CONFIG: gl.constexpr) -> gl.tuple:
    """As `schedule.reach`, with the listed blocks side by side as the columns. The clear run leads to the entries."""
    batch, head, row = origin
    record = lists.records + (slice_of(lists, batch, head) + row // SIDE).to(gl.int64) * lists.pitch
    visits = (gl.to_tensor(0), gl.load(record + 2) * (SIDE // CONFIG.tiling.block))
    return visits, visits, (gl.load(record) * SIDE, gl.load(record + 1) * SIDE, record + HEADER)


@gluon.jit
def first_column(block: gl.tensor, clear: gl.tuple, CONFIG: gl.constexpr) -> gl.tensor:
    """Where a block that `reach` names begins."""
    column = block * CONFIG.tiling.block
    if CONFIG.listed:
        column = gl.load(clear[2] + column.to(gl.uint32) // SIDE) + (column & SIDE - 1)
    elif CONFIG.skips_gaps:
        column = with_gaps(column, clear[2], clear[3])
    return column


@gluon.jit
def _row_of(tensor: gl.tuple, origin: gl.tuple, geometry: Geometry) -> gl.tensor:
    """`tensor` is a pointer, four strides and its width."""
    batch, head, tile = origin
    return tensor[0] + batch * tensor[1] + head * tensor[2] + tile // geometry.tiles_in_row * tensor[3]


@gluon.jit
def _count(given: gl.tuple, origin: gl.tuple, geometry: Geometry) -> gl.tensor:
    counts, indices = given
    count = gl.load(_row_of(counts, origin, geometry), origin[2] // geometry.tiles_in_row < geometry.rows, 0)
    return gl.minimum(gl.maximum(count, 0), indices[5]).to(gl.int32) * geometry.blocks_in_entry


@gluon.jit
def _length_class(given: gl.tuple, origin: gl.tuple, geometry: Geometry) -> gl.tensor:
    """Two classes to an octave. Within one, neighbours stay together, since they share keys in L2."""
    length = _count(given[0], origin, geometry) + _count(given[1], origin, geometry)
    return length.to(gl.float32).to(gl.int32, bitcast=True) >> 22


@gluon.jit
def bufops_attention_list_blocks(given: gl.tuple, geometry: Geometry, lists: Lists, CONFIG: gl.constexpr) -> None:
    """One block for each tile. `given` holds the counts and indices of the partial blocks, and of the full ones."""
    mask, tile = gl.program_id(0) // lists.tiles, gl.program_id(0) % lists.tiles
    origin = (mask // lists.heads, mask % lists.heads, tile)
    record = lists.records + gl.program_id(0).to(gl.int64) * lists.pitch
    lanes = gl.arange(0, _STRIDE, gl.BlockedLayout([1], [32], [4], [0]))
    bl.follow_previous_kernel()
    gl.store(lists.counter, 0, gl.program_id(0) == 0)

    partial, full = _count(given[0], origin, geometry), _count(given[1], origin, geometry)
    inside = gl.full_like(lanes, partial + full)
    for kind in gl.static_range(2):
        indices, count = given[kind][1], full if kind else partial
        for start in range(0, count, _STRIDE):
            places, exists = start + lanes + kind * partial, start + lanes < count
            entry, part = (start + lanes) // geometry.blocks_in_entry, (start + lanes) % geometry.blocks_in_entry
            index = gl.load(_row_of(indices, origin, geometry) + entry * indices[4], exists, 0).to(gl.int32)
            column = (index * geometry.blocks_in_entry + part) * SIDE
            # An index that is out of range then names a block that is hidden whole.
            column = gl.minimum(column.to(gl.uint32), (gl.cdiv(geometry.columns, SIDE) * SIDE).to(gl.uint32))
            gl.store(record + HEADER + places, column.to(gl.int32), exists)
            if kind:
                crosses = exists & (column.to(gl.int32) + SIDE > geometry.columns)
                inside = gl.where(crosses, gl.minimum(inside, places), inside)
    gl.store(record, partial)
    gl.store(record + 1, gl.min(inside, 0))
    gl.store(record + 2, partial + full)

    own, ahead = _length_class(given, origin, geometry), gl.zeros_like(lanes)
    for start in range(0, lists.tiles, _STRIDE):
        others = start + lanes
        theirs = _length_class(given, (origin[0], origin[1], others), geometry)
        is_earlier = others < tile if CONFIG.by_keys else others > tile  # as under a causal mask
        ahead += ((others < lists.tiles) & ((theirs > own) | ((theirs == own) & is_earlier))).to(gl.int32)
    gl.store(lists.order + mask.to(gl.int64) * lists.tiles + gl.sum(ahead, 0), tile)
