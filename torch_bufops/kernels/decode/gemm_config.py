"""The compile-time side of the matmul for few rows."""

from dataclasses import dataclass
from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...runtime.views import round_up
from ..access import Access
from ..hopper import BAND_ROWS

LAUNCH_REGISTERS = 128  # half of a multiprocessor's, so that the next kernel's block fits beside this one
BARRIER_BYTES = 1024
MAX_STAGES = 12
MIN_ROW_STAGES = 3  # rows come from L2, which takes a shallower ring than memory does
_THREAD_BITS = 7


@dataclass(frozen=True)
class Config:
    rows: int  # a power of two; times `slices`, from 8 to 128
    width: int  # columns of a tile, in each N segment
    depth: int  # of one K step
    slices: int  # of K, that a narrow tile multiplies side by side to fill the tensor cores' 64 rows
    shared_bytes: int  # that the block may take
    n_segments: int
    b_transposed: bool  # stored as [N, K]
    normalizes: bool
    centers: bool
    norm_rows: Access | None  # of the left operand, if the norm's statistics come first
    vector_bytes: int  # of the norm's gain and bias, for each element of K
    pair_distances: tuple[int, ...]  # between the columns that the epilogue pairs
    inputs: tuple[Access, ...]
    outputs: tuple[Access, ...]
    row_itemsize: int
    weight_itemsize: int
    shares_tiles: bool = True  # among blocks; the code for that is a third of the kernel

    registers = (216, 40)  # of the consumer's threads and the loaders'
    whole_spans = False

    @property
    def defers_norm(self) -> bool:
        return self.normalizes and not self.norm_rows

    @property
    def tile(self) -> tuple[int, int]:
        return self.rows, self.width

    @property
    def run(self) -> int:
        """Neighbouring columns that one product gives."""
        return BAND_ROWS // self.slices if self.slices > 1 else self.width

    @property
    def runs(self) -> int:
        """Two where the epilogue pairs columns that lie further apart: one run in each half of the tile."""
        return 1 if self.run == self.width else 2

    @property
    def parts(self) -> int:
        """Of a tile, each with runs of its own. The schedule counts them as tiles."""
        return self.width // (self.runs * self.run)

    @property
    def products(self) -> int:
        return self.n_segments * self.runs

    @property
    def a_block(self) -> tuple[int, int]:
        return self.rows * self.slices, self.depth

    @property
    def b_block(self) -> tuple[int, int]:
        return (self.run * self.slices, self.depth) if self.b_transposed else (self.depth, self.width)

    @property
    def weight_stack(self) -> tuple[int, int, int]:
        return self.stages, *self.b_block

    @property
    def step_bytes(self) -> int:
        """Of weights."""
        return self.weight_itemsize * self.products * self.run * self.slices * self.depth

    @property
    def stages(self) -> int:
        return min(MAX_STAGES, (self._ring_bytes - MIN_ROW_STAGES * self._row_bytes) // self.step_bytes)

    @property
    def row_stages(self) -> int:
        return min(MAX_STAGES, (self._ring_bytes - self.stages * self.step_bytes) // self._row_bytes)

    @property
    def counter_offset(self) -> int:
        """A partial result holds the sums, each row's squares, and a counter."""
        return round_up(self.rows * (self.n_segments * self.width + 1), 8)

    @property
    def partial_floats(self) -> int:
        return self.counter_offset + 8  # the counter has a sector of its own

    @property
    def loads_in_flight(self) -> int:
        """Partial results that are read at once, within about 64 registers."""
        return max(1, min(8, 64 // (self.n_segments * self._elements)))

    @property
    def prefetches_inputs(self) -> bool:
        """Whether the epilogue's inputs fit in registers through the main loop, which then hides their latency."""
        return self._elements * sum(each.has_columns for each in self.inputs) <= 64

    @property
    def _elements(self) -> int:
        """Of a tile, in each thread."""
        return max(1, self.rows * self.width >> _THREAD_BITS)

    @property
    def _row_bytes(self) -> int:
        return self.depth * self.slices * (self.row_itemsize * self.rows + self.vector_bytes)

    @property
    def _ring_bytes(self) -> int:
        """Triton changes a tile's layout through scratch memory."""
        return self.shared_bytes - BARRIER_BYTES - 4 * self.rows * self.width


@gluon.constexpr_function
def tile_layout(constants: Any) -> gl.DistributedLinearLayout:
    """The epilogue's. A thread holds both columns of a pair, and then as many neighbouring ones as it has room for."""
    config = constants.source
    columns = [[0, 1 << bit] for bit in range(config.width.bit_length() - 1)]
    rows = [[1 << bit, 0] for bit in range(config.rows.bit_length() - 1)]
    paired = [[0, distance] for distance in config.pair_distances]
    others = [basis for basis in (*columns[:3], *reversed(rows), *columns[3:]) if basis not in paired]
    registers = sorted([*paired, *others][: max(len(paired), len(columns) + len(rows) - _THREAD_BITS)])
    threads = [basis for basis in (*columns, *rows) if basis not in registers] + [[0, 0]] * _THREAD_BITS
    return gl.DistributedLinearLayout(registers, threads[:5], threads[5:_THREAD_BITS], [], [config.rows, config.width])
