"""Reach epilogue tensors through pointers: vectors, broadcasts, and whatever TMA cannot address.

Such a tensor is passed as `(pointer, batch parts, row parts, column parts)`. A part is the `(size, stride)` of one
dimension along that axis, outermost first; an axis with no parts is broadcast. A gathered tensor is followed by
the `(pointer, stride)` of its index.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


class Extent(NamedTuple):
    """The size of a result. Any named tuple with these fields serves."""

    rows: int
    columns: int


@gluon.jit
def _offset(index: gl.tensor, parts: gl.tuple, ACCESS: gl.constexpr) -> gl.tensor:
    offset = index.to(gl.int64) * 0
    for part in gl.static_range(len(parts) - 1, -1, -1):
        size, stride = parts[part]
        if ACCESS.vectorized:
            stride = stride // 8 * 8  # changes nothing, but proves the alignment to the compiler
        offset += (index % size if part > 0 else index).to(gl.int64) * stride
        index = index // size
    return offset


@gluon.jit
def _in_runs(parts: gl.tuple) -> gl.tuple:
    """The same parts, with the innermost counted in runs of 8 elements."""
    runs = ()
    for part in gl.static_range(len(parts) - 1):
        runs += (parts[part],)
    size, stride = parts[len(parts) - 1]
    runs += ((size // 8, stride * 8),)
    return runs


@gluon.jit
def address(
    tensor: gl.tuple,
    limits: gl.tuple,
    origin: gl.tuple,
    SHAPE: gl.constexpr,
    LAYOUT: gl.constexpr,
    ACCESS: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """Pointers to a tile and their mask. Both have size 1 along an axis that the tensor lacks."""
    pointer, batch_parts, row_parts, column_parts = tensor[0], tensor[1], tensor[2], tensor[3]
    batch, row, column = origin
    pointer += _offset(batch, batch_parts, ACCESS)
    mask = True
    if ACCESS.has_rows:
        rows = row + gl.arange(0, SHAPE[0], gl.SliceLayout(1, LAYOUT))
        if ACCESS.gathered:
            rows = gl.load(tensor[4][0] + rows * tensor[4][1], rows < limits[0], -1)
        pointer += _offset(rows, row_parts, ACCESS)[:, None]
        mask &= ((rows >= 0) & (rows < row_parts[0][0]) if ACCESS.gathered else rows < limits[0])[:, None]
    if ACCESS.has_columns:
        within = gl.arange(0, SHAPE[1], gl.SliceLayout(0, LAYOUT))
        columns = column + within
        if ACCESS.contiguous:  # one address then serves a thread's whole row, which spares many registers
            pointer = pointer + column + within[None, :]
        elif ACCESS.head >= SHAPE[1]:
            pointer = pointer + _offset(column // 8, _in_runs(column_parts), ACCESS) + within[None, :]
        elif ACCESS.vectorized:
            pointer += (_offset(columns // 8, _in_runs(column_parts), ACCESS) + columns % 8)[None, :]
        else:
            pointer += _offset(columns, column_parts, ACCESS)[None, :]
        mask &= (columns < (limits[1] // 8 * 8 if ACCESS.vectorized else limits[1]))[None, :]
    return pointer, mask


@gluon.jit
def load_tile(
    tensor: gl.tuple,
    extent: Extent,
    origin: gl.tuple,
    SHAPE: gl.constexpr,
    LAYOUT: gl.constexpr,
    ACCESS: gl.constexpr,
) -> gl.tensor:
    if ACCESS.by_value:
        return tensor[0]
    elif ACCESS.applied:
        return gl.to_tensor(1.0)
    else:
        pointer, mask = address(tensor, (extent.rows, extent.columns), origin, SHAPE, LAYOUT, ACCESS)
        return gl.load(pointer, mask, 0 if ACCESS.gathered else None)


@gluon.constexpr_function
def row_major_layout(columns: int, vectorized: bool) -> gl.BlockedLayout:
    """Neighbouring threads take neighbouring columns, so that a warp's accesses coalesce."""
    vector = min(8, columns) if vectorized else 1
    lanes = min(32, columns // vector)
    return gl.BlockedLayout([1, vector], [32 // lanes, lanes], [4, 1], [1, 0])


@gluon.jit
def store_tile(
    tensor: gl.tuple, extent: Extent, origin: gl.tuple, value: gl.tensor, ACCESS: gl.constexpr, only: gl.tuple = None
) -> None:
    """With `only` as (run, n, i), just the i-th of every n runs of columns is stored."""
    batch, row, column = origin
    columns = extent.columns
    if ACCESS.halved:
        value, _ = value.reshape(value.shape[0], value.shape[1] // 2, 2).split()
        column, columns = column // 2, columns // 2
    SHAPE: gl.constexpr = value.shape
    LAYOUT: gl.constexpr = row_major_layout(SHAPE[1], ACCESS.vectorized)
    if not ACCESS.vectorized:
        # A thread then has 16 rows. Hidden from the compiler, their addresses are found anew for each chunk, not kept.
        row = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [row], gl.int32, False, 1)
    pointer, mask = address(tensor, (extent.rows, columns), (batch, row, column), SHAPE, LAYOUT, ACCESS)
    if only is not None:
        within = gl.arange(0, SHAPE[1], gl.SliceLayout(0, LAYOUT)) * (1 + ACCESS.halved)
        mask &= (within // only[0] % only[1] == only[2])[None, :]
    gl.store(pointer, gl.convert_layout(value, LAYOUT), mask)


@gluon.jit
def _flat(line: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(line.reshape(line.numel), LAYOUT)


@gluon.jit
def store_group(
    tensor: gl.tuple, extent: Extent, origin: gl.tuple, value: gl.tensor, CHUNK: gl.constexpr, ACCESS: gl.constexpr
) -> None:
    """Store the rows, or the one column, that a chunk contributes to a tensor of reductions over groups."""
    batch, row, column = origin
    rows, columns = extent.rows, extent.columns
    if ACCESS.grouped == "m":
        row, rows = row // (CHUNK[0] // value.shape[0]), gl.cdiv(rows, CHUNK[0] // value.shape[0])
    else:
        column, columns = column // CHUNK[1], gl.cdiv(columns, CHUNK[1])
    SHAPE: gl.constexpr = value.shape
    LAYOUT: gl.constexpr = value.type.layout
    pointer, mask = address(tensor, (rows, columns), (batch, row, column), SHAPE, LAYOUT, ACCESS)
    if ACCESS.grouped == "m":
        gl.store(pointer, value, mask)
    else:  # in two dimensions, Triton 3.6 would store all 16 copies that a thread holds of a row's value
        FLAT: gl.constexpr = gl.SliceLayout(1, LAYOUT)
        gl.store(_flat(pointer, FLAT), _flat(value, FLAT), _flat(mask, FLAT))


@gluon.jit
def place_of(
    extent: Extent, origin: gl.tuple, SHAPE: gl.constexpr, LAYOUT: gl.constexpr, CONFIG: gl.constexpr
) -> gl.tuple:
    """The epilogue's `place`: where a tile lies, and which of its rows and columns exist."""
    batch, row, column = origin
    rows = (row + gl.arange(0, SHAPE[0], gl.SliceLayout(1, LAYOUT)))[:, None]
    within = gl.arange(0, SHAPE[1], gl.SliceLayout(0, LAYOUT))[None, :]
    # In an accumulator, bits 1 and 2 of a column are the thread's. The rest is a constant, which needs no register.
    exists = (within & -7) < extent.columns - column - (within & 6)
    return batch, rows, column + within, rows < extent.rows, exists | CONFIG.whole_spans
