"""Turn a problem and a choice of tiling into launches."""

import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from ...runtime.launch import Launch, Pointer, Tiles
from ...runtime.plan import Plan, Stage
from ...runtime.views import View, ceil_div, round_up
from ..access import Passed, Reached
from ..fp8.config import Fp8Config
from ..fp8.factors import leading_factors
from ..fp8.mainloop import BlockScales
from ..hopper import BAND_ROWS, processors, reusable_cache_bytes
from .config import C, Config, Tiling
from .dense import Arguments
from .loader import KSegment
from .problem import Problem
from .scheduler import Schedule
from .source import module_of
from .store import Routes

SQUARE_WAVE_ROWS = 1536  # a wave of large tiles is about square at this height, and so reads the least


class Staging:
    """Gives matrices as TMA sees them. One that it cannot address is first copied with padded rows, by a stage."""

    def __init__(self, first_source: int) -> None:
        self.stages: list[Stage] = []
        self._first_source = first_source

    @property
    def next_source(self) -> int:
        return self._first_source + len(self.stages)

    def addressable(self, view: View) -> View:
        return view.for_tma() or self._stage(view.without_broadcast_batch())

    def oriented(self, views: Sequence[View], transposed: bool | None = None) -> tuple[bool, list[View]]:
        """Whether the matrices lie transposed, or are made to, and each as it lies."""
        transposed = lies_transposed(views[0]) if transposed is None else transposed
        return transposed, [self.addressable(view.transposed() if transposed else view) for view in views]

    def _stage(self, view: View) -> View:
        padded = View.dense(self.next_source, view.dtype, view.shape, row_multiple=64)
        self.stages.append(lambda tensors: padded.allocate(tensors[0].device).copy_(view.tensor(tensors)))
        return padded


class Operands(Staging):
    """The matmul's operands as TMA sees them."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(len(problem.views))
        a_layout, b_layout = (False, True) if problem.spec.fp8 else (None, None)  # FP8 needs K innermost
        self.a_transposed, self.a = self.oriented(problem.a, a_layout)
        self.b_transposed, self.b = self.oriented(problem.b, b_layout)


def lies_transposed(matrix: View) -> bool:
    return not matrix.for_tma() and (bool(matrix.transposed().for_tma()) or matrix.strides[-2] == 1)


def configure(problem: Problem, tiling: Tiling) -> Config | None:
    """None if the epilogue leaves this tiling too little shared memory."""
    two_passes = _takes_two_passes(problem)
    if fp8 := problem.spec.fp8:
        factors = leading_factors(problem.spec)
        return fitted_config(Fp8Config, problem, tiling, False, True, two_passes=two_passes, fp8=fp8, factors=factors)
    operands = Operands(problem)
    layouts = operands.a_transposed, operands.b_transposed
    return fitted_config(Config, problem, tiling, *layouts, two_passes=two_passes)


def _takes_two_passes(problem: Problem) -> bool:
    """A whole span of tables would not fit in registers. Only pointers can be read in both passes."""
    spec, inputs = problem.spec, [each.access for each in problem.inputs]
    can_be_cut = spec.n_segments == 1 and spec.pair_distance <= 16 and not any(each.grouped for each in problem.outputs)
    return (
        can_be_cut
        and spec.span >= 128
        and any(each.is_table for each in inputs)
        and not any(each.by_tma for each in inputs)
    )


def fitted_config(
    kind: type[C], problem: Problem, tiling: Tiling, a_transposed: bool, b_transposed: bool, **more: Any
) -> C | None:
    inputs, outputs = (tuple(each.access for each in side) for side in (problem.inputs, problem.outputs))
    spec = problem.spec
    whole_spans = bool(spec.span) and problem.columns % spec.span == 0
    config = kind(tiling, spec.n_segments, a_transposed, b_transposed, inputs, outputs, spec.span, whole_spans, **more)
    return config.fitted(spec.instructions)


def schedule_for(problem: Problem, config: Config, slices: int = 1) -> Schedule:
    """With `slices` above 1, each tile of the last, partly filled wave is cut along K into at most that many."""
    tile_rows, tile_columns = (
        ceil_div(problem.rows, config.tiling.rows),
        ceil_div(problem.columns, config.width * config.tiling.panels),
    )
    tiles = problem.batches * tile_rows * tile_columns
    steps = sum(map(config.steps_for, problem.depths))
    slice_steps = round_up(max(1, ceil_div(steps, slices)), config.promoted_steps or 1)
    sliced = tiles % processors(problem.device) if slice_steps < steps else 0
    units = tiles - sliced + sliced * ceil_div(steps, slice_steps)
    group = _group_height(problem, config.tiling, tile_columns)
    return Schedule(
        problem.rows, problem.columns, tile_rows, tile_columns, group, steps, tiles - sliced, sliced, slice_steps, units
    )


def _group_height(problem: Problem, tiling: Tiling, tile_columns: int) -> int:
    """The rasterization: how many rows of tiles a wave goes down before it moves to the next column."""
    kept_bytes, row_bytes = reusable_cache_bytes(problem.device), max(1, tiling.itemsize * sum(problem.depths))
    b_bytes = row_bytes * problem.columns * problem.spec.n_segments
    flat = 4 if tiling.all_columns >= tiling.rows else 1  # neighbouring blocks then share the larger operand tile
    if b_bytes <= kept_bytes or tile_columns <= 4:
        return flat  # b stays in L2, or a wave spans it anyway
    if not tiling.pingpong:
        return SQUARE_WAVE_ROWS // tiling.rows
    if tiling.rows <= 128 and b_bytes <= 4 * kept_bytes:
        return flat  # small tiles are bound by L2's bandwidth, which a flat wave spares, and not by the memory's
    # Ping-pong blocks drift apart, so they share a group's rows of a only if those stay in L2.
    return max(4, min(kept_bytes // row_bytes, 2048) // tiling.rows)


def fused_plan(problem: Problem, config: Config, slices: int = 1) -> Plan:
    module, operands, schedule = module_of(problem.spec), Operands(problem), schedule_for(problem, config, slices)
    count, tiling = problem.spec.n_segments, config.tiling
    k_segments = tuple(
        KSegment(
            Tiles(a, config.a_block),
            tuple(Tiles(b, config.b_block) for b in operands.b[index * count :][:count]),
            config.steps_for(depth),
        )
        for index, (a, depth) in enumerate(zip(operands.a, problem.depths, strict=True))
    )
    partial_sums = (schedule.units - schedule.whole_tiles) * tiling.rows * tiling.columns
    partials = Pointer(View.dense(len(problem.views) + len(operands.stages), torch.float32, (partial_sums,)), True)
    inputs, outputs = (by_route(side, (BAND_ROWS, config.chunk)) for side in (problem.inputs, problem.outputs))
    blocks = min(schedule.units, processors(problem.device))
    if not schedule.sliced_tiles:
        blocks = ceil_div(
            schedule.units, ceil_div(schedule.units, blocks)
        )  # the same number of waves, all of them full
    grid = (blocks, 1, 1)
    scales = tuple(BlockScales(Pointer(each, False), *each.shape, *each.strides) for each in problem.block_scales)
    arguments = Arguments(k_segments, inputs, outputs, partials, schedule, scales, line_scales(problem, config))
    settings = {"spill_limit": config.spill_limit, "cluster": _cluster(tiling, blocks)}
    launches = [Launch(module.main_kernel, grid, (arguments,), config, **settings)]
    if schedule.sliced_tiles:
        grid = (schedule.sliced_tiles, tiling.rows // config.strip[0], 1)
        launches.append(Launch(module.slices_kernel, grid, (partials, *_by_pointer(problem), schedule), config))
    return Plan(tuple(launches), tuple(operands.stages), 4 * partial_sums)


def line_scales(problem: Problem, config: Config) -> tuple[Any, ...]:
    """For each N segment, the inputs that the main loop applies."""
    factors = config.factors if isinstance(config, Fp8Config) else ()
    return tuple(tuple(problem.inputs[index].by_pointer() for index in each) for each in factors)


def _cluster(tiling: Tiling, blocks: int) -> int:
    """Small tiles are bound by L2's bandwidth. Two blocks that share an operand tile read it faster side by side."""
    return 2 if tiling.rows * tiling.all_columns <= 64 * 128 and blocks % 2 == 0 else 1


