"""The launch of decoding attention: how rows are packed, and among how many blocks the keys are split."""

import math
from dataclasses import dataclass, replace
from functools import cache
from types import ModuleType
from typing import Any

import torch

from ...epilogue.spec import Spec
from ...runtime.launch import Launch, Pointer, Tiles, Wide
from ...runtime.plan import Plan
from ...runtime.views import View, ceil_div
from ...toolchain.capacity import SHARED_BYTES
from ..access import Access, Passed, Reached
from ..attention.config import Config, Tiling
from ..attention.plan import exponent_rates, with_copies
from ..attention.problem import Problem, broadcast_strides
from ..attention.source import score_module
from ..hopper import BAND_ROWS, processors
from ..pointers import Extent
from .attention import COMBINED_ELEMENTS, LEAST_KEYS, ROW_EXTRAS, Packed, Sizes, decode

REGISTERS = 255  # two blocks of one warpgroup have this many for each thread
KEYS_PER_ROW = 8  # a split takes at least this many, so that partial results stay a fraction of what is read
EVEN_ENOUGH = 0.96  # of the best share of busy blocks, over all waves
MAX_WAVES = 4
FEW_SPLITS = 4
DECODING_KERNEL = "bufops_attention_decode"

_ENTRY_POINT = f"""\
from {decode.__module__} import decode


@gluon.jit
def {DECODING_KERNEL}(q, caches, outputs, sides, workspace, rates, sizes, CONFIG: gl.constexpr):
    bl.prefetch_descriptors(caches)
    decode(q, caches, outputs, sides, workspace, rates, sizes, CONFIG, score)


kernel = {DECODING_KERNEL}
"""


@dataclass(frozen=True)
class Splitting:
    block: int  # keys of one step
    stages: int
    residents: int  # blocks that the splits aim to give each multiprocessor

    def __str__(self) -> str:
        return f"split keys, blocks of {self.block}, {self.stages} stages, {self.residents} to a multiprocessor"


@dataclass(frozen=True)
class DecodingConfig(Config):
    q: Access | None = None
    out: Access | None = None
    splits_at_once: int = 16  # whose partial results the last block reads together

    @property
    def strip(self) -> int:
        """Rows that are combined at a time."""
        return min(BAND_ROWS, COMBINED_ELEMENTS // (self.splits_at_once * self.width))


def splittings(width: int) -> list[Splitting]:
    """Each ring leaves half of the shared memory to a second block, or to the next kernel's early loads."""
    stage_bytes = 32 * 1024
    block, stages = stage_bytes // (4 * width), SHARED_BYTES // 2 // stage_bytes
    smaller = [Splitting(block // 2, 2 * stages, 2)] if block > 32 else []
    return [Splitting(block, stages, 2), Splitting(block, stages, 1), *smaller]


def splits_for(tiles: int, rows: int, keys: int, slots: int) -> int:
    """The fewest splits that keep nearly as many of the GPU's `slots` for blocks busy as any number would."""
    least = max(LEAST_KEYS.value, KEYS_PER_ROW * min(rows, BAND_ROWS))
    most = min(ceil_div(keys, least), slots, ceil_div(MAX_WAVES * slots, tiles))
    busy = {count: tiles * count / ceil_div(tiles * count, slots) for count in range(1, most + 1)}
    return next(count for count, share in busy.items() if share >= EVEN_ENOUGH * max(busy.values()))


def decoding_plan(given: Problem, splitting: Splitting) -> Plan:
    problem, copies = given.padded()
    views, variant, rows = problem.views, problem.variant, problem.group * problem.queries
    before, after = problem.window
    tiles = math.prod(views.k.shape[:2]) * ceil_div(rows, BAND_ROWS)
    slots = splitting.residents * processors(problem.device)
    splits = splits_for(tiles, rows, min(problem.keys, problem.queries + after), slots)
    partials = tiles * splits * min(rows, BAND_ROWS) * (problem.width + ROW_EXTRAS.value)
    q, out = (_packed(problem, view, view.shape[3], every_row=True) for view in (views.q, views.out))
    inputs: list[Reached | Passed] = [
        *(_packed(problem, view, problem.keys) for view in views.inputs),
        *problem.numbers,
    ]
    masks = [_packed(problem, view, problem.keys) for view in views.mask[:1]]
    general = problem.config("", Tiling(1, splitting.block, splitting.stages))
    general = replace(general, inputs=tuple(each.access for each in inputs), mask=masks[0].access if masks else None)
    config = DecodingConfig(**vars(general), q=q.access, out=out.access)
    if splits <= FEW_SPLITS and rows > config.strip:
        config = replace(config, splits_at_once=FEW_SPLITS)
    summary: tuple[Any, ...] = ()
    if config.summarized:
        summary = (Pointer(views.mask[1], False), *map(Wide, broadcast_strides(views.mask[1])[:2]))
    mask = masks[0].by_pointer() if masks else ()
    arguments = (
        Packed(q.by_pointer(), Extent(rows, views.q.shape[3])),
        tuple(Tiles(view.for_tma() or view, (splitting.block, problem.width)) for view in (views.k, views.v)),
        (Packed(out.by_pointer(), Extent(rows, views.out.shape[3])), Pointer(views.statistics, False)),
        (tuple(each.by_pointer() for each in inputs), mask, summary, problem.sinks(config)),
        Pointer(View.dense(problem.workspace, torch.float32, (partials,)), True),
        exponent_rates(variant),
        Sizes(rows, problem.keys, problem.queries, before, after, views.k.shape[1], splits),
    )
    launch = Launch(_module(*problem.programs).kernel, (tiles * splits, 1, 1), arguments, config, REGISTERS)
    return with_copies([launch], 4 * partials, given, copies)


@cache
def _module(score: Spec) -> ModuleType:
    return score_module(_ENTRY_POINT, score=score)


def _packed(problem: Problem, view: View, columns: int, every_row: bool = False) -> Reached:
    """A [batch, head, query, column] tensor, with key heads along the batch and their query heads along the rows.

    Without `every_row`, rows that only repeat one another are left out.
    """
    batch, head, query, column = broadcast_strides(view)
    parts = [("b", problem.views.k.shape[0], batch), ("b", problem.views.k.shape[1], head * problem.group)]
    if every_row or query or (head and problem.group > 1):
        parts += [("m", problem.group, head), ("m", problem.queries, query)]
    if column:
        parts.append(("n", columns, column))
    axes, shape, strides = zip(*parts, strict=True)
    return Reached(replace(view, shape=shape, strides=strides), "".join(axes))
