"""The compile-time side of a GEMM kernel: its tiling, how it reaches each tensor, and its shared memory."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from ...runtime.views import ceil_div, round_up
from ...toolchain.capacity import SHARED_BYTES
from ...toolchain.drift import SPILLS_SOONER
from ..access import Access
from ..hopper import BAND_ROWS, INSTRUCTION_BYTES, INSTRUCTION_CACHE_BYTES

C = TypeVar("C", bound="Config")

BARRIER_BYTES = 1024  # barriers, the roles' arguments, and padding
CONSUMERS = 2
MAX_STAGES, MAX_OUTPUT_STAGES, MAX_STAGGER = 8, 4, 3


@dataclass(frozen=True)
class Tiling:
    """With `pingpong` the consumers alternate, on tiles of their own.

    Otherwise they cooperate: they divide each tile by rows or, where it has two panels, take a panel each.
    """

    rows: int
    columns: int  # of one panel, over all N segments
    depth: int  # of one K step
    pingpong: bool
    panels: int = 1  # side by side
    itemsize: int = 2  # of the operands

    @property
    def all_columns(self) -> int:
        return self.columns * self.panels

    @property
    def step_bytes(self) -> int:
        return self.itemsize * (self.rows + self.all_columns) * self.depth

    def __str__(self) -> str:
        return f"{'pingpong' if self.pingpong else 'cooperative'} {self.rows}x{self.all_columns}x{self.depth}"


@dataclass(frozen=True)
class Config:
    tiling: Tiling
    n_segments: int
    a_transposed: bool  # stored as [K, M]
    b_transposed: bool  # stored as [N, K]
    inputs: tuple[Access, ...]
    outputs: tuple[Access, ...]
    span: int = 0  # of row reductions and pairs, which a chunk must equal unless there are two passes
    whole_spans: bool = False  # no span hangs over the last column
    chunk: int = 64  # the epilogue works on one band by this many columns at a time
    laps: int = 1  # a loop of this many steps takes the chunks, where unrolling them all would outgrow the cache
    input_stages: int = 2
    output_stages: int = 2
    strip_elements: int = 1024  # few, so that many blocks add up a tile's slices
    two_passes: bool = False  # the first reduces each span, and the second takes narrower chunks
    consumer: int = 0  # whose view of the kernel this is

    @property
    def width(self) -> int:
        """Columns of a panel in one N segment."""
        return self.tiling.columns // self.n_segments

    @property
    def by_consumer(self) -> tuple["Config", ...]:
        return tuple(replace(self, consumer=index) for index in range(CONSUMERS))

    @property
    def panel(self) -> int:
        return self.consumer % self.tiling.panels

    @property
    def first_band(self) -> int:
        return self._own_bands.start

    @property
    def bands(self) -> int:
        """Accumulators of this consumer."""
        return len(self._own_bands)

    @property
    def stagger(self) -> int:
        """K steps by which the second cooperative consumer ends a tile after the first.

        Each one's epilogue then overlaps that many of the other's steps. The steps of a small tile are too short.
        """
        is_large = self.tiling.rows * self.tiling.all_columns >= 128 * 256
        return min(MAX_STAGGER, self.stages - 1) if is_large and not self.tiling.pingpong else 0

    @property
    def chunks(self) -> int:
        return self.width // self.chunk

    @property
    def prefetched_chunks(self) -> int:
        """Whose column vectors are loaded ahead of the main loop."""
        return 0 if self.laps > 1 or not self.vectors_ahead else 1 if self.crowded or self.two_passes else self.chunks

    @property
    def vectors_ahead(self) -> int:
        """By how many chunks the other column vectors are loaded early. Beside a scattered span they may spill."""
        return 0 if SPILLS_SOONER and self.scattered and self.span else 1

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
    def splits_k(self) -> bool:
        """Whether a unit of work can be a slice of a tile."""
        return True

    @property
    def promoted_steps(self) -> int:
        """K steps after which the tensor cores' sum is added to one in fp32. With 0 they sum all of K."""
        return 0

    def steps_for(self, depth: int) -> int:
        """A last group of promoted steps is filled up with steps of zeros."""
        return round_up(ceil_div(depth, self.tiling.depth), self.promoted_steps or 1)

    @property
    def loader_warps(self) -> int:
        return 1

    @property
    def registers(self) -> tuple[int, int]:
        """For a consumer's and a producer's threads. Three warpgroups share 504."""
        return (240, 24) if self.crowded or self.span or self.laps > 1 else (232, 40)

    @property
    def spill_limit(self) -> int:
        """Bytes. Beside a head's norm and RoPE's tables, a few addresses wait on the stack, outside the main loop."""
        is_tight = self.span >= 128 and any(each.is_table for each in self.inputs)
        return (384 if SPILLS_SOONER else 128) if is_tight else 0

    @property
    def input_registers(self) -> int:
        """For the producers of streamed inputs, which share the loader's warpgroup."""
        return self.registers[1]

    @cached_property
    def stages(self) -> int:
        """The operand ring takes the shared memory that the epilogue leaves."""
        streamed = self.input_stages * sum(access.itemsize for access in self.inputs if access.by_tma)
        staged = self.output_stages * sum(access.itemsize for access in self.outputs if access.by_tma)
        # Triton changes the layout of a pointer store through scratch memory.
        scratch = max((access.itemsize for access in self.outputs if not (access.by_tma or access.grouped)), default=0)
        epilogue = CONSUMERS * BAND_ROWS * self.chunk * (streamed + staged + scratch)
        return min(MAX_STAGES, (SHARED_BYTES - BARRIER_BYTES - epilogue) // self.tiling.step_bytes)

    def fitted(self: C, instructions: float) -> C | None:
        """This configuration with the roomiest epilogue that leaves the operand ring deep enough, if any does.

        `instructions` is what the epilogue's program takes for each element.
        """
        if self.width < max(self.span, 64 * (self.n_segments > 1)):
            return None  # a span must lie within a tile, and segments must not share a swizzled row
        laps = self._laps_for(instructions + 10 * self.scattered)
        if self.two_passes and laps > 1:
            return Config.fitted(replace(self, two_passes=False), instructions)  # a subclass has done its part
        if self.crowded and (self.span or self.scattered or laps > 1):
            return None  # beside so many accumulators a whole span spills, as do an address for each row and a loop
        narrowest = 32 if self.two_passes else self.span
        tight = self.crowded or (laps > 1 and self.streamed_inputs < len(self.inputs))
        first = (32 if tight else 64, 2, 2)
        options = (
            replace(self, chunk=narrowest or chunk, input_stages=input_stages, output_stages=output_stages)
            for chunk, input_stages, output_stages in (first, (32, 3, 2), (32, 2, 2), (32, 2, 1), (32, 1, 1))
        )
        # A second output stage is worth more than a fifth operand stage: without it, each chunk waits for a copy.
        chosen = max(options, key=lambda each: (min(each.stages, 4), each.output_stages, min(each.stages, 5)))
        if chosen.stages < 2:
            return None
        # Output stages take what is left, unless Triton may need it as scratch memory.
        most = MAX_OUTPUT_STAGES if self.streamed_outputs == len(self.outputs) else chosen.output_stages
        deeper = (replace(chosen, output_stages=count) for count in range(most, 0, -1))
        return replace(next(each for each in deeper if each.stages >= chosen.stages), laps=min(laps, chosen.chunks))

    @property
    def _own_bands(self) -> range:
        """Where the consumers divide an odd number of bands, the first has one more."""
        bands = self.tiling.rows // BAND_ROWS
        if self.tiling.pingpong or self.tiling.panels > 1:
            return range(bands)
        return range(*(ceil_div(index * bands, CONSUMERS) for index in (self.consumer, self.consumer + 1)))

    def _laps_for(self, instructions: float) -> int:
        """Each consumer has its own copy of the epilogue. Kernels of 140 to 220 KB ran at half speed or less."""
        moves, elements = self.streamed_inputs + self.streamed_outputs, self.bands * self.width // 2
        unrolled = CONSUMERS * INSTRUCTION_BYTES * (instructions + moves) * elements
        # The main loop takes about 24 KB, and a loop over chunks 20 KB more.
        sizes = {laps: unrolled / laps + (44 if laps > 1 else 24) * 1024 for laps in (1, 2, 4)}
        return next((laps for laps, size in sizes.items() if size <= 0.94 * INSTRUCTION_CACHE_BYTES), 8)


def _places(accesses: tuple[Access, ...]) -> tuple[int, ...]:
    """Where each tensor stands among those that are reached the same way."""
    routes = [access.by_tma for access in accesses]
    return tuple(routes[:index].count(route) for index, route in enumerate(routes))