def library_plan(problem: Problem) -> Plan:
    """ATen's matmul in fp32, then the epilogue as a kernel of its own. With K = 0, that kernel alone."""
    shape, count = (*problem.a[0].shape[:-1], problem.columns), problem.spec.n_segments
    products = [
        Reached(View.dense(len(problem.views) + j, torch.float32, shape), "bmn"[-len(shape) :]) for j in range(count)
    ]
    inputs, outputs = (
        tuple(each.access for each in side) for side in ((*problem.inputs, products[0]), problem.outputs)
    )
    # A light epilogue needs several loads in flight to fill the memory bus; a heavy one would spill with them.
    tiling = Tiling(32 if len(problem.spec.program) <= 32 else 8, 128 * count, 1, pingpong=False)
    config = Config(tiling, count, False, False, inputs, outputs, strip_elements=tiling.rows * 128)
    schedule, segments = schedule_for(problem, config), range(count if any(problem.depths) else 0)
    arguments = (tuple(products[j].by_pointer() for j in segments), *_by_pointer(problem), schedule)
    kernel, grid = module_of(problem.spec).epilogue_kernel, (schedule.units, 1, 1)
    # With K = 0 no other plan exists, so this one may spill.
    epilogue = Launch(kernel, grid, arguments, config, spill_limit=0 if segments else sys.maxsize)
    return Plan((epilogue,), tuple(partial(_product, problem, j) for j in segments))


def _product(problem: Problem, segment: int, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    pairs = [(tensors[a.source], tensors[problem.b_of(index)[segment].source]) for index, a in enumerate(problem.a)]
    first, *others = (_fp32_matmul(a, b) for a, b in pairs)
    return sum(others, first).contiguous()


def _fp32_matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    if not a.is_cuda:
        return a.float() @ b.float()  # ATen has out_dtype only for GPUs
    return (torch.bmm if a.dim() == 3 else torch.mm)(a, b, out_dtype=torch.float32)


def by_route(side: Sequence[Reached | Passed], block: tuple[int, int]) -> Routes:
    descriptors = tuple(Tiles(each.tma_view, block) for each in side if each.tma_view)
    return Routes(descriptors, tuple(each.by_pointer() for each in side if not each.tma_view))


def _by_pointer(problem: Problem) -> list[Any]:
    return [tuple(each.by_pointer() for each in side) for side in (problem.inputs, problem.outputs)]
