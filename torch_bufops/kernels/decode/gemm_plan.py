"""The launch of matmuls for few rows: their tiles, and how their steps are dealt to blocks."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ...epilogue.table import PAIRINGS, REDUCTIONS
from ...runtime.launch import Launch, Pointer, Tiles
from ...runtime.plan import Plan
from ...runtime.views import View, ceil_div
from ...toolchain.capacity import SHARED_BYTES
from ...toolchain.descriptors import TMA_ALIGNMENT
from ..access import Reached
from ..gemm.plan import Staging
from ..gemm.problem import Problem, tensor_ranges
from ..gemm.source import joint_module, joint_name
from ..hopper import BAND_ROWS, processors
from .gemm import Arguments, Positions, Schedule, few_row_gemm
from .gemm_config import LAUNCH_REGISTERS, Config
from .gemm_problem import Group
from .norms import Norm, Normalization

ALL_KB = SHARED_BYTES // 1024
HALF_KB = (ALL_KB - 1) // 2  # the GPU keeps 1 KB for each block
MAX_STEP_BYTES = 32 * 1024
SMALLEST_DEPTH = 64


@dataclass(frozen=True)
class Streaming:
    depth: int  # of one K step of 16-bit weights, where a tile is narrow enough for it
    shared_kb: int  # with half of a multiprocessor's or less, the next kernel can load its weights meanwhile
    stream_k: bool  # all blocks get the same steps, or else each gets whole tiles or an equal part of one
    slices: int = 1  # of K, in a tile that is as many times narrower
    residents: int = 1  # blocks for each multiprocessor, at most. More than fit run in waves.
    whole_tiles: bool = False  # no tile is shared, even if there are then fewer blocks

    def __str__(self) -> str:
        schedule = "whole tiles" if self.whole_tiles else "stream-K" if self.stream_k else "split-K"
        slices = f" of {self.slices} slices" if self.slices > 1 else ""
        blocks = f"{self.residents} to a multiprocessor" if self.residents <= 2 else "in waves"
        return f"few rows, depth {self.depth}, {schedule}{slices}, {self.shared_kb} KB, {blocks}"


@dataclass(frozen=True)
class Configs:
    each: tuple[Config, ...]


def kernel_name(group: Group) -> str:
    return f"{joint_name(group.specs)}_few_rows"


def few_row_plan(group: Group, streaming: Streaming) -> Plan:
    staging, norm = Staging(len(group.views)), group.folded.norm or Normalization(0.0)
    problems = [
        replace(problem, views=tuple(replace(view, source=own.start + view.source) for view in problem.views))
        for problem, own in zip(group.problems, tensor_ranges(group.problems), strict=True)
    ]
    as_rows = (replace(each, shape=(1, *each.shape), strides=(0, *each.strides)) for each in group.vectors)
    vectors = list(map(staging.addressable, as_rows))
    layouts = [each.b[0].dtype.itemsize == 1 or None for each in problems]  # 8-bit weights need K innermost
    operands = [
        (staging.addressable(p.a[0]), *staging.oriented(p.b, each)) for p, each in zip(problems, layouts, strict=True)
    ]
    outputs = [[_output(group, each) for each in problem.outputs] for problem in problems]
    configs = [
        _configure(group, problem, streaming, matrices, [reached for reached, _ in own])
        for problem, matrices, own in zip(problems, operands, outputs, strict=True)
    ]
    # A staged copy is written just before the launch.
    schedules = _schedules(group, configs, streaming, group.folded.early and not staging.stages)
    pairs = zip(configs, schedules, strict=True)
    configs = [replace(config, shares_tiles=each.share % each.steps != 0) for config, each in pairs]
    members, workspace_floats = [], 0
    for problem, config, schedule, (a, _, b), own in zip(problems, configs, schedules, operands, outputs, strict=True):
        floats = (2 * _blocks(schedule) if config.shares_tiles else 1) * config.partial_floats
        partials = replace(View.dense(staging.next_source, torch.float32, (floats,)), offset=workspace_floats)
        workspace_floats += floats
        members.append(
            Arguments(
                (
                    Tiles(_sliced(a, config.slices), config.a_block),
                    *(Tiles(_sliced(each, config.slices), (config.slices, config.depth)) for each in vectors),
                ),
                tuple(Tiles(_sliced(run, config.slices), config.b_block) for each in b for run in _runs(each, config)),
                tuple(each.by_pointer() for each in problem.inputs),
                tuple(reached.by_pointer() for reached, _ in own),
                tuple(positions for _, positions in own),
                Pointer(partials, True),
                Norm(Reached(a, "mn").by_pointer() if config.norm_rows else (), norm.epsilon, norm.offset),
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


def _sliced(matrix: View, slices: int) -> View:
    """With each row cut into `slices` rows."""
    rows, depth = matrix.shape
    return (
        matrix if slices == 1 else replace(matrix, shape=(rows * slices, depth // slices), strides=(depth // slices, 1))
    )


def _runs(weights: View, config: Config) -> list[View]:
    """The weights from the first column of each of a tile's runs on."""
    (columns, depth), half = weights.shape, config.width // 2
    upper = replace(weights, shape=(columns - half, depth), offset=weights.offset + half * weights.strides[0])
    return [weights, upper][: config.runs]


