"""The tilings on offer, and a cost model that ranks them for a problem."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from ...epilogue.fp8 import Fp8
from ...runtime.views import ceil_div
from ..fp8.config import GENERAL_PROMOTING_TILINGS, PROMOTING_TILINGS
from ..hopper import processors
from .config import Config, Tiling
from .plan import configure, schedule_for
from .problem import Problem

T = TypeVar("T")

# Sizes that change from call to call use only these, so that a few kernels serve them all.
GENERAL_TILINGS = (Tiling(128, 128, 64, pingpong=True), Tiling(64, 128, 64, pingpong=True))
WIDEST_ROWS = Tiling(64, 256, 64, pingpong=True)  # and this, where a reduction needs 256 columns in one tile
TILINGS = (
    *GENERAL_TILINGS,
    WIDEST_ROWS,
    Tiling(192, 128, 64, pingpong=True),
    Tiling(128, 256, 64, pingpong=False),
    Tiling(192, 128, 64, pingpong=False, panels=2),
    Tiling(320, 128, 64, pingpong=False),  # a little slower, but fills last waves that the others leave half empty
    Tiling(128, 64, 64, pingpong=False),
    Tiling(64, 128, 128, pingpong=True),
    Tiling(64, 64, 128, pingpong=True),
)

# The model counts a multiprocessor's clock cycles. It only has to order candidates roughly.
_FLOPS_PER_CYCLE = 4096  # with 16-bit operands
_L2_BYTES_PER_CYCLE = 60
_PARTIAL_BYTES_PER_CYCLE = 6  # written, then read
_FINISHING_KERNEL_CYCLES = 5000
_BARRIER_CYCLES = 120  # of a step, which the short MMAs of the smallest tiles do not hide
_INPUT_CHUNK_CYCLES = 550  # an epilogue's wait for each chunk of full-size inputs that its ring did not hold yet
_LOAD_LATENCY_CYCLES = 1400
_MAX_SLICES = 32

_MARGIN, _MARGIN_CYCLES = 1.06, 6000  # how far the model can be off
_LAUNCH_BOUND_CYCLES = 12000  # outside a CUDA graph, timing a shorter kernel shows only the cost of its launch


@dataclass(frozen=True)
class Choice:
    """With no tiling: ATen's matmul, then the epilogue as a kernel of its own."""

    tiling: Tiling | None
    sliced: bool = False  # cut the tiles of the last wave along K

    def __str__(self) -> str:
        if self.tiling is None:
            return "cuBLAS, then the epilogue"
        return f"{self.tiling}, split-K" if self.sliced else str(self.tiling)


def tilings_for(span: int, dynamic: bool, fp8: Fp8 | None = None) -> tuple[Tiling, ...]:
    if fp8 and fp8.interval:
        return GENERAL_PROMOTING_TILINGS if dynamic else PROMOTING_TILINGS
    if fp8:
        return tuple(map(for_fp8, tilings_for(span, dynamic)))
    general = GENERAL_TILINGS if span < WIDEST_ROWS.columns else (WIDEST_ROWS,)
    return general if dynamic else TILINGS


def for_fp8(tiling: Tiling) -> Tiling:
    """With steps of as many bytes, which take as long."""
    return replace(tiling, depth=2 * tiling.depth, itemsize=1)


def ranked(problem: Problem, dynamic: bool) -> list[tuple[float, Choice]]:
    """Every tiling that fits in shared memory, whole or sliced as suits it, with its cycles, fastest first."""
    estimates, blocks = [], processors(problem.device)
    for tiling in tilings_for(problem.spec.span, dynamic, problem.spec.fp8):
        if config := configure(problem, tiling):
            whole, sliced = (cycles(problem, config, blocks, slices) for slices in (1, best_slices(problem, config)))
            estimates.append((sliced, Choice(tiling, True)) if sliced < 0.97 * whole else (whole, Choice(tiling)))
    return sorted(estimates, key=lambda estimate: estimate[0])


def shortlist(estimates: Sequence[tuple[float, T]], count: int) -> list[T]:
    """Of choices with their cycles, fastest first, at most `count` that could turn out the fastest."""
    count = 1 if estimates and estimates[0][0] < _LAUNCH_BOUND_CYCLES else count
    return [choice for cycles, choice in estimates[:count] if cycles <= _MARGIN * estimates[0][0] + _MARGIN_CYCLES]


def best_slices(problem: Problem, config: Config) -> int:
    """The best number of slices above 1, or 1 if there is nothing to cut."""
    whole, blocks = schedule_for(problem, config), processors(problem.device)
    if not problem.spec.is_elementwise or config.tiling.panels > 1 or whole.units % blocks == 0:
        return 1
    options = range(2, min(_MAX_SLICES, whole.steps // 2) + 1)
    return min(options, key=lambda slices: cycles(problem, config, blocks, slices), default=1)


def cycles(problem: Problem, config: Config, blocks: int, slices: int) -> float:
    tiling, schedule = config.tiling, schedule_for(problem, config, slices)
    area = tiling.rows * tiling.all_columns
    multiply, load = tiling.itemsize * area * tiling.depth / _FLOPS_PER_CYCLE, tiling.step_bytes / _L2_BYTES_PER_CYCLE
    # The shorter of the two still costs power, which the GPU takes out of its clock rate.
    step = (max(multiply, load) + 0.1 * min(multiply, load)) + _BARRIER_CYCLES * (area <= 64 * 128)
    step *= (
        1.1 if (config.stages - 1) * multiply < _LOAD_LATENCY_CYCLES else 1
    )  # too shallow a ring shows the loads' latency
    step *= 1.03 if len({each.bands for each in config.by_consumer}) > 1 else 1  # one consumer waits for the other
    instructions = (problem.spec.instructions + 2) * area / config.n_segments / 128
    late_chunks = max(0, config.chunks * config.bands - config.input_stages) if config.streamed_inputs else 0
    epilogue = 600 + instructions + _INPUT_CHUNK_CYCLES * late_chunks
    main_loop = schedule.steps * step
    waves = ceil_div(schedule.whole_tiles, blocks)
    if tiling.pingpong:
        total = waves * max(main_loop, (main_loop + epilogue) / 2, instructions) + 1.5 * epilogue
    else:
        total = waves * (main_loop + epilogue - min(epilogue, config.stagger * multiply) / 3)
    if schedule.sliced_tiles:
        slices_a_block = (schedule.units - schedule.whole_tiles) / blocks
        total += math.ceil(slices_a_block) * schedule.slice_steps * step + _FINISHING_KERNEL_CYCLES
        total += slices_a_block * 4 * area / _PARTIAL_BYTES_PER_CYCLE
    return total
