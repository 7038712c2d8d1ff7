"""The launch of matmuls for few rows: their tiles, and how their steps are dealt to blocks."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ...epilogue.table import PAIRINGS
from ...runtime.launch import Launch, Pointer, Tiles
from ...runtime.plan import Plan
from ...runtime.views import View, ceil_div
from ...toolchain.capacity import SHARED_BYTES
from ..access import Reached
from ..gemm.plan import Staging
from ..gemm.problem import Problem, tensor_ranges
from ..gemm.source import joint_module, joint_name
from ..hopper import BAND_ROWS, processors
from .gemm import Arguments, Positions, Schedule, few_row_gemm
from .gemm_config import LAUNCH_REGISTERS, Config
from .gemm_problem import Group

RESERVED_BYTES = 1024  # of shared memory, that the GPU keeps for each block
MAX_STEP_BYTES = 32 * 1024
SMALLEST_DEPTH = 64


@dataclass(frozen=True)
class Streaming:
    depth: int  # of one K step, where a tile is narrow enough for it
    leaves_room: bool  # it takes half of the shared memory, so that the next kernel can load its weights meanwhile
    stream_k: bool  # all blocks get the same steps, or else each gets whole tiles or an equal part of one

    def __str__(self) -> str:
        memory = "half" if self.leaves_room else "all"
        return f"few rows, depth {self.depth}, {'stream-K' if self.stream_k else 'split-K'}, {memory} of shared memory"


@dataclass(frozen=True)
class Configs:
    each: tuple[Config, ...]


def kernel_name(group: Group) -> str:
    return f"{joint_name(group.specs)}_few_rows"


def few_row_plan(group: Group, streaming: Streaming) -> Plan:
    staging, gain = Staging(len(group.views)), group.gain
    problems = [
        replace(problem, views=tuple(replace(view, source=own.start + view.source) for view in problem.views))
        for problem, own in zip(group.problems, tensor_ranges(group.problems), strict=True)
    ]
    gains = [staging.addressable(replace(gain, shape=(1, *gain.shape), strides=(0, *gain.strides)))] if gain else []
    operands = [(staging.addressable(each.a[0]), *staging.oriented(each.b)) for each in problems]
    outputs = [[_output(group, each) for each in problem.outputs] for problem in problems]
    configs = [
        _configure(group, problem, streaming, transposed, [reached for reached, _ in own])
        for problem, (_, transposed, _), own in zip(problems, operands, outputs, strict=True)
    ]
    # A staged copy is written just before the launch.
    schedules = _schedules(problems, configs, streaming.stream_k, group.folded.early and not staging.stages)
    members, workspace_floats = [], 0
    for problem, config, schedule, (a, _, b), own in zip(problems, configs, schedules, operands, outputs, strict=True):
        floats = 2 * _blocks(schedule) * config.partial_floats
        partials = replace(View.dense(staging.next_source, torch.float32, (floats,)), offset=workspace_floats)
        workspace_floats += floats
        members.append(
            Arguments(
                (Tiles(a, (config.rows, config.depth)), *(Tiles(each, (1, config.depth)) for each in gains)),
                tuple(Tiles(each, config.b_block) for each in b),
                tuple(each.by_pointer() for each in problem.inputs),
                tuple(reached.by_pointer() for reached, _ in own),
                tuple(positions for _, positions in own),
                Pointer(partials, True),
                group.folded.epsilon or 0.0,
                schedule,
            )
        )
    module = joint_module(group.specs, kernel_name(group), few_row_gemm)
    grid = (sum(map(_blocks, schedules)), 1, 1)
    launch = Launch(module.kernel, grid, (tuple(members),), Configs(tuple(configs)), LAUNCH_REGISTERS)
    return Plan((launch,), tuple(staging.stages), 4 * workspace_floats)


def _output(group: Group, output: Reached) -> tuple[Reached, tuple[Any, ...]]:
    """Where an output is stored, and its positions if that is a cache."""
    if output.view.source not in group.writes:
        return output, ()
    (write, positions), (cache, inner) = group.writes[output.view.source], group.destination(output.view.source)
    stride, step = (0, 1) if write.consecutive else (positions.strides[0], 0)
    return cache, Positions(Pointer(positions, False), stride, step, inner, write.tokens, cache.view.shape[0])


def _configure(
    group: Group, problem: Problem, streaming: Streaming, b_transposed: bool, outputs: Sequence[Reached]
) -> Config:
    spec = problem.spec
    reduces_columns = any(each.grouped == "m" for each in outputs)  # which takes a whole band of rows
    width = max(BAND_ROWS, spec.span)
    return Config(
        rows=BAND_ROWS if reduces_columns else max(8, 1 << (problem.rows - 1).bit_length()),
        width=width,
        depth=max(SMALLEST_DEPTH, min(streaming.depth, MAX_STEP_BYTES // (2 * spec.n_segments * width))),
        shared_bytes=(SHARED_BYTES - RESERVED_BYTES) // 2 if streaming.leaves_room else SHARED_BYTES,
        n_segments=spec.n_segments,
        b_transposed=b_transposed,
        normalizes=group.gain is not None,
        pair_distances=tuple(sorted({PAIRINGS[step.op].distance for step in spec.program if step.op in PAIRINGS})),
        inputs=tuple(each.access for each in problem.inputs),
        outputs=tuple(each.access for each in outputs),
    )


def _schedules(problems: Sequence[Problem], configs: Sequence[Config], stream_k: bool, early: bool) -> list[Schedule]:
    """At most a block for each multiprocessor, and as few bytes for the busiest as that allows."""

    def within(problem: Problem, config: Config, block_bytes: int) -> Schedule:
        (depth,) = problem.depths
        steps, most = ceil_div(depth, config.depth), block_bytes // config.step_bytes
        if stream_k:
            share = most
        else:
            share = most // steps * steps or next(part for part in range(most, 0, -1) if steps % part == 0)
        all_steps = steps * ceil_div(problem.columns, config.width)
        return Schedule(problem.rows, problem.columns, depth, steps, all_steps, share, 0, int(early))

    def dealt(block_bytes: int) -> list[Schedule]:
        return [within(*pair, block_bytes) for pair in zip(problems, configs, strict=True)]

    limit, step_bytes = max(processors(problems[0].device), len(problems)), [each.step_bytes for each in configs]
    enough = max(step_bytes) * max(each.all_steps for each in dealt(max(step_bytes)))
    options = range(max(step_bytes), enough + 1, min(step_bytes))
    schedules = dealt(options[bisect.bisect(options, False, key=lambda size: sum(map(_blocks, dealt(size))) <= limit)])
    starts = itertools.accumulate(map(_blocks, schedules), initial=0)
    return [each._replace(first_block=start) for each, start in zip(schedules, starts, strict=False)]


def _blocks(schedule: Schedule) -> int:
    return ceil_div(schedule.all_steps, schedule.share)
