"""Device code that quantizes a matrix: whole rows at once, or its tiles' maxima and then a cast to both layouts.

A thread holds a patch of several rows and columns, so both layouts are stored in whole vectors with no shared memory.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ... import language as bl
from ...epilogue.functions import combine_max
from ..grouped.tables import LAYOUT, THREADS, Offsets, span_of

ALIGNMENT = gl.constexpr(16)  # divides the columns of every matrix here
LARGEST = gl.constexpr(448.0)  # e4m3 number
SMALLEST_MAXIMUM = gl.constexpr(2.0**-100)  # stands in for that of a row of zeros, and keeps its factor finite
BITS_OF_INFINITY = gl.constexpr(0x7F800000)


class Matrix(NamedTuple):
    pointer: Any
    rows: int
    columns: int
    row_stride: int


class Target(NamedTuple):
    """The FP8 result, and the factor for each of its rows."""

    matrix: Matrix
    factors: Any
    factor_stride: int


@gluon.constexpr_function
def _patches(constants: Any, rows_first: bool) -> gl.DistributedLinearLayout:
    """`rows_first` changes the order of a thread's registers alone, and with it the axis along which it stores."""
    config = constants.source
    rows = [[1 << bit, 0] for bit in range(config.rows.bit_length() - 1)]
    columns = [[0, 1 << bit] for bit in range(config.columns.bit_length() - 1)]

    def take(bases: list[list[int]], size: int) -> list[list[int]]:
        return [bases.pop(0) for _ in range(size.bit_length() - 1)]

    down, across = take(rows, config.thread_rows), take(columns, 8)
    lanes = take(columns, config.lanes_across) + take(rows, 32 // config.lanes_across)
    rest = rows + columns
    warps = take(rest, config.launch_warps)
    registers = (down + across if rows_first else across + down) + rest
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [config.rows, config.columns])


@gluon.jit
def _place(source: Matrix, block: gl.tensor, CONFIG: gl.constexpr) -> gl.tuple:
    """How many blocks lie above it, and to its left."""
    across = gl.cdiv(source.columns, CONFIG.columns)
    return block // across, block % across


@gluon.jit
def _indices(place: gl.tuple, ROWS_FIRST: gl.constexpr, CONFIG: gl.constexpr) -> gl.tuple:
    LAYOUT: gl.constexpr = _patches(CONFIG, ROWS_FIRST)
    rows = place[0] * CONFIG.rows + gl.arange(0, CONFIG.rows, gl.SliceLayout(1, LAYOUT))
    return rows, place[1] * CONFIG.columns + gl.arange(0, CONFIG.columns, gl.SliceLayout(0, LAYOUT))


