"""Turn a grouped problem and a choice into launches: one that lists the work, and the GEMM."""

from typing import Any

import torch

from ...runtime.launch import Launch, Pointer, Tiles, Wide
from ...runtime.plan import Plan
from ...runtime.views import View
from ..fp8.factors import leading_factors
from ..gemm.config import Tiling
from ..gemm.loader import KSegment
from ..gemm.plan import by_route, fitted_config, line_scales, schedule_for
from ..hopper import BAND_ROWS, processors
from . import tables
from .config import GroupedConfig, GroupedFp8Config
from .kernel import Arguments
from .loader import Gathered
from .operands import Operands
from .problem import GroupedProblem
from .scheduler import STEP_BYTES, Groups
from .source import kernel_of
from .store import MAX_STRIDE, Matrix


def configure(problem: GroupedProblem, tiling: Tiling, gathers: bool) -> GroupedConfig | None:
    """None if the tiling does not suit the problem."""
    operands = Operands(problem, gathers)
    gathers_a, gathers_b = (isinstance(side[0], Gathered) for side in (operands.a, operands.b))
    fields: dict[str, Any] = {"ragged": problem.spec.ragged, "gathers_a": gathers_a, "gathers_b": gathers_b}
    kind = GroupedFp8Config if problem.spec.fp8 else GroupedConfig
    fields |= {"fp8": problem.spec.fp8, "factors": leading_factors(problem.spec)} if problem.spec.fp8 else {}
    config = fitted_config(kind, problem, tiling, operands.a_transposed, operands.b_transposed, **fields)
    if config is None or tiling.depth * tiling.itemsize != STEP_BYTES or (config.gathers and config.crowded):
        return None  # crowded consumers cannot spare a gathering loader's registers
    if config.has_fourth_warpgroup and tiling.columns > 128:
        return None  # ptxas wants each MMA's operands to fit in the registers that the kernel is launched with
    return config if all(view.strides[0] < MAX_STRIDE for view in _clipped_outputs(problem)) else None


def grouped_plan(problem: GroupedProblem, config: GroupedConfig) -> Plan:
    spec, operands, is_by_rows = problem.spec, Operands(problem, config.gathers), problem.spec.ragged == "m"
    # Each group, and the rows past the last, may end in a partly filled tile.
    entries = problem.total // config.tiling.rows + problem.groups + 1 if is_by_rows else problem.groups
    dense = problem.as_dense(entries * config.tiling.rows) if is_by_rows else problem.typical(config.tiling)
    steps = [config.steps_for(max(depth, 1)) for depth in problem.depths]
    schedule = schedule_for(dense, config)._replace(rows=problem.rows, steps=sum(steps))
    steps[-1] += config.fewest_steps  # of the rows past the last offset
    k_segments = tuple(
        KSegment(
            _argument(a, config.a_block),
            tuple(_argument(b, config.b_block) for b in operands.b[index * spec.n_segments :][: spec.n_segments]),
            steps[index],
        )
        for index, a in enumerate(operands.a)
    )
    words = tables.ENTRY_WORDS * (entries + 1)
    table = Pointer(View.dense(len(problem.views) + len(operands.stages), torch.int32, (words,)), True)
    offsets = tables.Offsets(
        Pointer(problem.offsets, False), Wide(problem.offsets.strides[0]), problem.groups, problem.total
    )
    if is_by_rows:
        listing = Launch(
            tables.bufops_list_row_tiles, (problem.groups + 1, 1, 1), (offsets, table, entries), config.tiling
        )
    else:
        listing = Launch(tables.bufops_list_groups, (problem.groups, 1, 1), (offsets, table), config.tiling)
    inputs, outputs = (by_route(side, (BAND_ROWS, config.chunk)) for side in (problem.inputs, problem.outputs))
    clipped = tuple(Matrix(Pointer(view, True), view.strides[0]) for view in _clipped_outputs(problem))
    groups, scales = Groups(table, problem.groups), line_scales(problem, config)
    arguments = Arguments(k_segments, inputs, outputs, clipped, schedule, groups, scales)
    grid = (min(schedule.units, processors(problem.device)), 1, 1)
    gemm = Launch(kernel_of(spec.generic()), grid, (arguments,), config, config.launch_registers, config.spill_limit)
    return Plan((listing, gemm), tuple(operands.stages), 4 * words)


def _clipped_outputs(problem: GroupedProblem) -> list[View]:
    return [each.tma_view for each in problem.outputs if each.tma_view and problem.spec.ragged == "m"]


def _argument(operand: View | Gathered, block: tuple[int, int]) -> Tiles | Gathered:
    return Tiles(operand, block) if isinstance(operand, View) else operand
