"""Rings whose producer gathers rows by index. Hopper's TMA cannot, so each thread copies 16 bytes at a time."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ..toolchain.drift import copy_async
from ..toolchain.frontend import builtin, emit
from .buffers import register_layout
from .bundles import like, several
from .pipelines import Ring, Slot, ring_fields
from .views import buffer, tile_of

LINE_BYTES = 128  # eight neighbouring threads copy one cache line


class Table(NamedTuple):
    """A matrix in global memory of less than 32 GiB. Its address, `columns` and `stride` are multiples of 16 bytes."""

    pointer: Any
    rows: int
    columns: int
    stride: int  # from row to row, in elements


class GatherSlot(Slot):
    """Its gathered buffers are filled by `gather` and the others by `load`. Then `commit` must follow."""

    @builtin
    def gather(self, table: Table, rows: gl.tensor, column: Any, destination: buffer) -> None:
        """Start copying `table[rows]`, from `column` on. What lies outside the table arrives as zeros."""
        dtype, shape = table.pointer.dtype.element_ty, destination.shape
        if dtype != destination.dtype or len(shape) != 2 or [int(size) for size in rows.shape] != [shape[0]]:
            raise ValueError(f"gather: {list(rows.shape)} rows of a {dtype} table do not fill {destination}")
        if destination.kind.bytes_of(shape[1]) < LINE_BYTES:
            raise ValueError(f"gather: the rows of {destination} are shorter than {LINE_BYTES} bytes")
        layout = gather_layout(dtype)
        rows = emit(gl.convert_layout, rows, layout)
        pointers, mask = emit(_sources, table, rows, column, shape[1], layout.parent)
        emit(copy_async, tile_of(destination), pointers, mask, cache_modifier=".cg")

    @builtin
    def commit(self) -> None:
        """Each thread arrives on the slot's barrier once its copies are done. The role itself goes on at once."""
        emit(async_copy.mbarrier_arrive, self.full, increment_count=False)


class GatherRing(Ring):
    @builtin
    def acquire(self, step: Any) -> GatherSlot:
        """Wait until the slot of `step` is free, and claim it."""
        if (warps := int(emit(gl.num_warps))) != self.warps:
            raise ValueError(f"acquire: the ring is filled by a role of {self.warps} warps, and this one has {warps}")
        full, buffers = self._claim(step)
        if loaded := [part for part, is_gathered in zip(buffers, self.gathered, strict=True) if not is_gathered]:
            emit(mbarrier.expect, full, sum(part.kind.nbytes for part in loaded))
        return GatherSlot(full=full, buffers=like(self.buffers, buffers))

    @builtin
    def put(self, step: Any, values: Any) -> None:
        raise TypeError("put: a gather ring is filled through acquire; use bl.ring to fill one from registers")


@builtin
def gather_ring(buffers: Any, gathered: Any, warps: int, consumers: int = 1, alternating: bool = False) -> GatherRing:
    """A ring that a role of `warps` warps fills. `gathered` says of each buffer whether it is, or comes by TMA."""
    gathered = several(gathered)
    if len(gathered) != len(several(buffers)) or not any(gathered):
        raise ValueError(f"gather_ring: gathered is {gathered}; pass a bool for each buffer, at least one of them True")
    arrivals = 32 * warps + (not all(gathered))
    return GatherRing(**ring_fields(buffers, consumers, alternating, arrivals), gathered=gathered, warps=warps)


@builtin
def gather_layout(dtype: Any) -> Any:
    """The layout in which `gather` takes its row numbers without moving them between threads."""
    return gl.SliceLayout(1, register_layout(dtype, (1, 8 * LINE_BYTES // dtype.primitive_bitwidth)))


@gluon.jit
def _sources(
    table: Table, rows: gl.tensor, column: gl.tensor, COLUMNS: gl.constexpr, LAYOUT: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    RUN: gl.constexpr = LAYOUT.size_per_thread[1]  # elements of one copy
    # Counted in copies, a row's start takes one register, which also says whether the row exists.
    starts = gl.where((rows >= 0) & (rows < table.rows), rows.to(gl.int32) * (table.stride // RUN), -1)
    # Hidden from the compiler, or a loop would keep a 64-bit address and a mask for each row.
    starts = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [starts], gl.int32, False, 1)
    columns = column // RUN * RUN + gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))
    pointers = (table.pointer + columns)[None, :] + (starts.to(gl.int64) * RUN)[:, None]
    bounds = gl.where(columns < table.columns // RUN * RUN, 0x7FFFFFFF, 0).to(
        gl.uint32
    )  # one comparison then tests both
    return pointers, starts.to(gl.uint32)[:, None] < bounds[None, :]