@gluon.jit
def _address(matrix: Matrix, rows: gl.tensor, columns: gl.tensor, UNIT: gl.constexpr) -> gl.tuple:
    """Pointers and their mask. Rounding down changes nothing, but proves the alignment to the compiler."""
    pointers = matrix.pointer + rows.to(gl.int64) * (matrix.row_stride // UNIT * UNIT) + columns
    return pointers, (rows < matrix.rows) & (columns < matrix.columns // ALIGNMENT * ALIGNMENT)


@gluon.jit
def _load(source: Matrix, rows: gl.tensor, columns: gl.tensor) -> gl.tensor:
    pointers, exists = _address(source, rows[:, None], columns[None, :], 8)
    return gl.load(pointers, exists, 0.0)


@gluon.jit
def bufops_fp8_maxima(source: Matrix, of_rows: gl.tensor, of_columns: gl.tensor, CONFIG: gl.constexpr) -> None:
    """The largest magnitude in each block's rows, as [blocks across, rows], and columns, as [blocks down, columns]."""
    # From the end, which its writer has left in L2, to the start, which the cast will then find there.
    down, across = _place(source, gl.num_programs(0) - 1 - gl.program_id(0), CONFIG)
    rows, columns = _indices((down * CONFIG.steps, across), False, CONFIG)
    of_rows += across.to(gl.int64) * source.rows
    so_far = gl.zeros((CONFIG.rows, CONFIG.columns), gl.float32, _patches(CONFIG, False))
    bl.follow_previous_kernel()
    tiles = ()
    for step in gl.static_range(CONFIG.steps):
        tiles += (_load(source, rows + step * CONFIG.rows, columns),)
    for step in gl.static_range(CONFIG.steps):
        magnitudes, own = gl.abs(tiles[step].to(gl.float32)), rows + step * CONFIG.rows
        gl.store(of_rows + own, gl.reduce(magnitudes, 1, combine_max), own < source.rows)
        so_far = combine_max(so_far, magnitudes)
    of_columns += down.to(gl.int64) * source.columns
    gl.store(of_columns + columns, gl.reduce(so_far, 0, combine_max), columns < source.columns)


@gluon.jit
def _store(target: Target, tile: gl.tensor, rows: gl.tensor, columns: gl.tensor) -> None:
    """`rows` and `columns` are the target's. The conversion saturates."""
    factors = gl.load(target.factors + rows * target.factor_stride, rows < target.matrix.rows)
    pointers, exists = _address(target.matrix, rows, columns, ALIGNMENT)
    gl.store(pointers, (tile.to(gl.float32) * factors).to(target.matrix.pointer.dtype.element_ty), exists)


@gluon.jit
def bufops_fp8_cast(source: Matrix, straight: gl.tuple, transposed: Target, CONFIG: gl.constexpr) -> None:
    """`straight` holds a target or none. Columns of `transposed` past the source's last row get zeros."""
    place = _place(source, gl.program_id(0), CONFIG)
    rows, columns = _indices(place, False, CONFIG)
    bl.follow_previous_kernel()
    tile = _load(source, rows, columns)
    if len(straight) > 0:
        _store(straight[0], tile, rows[:, None], columns[None, :])
    rows, columns = _indices(place, True, CONFIG)
    tile = gl.convert_layout(tile, _patches(CONFIG, True), assert_trivial=True)
    _store(transposed, tile, columns[None, :], rows[:, None])


@gluon.jit
def _scales(maxima: gl.tensor) -> gl.tensor:
    """As `recipe.factors_and_scales` gives them."""
    scales = combine_max(maxima, SMALLEST_MAXIMUM) * (1 / LARGEST)
    bits = gl.minimum(scales.to(gl.int32, bitcast=True) & 0x7FFFFFFF, BITS_OF_INFINITY)
    return ((bits + 0x8000) & -0x10000).to(gl.float32, bitcast=True)


@gluon.jit
def bufops_fp8_rows(source: Matrix, result: Matrix, scales: gl.tensor, CONFIG: gl.constexpr) -> None:
    """`recipe.quantized`, for rows that fit in a block's registers."""
    rows, columns = _indices((gl.program_id(0), 0), False, CONFIG)
    bl.follow_previous_kernel()
    tile = _load(source, rows, columns).to(gl.float32)
    own = _scales(gl.reduce(gl.abs(tile), 1, combine_max))
    gl.store(scales + rows, own, rows < source.rows)
    pointers, exists = _address(result, rows[:, None], columns[None, :], ALIGNMENT)
    gl.store(pointers, (tile * gl.div_rn(1.0, own)[:, None]).to(result.pointer.dtype.element_ty), exists)


@gluon.jit
def _load_group(source: Matrix, index: gl.tuple, places: gl.tensor, end: gl.tensor, columns: gl.tensor) -> gl.tensor:
    """Zeros from `end` on, and where the index is -1."""
    if len(index) > 0:
        rows = gl.load(index[0] + places * index[1], places < end, -1)
    else:
        rows = gl.where(places < end, places, -1)
    return _load(source, gl.where(rows < 0, source.rows, rows), columns).to(gl.float32)


@gluon.jit
def _tiles_of(offsets: Offsets, group: gl.tensor, CONFIG: gl.constexpr) -> gl.tensor:
    start, end = span_of(offsets, group)
    return gl.maximum(gl.cdiv(end - start, CONFIG.rows), 1)


@gluon.jit
def _tiles_before(offsets: Offsets, group: gl.tensor, CONFIG: gl.constexpr) -> gl.tensor:
    lanes, counts = gl.arange(0, THREADS, LAYOUT), gl.zeros((THREADS,), gl.int64, LAYOUT)
    for first in range(0, group, THREADS):
        counts += gl.where(first + lanes < group, _tiles_of(offsets, first + lanes, CONFIG), 0)
    return gl.sum(counts, 0)


@gluon.jit
def bufops_fp8_groups(
    source: Matrix,
    index: gl.tuple,
    offsets: Offsets,
    result: Matrix,
    scales: gl.tensor,
    ends: gl.tensor,
    CONFIG: gl.constexpr,
) -> None:
    """`recipe.quantized_groups`. `index` holds a pointer and its stride, or nothing.

    A block takes a few columns of one group. It goes down for their maxima, and back up, through L2, to cast.
    """
    group, across = _place(source, gl.program_id(0), CONFIG)
    rows, columns = _indices((0, across), False, CONFIG)
    bl.follow_previous_kernel()
    start, end = span_of(offsets, group)
    maxima = gl.zeros((CONFIG.columns,), gl.float32, gl.SliceLayout(0, _patches(CONFIG, False)))
    for first in range(start, end, CONFIG.rows):
        tile = _load_group(source, index, first + rows, end, columns)
        maxima = combine_max(maxima, gl.reduce(gl.abs(tile), 0, combine_max))
    own = _scales(maxima)
    gl.store(scales + group.to(gl.int64) * source.columns + columns, own, columns < source.columns)
    factors, tiles = gl.div_rn(1.0, own)[None, :], _tiles_of(offsets, group, CONFIG)
    earlier = gl.minimum(_tiles_before(offsets, group, CONFIG), result.columns // CONFIG.rows).to(gl.int32)
    gl.store(ends + group, (earlier + tiles) * CONFIG.rows, across == 0)
    for done in range(tiles):
        step = tiles - 1 - done
        tile = _load_group(source, index, start + step * CONFIG.rows + rows, end, columns) * factors
        tile = gl.convert_layout(tile, _patches(CONFIG, True), assert_trivial=True)
        places, lines = _indices((earlier + step, across), True, CONFIG)
        pointers, exists = _address(result, lines[None, :], places[:, None], ALIGNMENT)
        gl.store(pointers, tile.to(result.pointer.dtype.element_ty), exists)
