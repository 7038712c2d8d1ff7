"""The compile-time side of a GEMM kernel: its tiling, how it reaches each tensor, and its shared memory."""

from dataclasses import dataclass, replace
from functools import cached_property

from ...toolchain.capacity import SHARED_BYTES
from ..access import Access
from ..hopper import BAND_ROWS, INSTRUCTION_BYTES, INSTRUCTION_CACHE_BYTES

BARRIER_BYTES = 1024  # barriers, the roles' arguments, and padding
MAX_STAGES = 8
_NARROW_EPILOGUES = ((32, 3, 2), (32, 2, 2), (32, 2, 1), (32, 1, 1))  # chunk, input stages and output stages


@dataclass(frozen=True)
class Tiling:
    """With `pingpong` two consumers take turns on tiles of their own; otherwise they share each tile by rows."""

    rows: int
    columns: int  # over all N segments
    depth: int  # of one K step
    pingpong: bool
    consumers: int = 2

    @property
    def consumers_of_a_tile(self) -> int:
        return 1 if self.pingpong else self.consumers

    def __str__(self) -> str:
        return f"{'pingpong' if self.pingpong else 'cooperative'} {self.rows}x{self.columns}x{self.depth}"


@dataclass(frozen=True)
class Config:
    tiling: Tiling
    n_segments: int
    a_transposed: bool  # stored as [K, M]
    b_transposed: bool  # stored as [N, K]
    inputs: tuple[Access, ...]
    outputs: tuple[Access, ...]
    span: int = 0  # of row reductions and pairs, which a chunk must equal
    whole_spans: bool = False  # no span hangs over the last column
    chunk: int = 64  # the epilogue works on one band by this many columns at a time
    laps: int = 1  # a loop of this many steps takes the chunks, where unrolling them all would outgrow the cache
    input_stages: int = 2
    output_stages: int = 2
    strip_elements: int = 1024  # few, so that many blocks add up a tile's slices

    @property
    def width(self) -> int:
        """Columns of a tile in one N segment."""
        return self.tiling.columns // self.n_segments

    @property
    def bands(self) -> int:
        """Accumulators of one consumer."""
        return self.tiling.rows // BAND_ROWS // self.tiling.consumers_of_a_tile

    @property
    def chunks(self) -> int:
        return self.width // self.chunk

    @property
    def prefetched_chunks(self) -> int:
        """Whose column vectors are loaded ahead of the main loop."""
        return 0 if self.laps > 1 else 1 if self.crowded else self.chunks

    @property
    def prefetched_rows(self) -> tuple[bool, ...]:
        """For each input, whether it holds one value for each row and is loaded ahead of the main loop too."""
        return tuple(each.has_rows and not (each.has_columns or self.crowded) for each in self.inputs)

    @property
    def a_block(self) -> tuple[int, int]:
        return (self.tiling.depth, BAND_ROWS) if self.a_transposed else (BAND_ROWS, self.tiling.depth)

    @property
    def b_block(self) -> tuple[int, int]:
        return (self.width, self.tiling.depth) if self.b_transposed else (self.tiling.depth, self.width)

    @property
    def b_tile(self) -> tuple[int, int]:
        """The blocks of all N segments side by side, so that one wide MMA serves them."""
        shape = (self.tiling.columns, self.tiling.depth)
        return shape if self.b_transposed else (shape[1], shape[0])

    @property
    def strip(self) -> tuple[int, int]:
        """The part of a tile that one block of a finishing kernel takes."""
        return self.strip_elements // self.width, self.width

    @property
    def input_places(self) -> tuple[int, ...]:
        return _places(self.inputs)

    @property
    def output_places(self) -> tuple[int, ...]:
        return _places(self.outputs)

    @property
    def streamed_inputs(self) -> int:
        return sum(access.by_tma for access in self.inputs)

    @property
    def streamed_outputs(self) -> int:
        return sum(access.by_tma for access in self.outputs)

    @property
    def crowded(self) -> bool:
        """Whether the accumulators take more than 128 of a consumer thread's registers."""
        return self.bands * self.tiling.columns > 256

    @property
    def scattered(self) -> bool:
        """Whether an output is stored an element at a time, which takes an address for each row."""
        return any(not (access.by_tma or access.vectorized or access.grouped) for access in self.outputs)

    @property
    def defers_groups(self) -> bool:
        """Whether reductions wait in registers for a lap's last chunk, where their stores hold up no TMA copy."""
        return not (self.scattered and self.inputs)  # beside both they would spill

    @property
    def registers(self) -> tuple[int, int]:
        """For a consumer's and a producer's threads. Three warpgroups share 504."""
        return (240, 24) if self.crowded or self.span or self.laps > 1 else (232, 40)

    @cached_property
    def stages(self) -> int:
        """The operand ring takes the shared memory that the epilogue leaves."""
        streamed = self.input_stages * sum(access.itemsize for access in self.inputs if access.by_tma)
        staged = self.output_stages * sum(access.itemsize for access in self.outputs if access.by_tma)
        # Triton changes the layout of a pointer store through scratch memory.
        scratch = max((access.itemsize for access in self.outputs if not (access.by_tma or access.grouped)), default=0)
        epilogue = 2 * BAND_ROWS * self.chunk * (streamed + staged + scratch)
        stage = 2 * (self.tiling.rows + self.tiling.columns) * self.tiling.depth
        return min(MAX_STAGES, (SHARED_BYTES - BARRIER_BYTES - epilogue) // stage)

    def fitted(self, instructions: float) -> "Config | None":
        """This configuration with the roomiest epilogue that leaves the operand ring deep enough, if any does.

        `instructions` is what the epilogue's program takes for each element.
        """
        if self.width < max(self.span, 64 * (self.n_segments > 1)):
            return None  # a span must lie within a tile, and segments must not share a swizzled row
        laps = self._laps_for(instructions + 10 * self.scattered)
        if self.crowded and (self.span or self.scattered or laps > 1):
            return None  # beside so many accumulators a whole span spills, as do an address for each row and a loop
        tight = self.crowded or (laps > 1 and self.streamed_inputs < len(self.inputs))
        options = [
            replace(self, chunk=self.span or chunk, input_stages=input_stages, output_stages=output_stages)
            for chunk, input_stages, output_stages in ((32 if tight else 64, 2, 2), *_NARROW_EPILOGUES)
        ]
        chosen = next((option for wanted in (5, 4, 3, 2) for option in options if option.stages >= wanted), None)
        return chosen and replace(chosen, laps=min(laps, chosen.chunks))

    def _laps_for(self, instructions: float) -> int:
        """Each consumer has its own copy of the epilogue. Kernels of 140 to 220 KB ran at half speed or less."""
        moves, elements = self.streamed_inputs + self.streamed_outputs, self.bands * self.width // 2
        unrolled = 2 * INSTRUCTION_BYTES * (instructions + moves) * elements
        # The main loop takes about 24 KB, and a loop over chunks 20 KB more.
        sizes = {laps: unrolled / laps + (44 if laps > 1 else 24) * 1024 for laps in (1, 2, 4)}
        return next((laps for laps, size in sizes.items() if size <= 0.94 * INSTRUCTION_CACHE_BYTES), 8)


def _places(accesses: tuple[Access, ...]) -> tuple[int, ...]:
    """Where each tensor stands among those that are reached the same way."""
    routes = [access.by_tma for access in accesses]
    return tuple(routes[:index].count(route) for index, route in enumerate(routes))