def _can_slice(matrix: View, slices: int) -> bool:
    rows, depth = matrix.shape
    return depth * matrix.dtype.itemsize % (slices * TMA_ALIGNMENT) == 0 and (rows == 1 or matrix.strides[0] == depth)


def _configure(
    group: Group,
    problem: Problem,
    streaming: Streaming,
    matrices: tuple[View, bool, list[View]],
    outputs: Sequence[Reached],
) -> Config:
    spec, norm, (a, b_transposed, b) = problem.spec, group.folded.norm, matrices
    reduces_columns = any(each.grouped == "m" for each in outputs)  # which takes a whole band of rows
    distances = sorted({PAIRINGS[step.op].distance for step in spec.program if step.op in PAIRINGS})
    slices, width = streaming.slices, max(BAND_ROWS, spec.span)
    # Pairs that lie further apart than a narrow tile is wide take a run of columns from each half of their span.
    far = [2 * each for each in distances if each >= BAND_ROWS // slices]
    is_free = b_transposed and len(far) <= 1 and not any(step.op in REDUCTIONS for step in spec.program)
    if slices > 1 and is_free and all(_can_slice(each, slices) for each in (a, *b)):
        width, columns = far[0] if far else BAND_ROWS // slices, BAND_ROWS * (1 + len(far))
    else:
        slices, columns = 1, width
    return Config(
        rows=BAND_ROWS if reduces_columns else max(8 // slices, 1 << (problem.rows - 1).bit_length()),
        width=width,
        slices=slices,
        depth=_depth(problem, streaming, spec.n_segments * columns),
        shared_bytes=1024 * streaming.shared_kb,
        n_segments=spec.n_segments,
        b_transposed=b_transposed,
        normalizes=norm is not None,
        centers=bool(norm and norm.centers),
        norm_rows=Reached(a, "mn").access if norm and not norm.is_deferred(a.dtype) else None,
        vector_bytes=sum(each.dtype.itemsize for each in group.vectors),
        pair_distances=tuple(distances),
        inputs=tuple(each.access for each in problem.inputs),
        outputs=tuple(each.access for each in outputs),
        row_itemsize=a.dtype.itemsize,
        weight_itemsize=b[0].dtype.itemsize,
    )


def _depth(problem: Problem, streaming: Streaming, columns: int) -> int:
    """With 8-bit weights a step takes twice the K, within what the tensor cores may sum, or registers hold widened."""
    itemsize, fp8 = problem.b[0].dtype.itemsize, problem.spec.fp8
    most = (fp8.interval or MAX_STEP_BYTES) if fp8 else MAX_STEP_BYTES // (2 * columns)
    return max(SMALLEST_DEPTH, min(streaming.depth * 2 // itemsize, MAX_STEP_BYTES // (itemsize * columns), most))


def _schedules(group: Group, configs: Sequence[Config], streaming: Streaming, early: bool) -> list[Schedule]:
    """As few bytes for the busiest block as the number of blocks allows."""

    problems = group.problems

    def within(problem: Problem, config: Config, block_bytes: int) -> Schedule:
        (depth,) = problem.depths
        steps, most = ceil_div(depth, config.depth * config.slices), block_bytes // config.step_bytes
        if streaming.whole_tiles:
            share = max(most // steps, 1) * steps
        elif streaming.stream_k:
            share = most
        else:
            share = most // steps * steps or next(part for part in range(most, 0, -1) if steps % part == 0)
        all_steps = steps * ceil_div(problem.columns, config.width) * config.parts
        # Attention follows a write of the caches. It loads nothing early, so its blocks would only take up places.
        handover = share - 1 if group.writes else -int(early)
        return Schedule(problem.rows, problem.columns, depth, steps, all_steps, share, 0, int(early), handover)

    def dealt(block_bytes: int) -> list[Schedule]:
        return [within(*pair, block_bytes) for pair in zip(problems, configs, strict=True)]

    limit, step_bytes = (
        max(streaming.residents * processors(problems[0].device), len(problems)),
        [each.step_bytes for each in configs],
    )
    enough = max(step_bytes) * max(each.all_steps for each in dealt(max(step_bytes)))
    options = range(max(step_bytes), enough + 1, min(step_bytes))
    schedules = dealt(options[bisect.bisect(options, False, key=lambda size: sum(map(_blocks, dealt(size))) <= limit)])
    starts = itertools.accumulate(map(_blocks, schedules), initial=0)
    return [each._replace(first_block=start) for each, start in zip(schedules, starts, strict=False)]


def _blocks(schedule: Schedule) -> int:
    return ceil_div(schedule.all_steps, schedule.share)
