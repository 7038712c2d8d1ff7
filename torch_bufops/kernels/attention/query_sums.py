"""The fifth product: a launch that owns keys also adds up the queries' gradients, in float32 and in any order.

The two consumers trade their scores' gradients through shared memory. Each multiplies both by one piece of the tile's
keys or queries, so that a step sends 64 x 64 sums to memory for each consumer, and no more.

A piece lies in memory as the threads hold it, which makes each atomic instruction of a warp 512 adjacent bytes:
[8 columns][16 rows][row][2 columns][8 rows][column].
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ... import language as bl
from ...language.attention_parts import chained_mma
from .schedule import BAND

PIECE = gl.constexpr(BAND * BAND)
_AS_HELD = gl.constexpr(gl.BlockedLayout([4], [32], [4], [0]))


@gluon.jit
def exchanges_for(DTYPE: gl.constexpr, CONFIG: gl.constexpr) -> gl.tuple:
    """For each consumer a ring to the other, and then the stack of both their tiles."""
    if CONFIG.tiling.adds_queries:
        SLOTS: gl.constexpr = 1 + CONFIG.tiling.lag
        SHAPE: gl.constexpr = (SLOTS, BAND, CONFIG.tiling.block)
        stack = bl.alloc(DTYPE, (2 * SLOTS, BAND, CONFIG.tiling.block))
        return bl.ring((stack.subview((0, 0, 0), SHAPE),)), bl.ring((stack.subview((SLOTS, 0, 0), SHAPE),)), stack
    else:
        return ()


@gluon.jit
def _piece(tile: bl.buffer, WHO: gl.constexpr) -> bl.buffer:
    """A consumer's half of the columns, if there are two."""
    return tile.subview((0, WHO * (tile.shape[1] - BAND)), (BAND, BAND))


@gluon.jit
def share_gradient(exchanges: gl.tuple, gradient: gl.tensor, step: gl.tensor, WHO: gl.constexpr) -> None:
    exchanges[WHO].put(step, (gl.convert_layout(gradient, bl.accumulator_layout(gradient.shape[1])),))


@gluon.jit
def multiply_keys(exchanges: gl.tuple, keys: bl.buffer, step: gl.tensor, WHO: gl.constexpr) -> gl.base_value:
    """Start two products, of this band's keys and of the other's."""
    SLOTS: gl.constexpr = exchanges[2].shape[0] // 2
    due = bl.accumulator(BAND, BAND)
    for turn in gl.static_range(2):
        if turn:
            exchanges[1 - WHO].wait(step)
        band = (WHO ^ turn) + (step >> 31)  # ties the descriptors to the step, as in `own_operand`
        gradient = exchanges[2][band * SLOTS + (step & SLOTS - 1)]
        due = chained_mma(_piece(gradient, WHO), _piece(keys[band], WHO), due, turn == 1, transpose_a=True)
    return due


@gluon.jit
def add_piece(
    piece: gl.tensor, sums: gl.tensor, queries: gl.tensor, query: gl.tensor, WHO: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    """`sums` are those of the head, and `query` is the block's first."""
    query += WHO * (CONFIG.tiling.block - BAND)
    held = piece.reshape(4, 2, 8, 8, 4, 2).permute(3, 0, 2, 4, 1, 5).reshape(PIECE)
    held = gl.convert_layout(held, _AS_HELD, assert_trivial=True)
    start = sums + (gl.multiple_of(query, BAND).to(gl.int64) * CONFIG.width + WHO * (CONFIG.width - BAND) * BAND)
    if query < queries:
        gl.atomic_add(start + gl.arange(0, PIECE, _AS_HELD), held, sem="relaxed")


@gluon.jit
def clear_band(sums: gl.tensor, CONFIG: gl.constexpr) -> None:
    """For a grid with one block for each band of queries."""
    offsets = gl.arange(0, BAND * CONFIG.width, _AS_HELD)
    gl.store(sums + gl.program_id(0).to(gl.int64) * (BAND * CONFIG.width) + offsets, 0.0)


@gluon.jit
def bufops_attention_round_queries(
    sums: gl.tensor, result: gl.tuple, factor: gl.tensor, sizes: gl.tuple, CONFIG: gl.constexpr
) -> None:
    """Scale one band's sums, and store them in `result`, a pointer with three strides."""
    pointer, batch_stride, head_stride, row_stride = result
    heads, queries, size = sizes
    bands = gl.cdiv(queries, BAND)
    flat_head, band = (gl.program_id(0) // bands).to(gl.int64), gl.program_id(0) % bands
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    rows = gl.arange(0, BAND, gl.SliceLayout(1, LAYOUT))[:, None]
    columns = gl.arange(0, CONFIG.width, gl.SliceLayout(0, LAYOUT))[None, :]
    start = sums + gl.program_id(0).to(gl.int64) * (BAND * CONFIG.width)
    bl.follow_previous_kernel()
    held = gl.load(start + gl.arange(0, BAND * CONFIG.width, _AS_HELD)) * factor
    tile = held.to(pointer.dtype.element_ty).reshape(CONFIG.width // 8, 4, 8, 4, 2, 2).permute(1, 4, 2, 0, 3, 5)
    tile = gl.convert_layout(tile.reshape(BAND, CONFIG.width), LAYOUT)
    rows += band * BAND
    # Rounding to multiples of 8 changes nothing, but proves the alignment to the compiler.
    offsets = (flat_head // heads * batch_stride + flat_head % heads * head_stride + rows * row_stride) // 8 * 8
    gl.store(pointer + offsets + columns, tile, (rows < queries) & (columns < size // 8 * 8))
