"""The template of a row program in strips, and the callable that a graph holds."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any

import torch

from ...epilogue.rows import RowProgram, parse_rows
from ...runtime import tuning
from ...runtime.dispatch import Dispatcher
from ...runtime.launch import Launch, Pointer, new_route
from ...runtime.plan import Plan, Tensors
from ...runtime.template import Baseline, Policy, Scratch, Template
from ...runtime.timing import Call
from ...runtime.views import ALIGNED_COLUMNS, View, ceil_div, round_up
from ..access import Reached
from ..gemm.trial import plain_pass
from ..hopper import processors
from ..pointers import Extent
from ..rows.reference import run_reference
from ..rows.source import kernel_of
from ..rows.template import REGISTERS_OF_A_PROCESSOR, is_close, random_tensors
from .parts import FinishConfig, Strip, StripConfig, bufops_finish_column_sums
from .source import source_of

MAX_COLUMNS, MAX_SUMMED_COLUMNS = 32768, 4096
# Of a thread, by the number of tiles. With no sums to hold, more rows in flight keep the memory busy.
REGISTERS = {1: 64, 2: 64, 3: 64, 4: 64, 5: 128, 6: 128, 7: 128, 8: 128}
REGISTERS_BESIDE_SUMS = {1: 128, 2: 168, 3: 255, 4: 255}
REGISTERS_FOR_HEADS = 80  # beside sums: a block has few bytes of such short rows in flight, so more blocks must fit
# To a row. Few are faster on short rows, as each computes the row's addresses. Four still load 64 adjacent bytes.
MIN_THREADS = 4
SPARE_REGISTERS = 28  # for addresses and the values in between
MAX_SAMPLES = 65535  # the second size of a grid
SPILL_LIMIT = 64  # bytes
CHECKED_ROWS = 1101  # more than one strip for some blocks, and a last strip that is partly filled


@dataclass(frozen=True)
class StripTemplate(Template[Strip]):
    """Its tensors are the program's ports. The sums are contiguous."""

    program: RowProgram
    views: tuple[View, ...]
    device: torch.device
    policy: Policy
    unfused_bytes: int = 0  # a plain pass over these takes as long as Inductor's large kernels

    @cached_property
    def extent(self) -> Extent:
        return Extent(*self.program.extent_of(each.shape for each in self.views))

    @cached_property
    def samples(self) -> int:
        return math.prod(self._sums[0].shape[:-1]) if self._sums else 1

    @property
    def subject(self) -> str:
        return f"bufops_{self.program.name} at {tuple(self.extent)}"

    @property
    def key(self) -> object:
        kinds = [view.dtype for view in self.views], [each.access for each in self._reached]
        return self.program.text, kinds, self.extent.rows.bit_length(), self.samples.bit_length(), self.extent.columns

    def candidates(self) -> list[Strip]:
        """Those that fit a row best."""
        best, *others = self._strips
        if self._sums:
            return [best, *[each for each in others if each.columns == best.columns][:1]]
        fitting = [each for each in (best, *others) if each.columns <= 1.15 * best.columns]
        return sorted(fitting, key=lambda strip: abs(strip.tiles - 4))[:3]

    def fallbacks(self) -> list[Strip]:
        roomy = [replace(each, registers=_most_registers(each.threads)) for each in self._strips]
        return list(dict.fromkeys([roomy[0], *self._strips, *roomy]))

    def restore(self, fields: list[Any]) -> Strip:
        return Strip(*fields)

    def plan(self, choice: Strip) -> Plan:
        columns, sums, registers = self.extent.columns, self._sums, choice.registers
        kernel, strips = kernel_of(source_of(self.program, choice)), ceil_div(self.extent.rows, choice.rows)
        tensors = tuple(each.by_pointer() for each in self._reached)
        accesses = tuple(each.access for each in self._reached)
        config = StripConfig(choice, accesses, len(self.program.inputs), columns // choice.tile_columns, self._distance)
        if not sums:
            return Plan((Launch(kernel, (strips, 1, 1), (tensors, (), self.extent), config, registers, SPILL_LIMIT),))
        resident = REGISTERS_OF_A_PROCESSOR // (32 * choice.warps * registers) * processors(self.device)
        # Where few blocks to a sample would leave many places empty, the samples take several waves.
        samples = self.samples
        share = resident // samples if 4 * samples <= resident else ceil_div(3 * resident, samples)
        blocks = min(max(share, 1), ceil_div(self.extent.rows // samples, choice.rows))
        finish = FinishConfig() if samples == 1 else FinishConfig(4, (8, 64), by_samples=True)
        lines = samples * len(sums) * blocks
        partials = Pointer(View.dense(len(self.views), torch.float32, (lines, choice.columns)), True)
        to_finish = partials, tuple(Pointer(each, False) for each in sums), blocks, choice.columns, columns
        finish_grid = ceil_div(columns, finish.shape[1]), len(sums), samples
        launches = (
            Launch(kernel, (blocks, samples, 1), (tensors, partials, self.extent), config, registers, SPILL_LIMIT),
            Launch(bufops_finish_column_sums, finish_grid, to_finish, finish, registers=64),
        )
        return Plan(launches, workspace_bytes=partials.view.span_bytes)

    def scratch(self) -> Scratch:
        return Scratch(random_tensors(self.views, self.device))

    def agrees(self, choice: Strip) -> bool:
        samples = min(self.samples, 3)
        rows = min(self.extent.rows, CHECKED_ROWS) // samples * samples
        pairs = zip(self.program.ports, self.views, strict=True)
        few = replace(self, views=tuple(_first_rows(view, port.axes, rows, samples) for port, view in pairs))
        got, wanted = (few.scratch().tensors for _ in range(2))
        few.plan(choice).run(new_route(), got)
        few.run_reference(wanted)
        return all(map(is_close, got, wanted))

    def run_reference(self, tensors: Tensors) -> None:
        run_reference(self.program, torch.arange(self.extent.rows, device=self.device), *tensors)

    @property
    def baseline(self) -> Baseline | None:
        return Baseline(self.unfused_bytes, self._unfused_calls) if self.unfused_bytes else None

    def _unfused_calls(self, sets: Sequence[Tensors]) -> list[Call]:
        """Inductor finishes each sum in a launch of its own."""
        partials = torch.zeros(128, self.extent.columns, device=self.device)
        steps = [plain_pass(self.unfused_bytes, self.device)]
        steps += [partial(partials.sum, 0)] * len(self._sums)
        return [lambda: [step() for step in steps]] * len(sets)

    @cached_property
    def _reached(self) -> list[Reached]:
        """All but the sums."""
        count = len(self.program.ports) - len(self.program.sums)
        return [Reached(view, port.axes) for port, view in zip(self.program.ports, self.views[:count], strict=False)]

    @property
    def _sums(self) -> tuple[View, ...]:
        return self.views[len(self._reached) :]

    @property
    def _distance(self) -> int:
        return max(self.program.pair_distances, default=0)

    @cached_property
    def _strips(self) -> list[Strip]:
        """The narrowest first. Of equal ones, the first has its rows within warps, where a sum needs no barrier."""
        strips, runs = [], ceil_div(self.extent.columns, ALIGNED_COLUMNS)
        for tiles, least in (REGISTERS_BESIDE_SUMS if self._sums else REGISTERS).items():
            threads = max(MIN_THREADS, 1 << (ceil_div(runs, tiles) - 1).bit_length())
            holds_pairs = threads * tiles * ALIGNED_COLUMNS % max(2 * self._distance, 1) == 0
            most = _most_registers(threads)
            if holds_pairs and threads * (tiles - 1) < runs and least <= most:
                strips.append(Strip(threads, tiles, min(self._registers(threads, tiles, least), most)))
        return sorted(strips, key=lambda strip: (strip.columns, max(strip.threads, 32), strip.tiles))

    def _registers(self, threads: int, tiles: int, least: int) -> int:
        if self._sums:
            return REGISTERS_FOR_HEADS if threads * tiles < 32 and tiles == 1 else least
        # A thread holds its part of each input, and of each result but the last.
        held = sum(each.view.dtype.itemsize for each in self._reached[:-1] if each.access.has_columns)
        return max(least, round_up(tiles * held * ALIGNED_COLUMNS // 4 + SPARE_REGISTERS, 16))


def _most_registers(threads: int) -> int:
    return min(255, REGISTERS_OF_A_PROCESSOR // threads)


def _first_rows(view: View, axes: str, rows: int, samples: int) -> View:
    """Where the rows have several dimensions, there may be some to spare."""
    if "m" not in axes:
        return replace(view, shape=(samples, view.shape[1])) if axes == "bn" else view
    return replace(view, shape=(ceil_div(rows, math.prod(view.shape[1 : axes.count("m")])), *view.shape[1:]))


@lru_cache(maxsize=1024)
def kernel(text: str, forced: bool, timed: bool) -> Dispatcher:
    def plan(views: tuple[View, ...], device: torch.device) -> Plan:
        template = StripTemplate(parse_rows(text), views, device, Policy(forced=forced, timed=timed))
        # The backend has tried it on one call's tensors, and others may take more registers.
        with contextlib.suppress(tuning.NoKernel):
            if template.samples <= MAX_SAMPLES:
                return template.plan(tuning.choose(template))
        return Plan(afterwards=(template.run_reference,))

    return Dispatcher(plan)
