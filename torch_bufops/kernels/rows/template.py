"""The template of a row program, and the callable that runs one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import torch

from ...epilogue.fp8 import as_movable
from ...epilogue.rows import RowProgram
from ...runtime import tuning
from ...runtime.dispatch import Dispatcher
from ...runtime.launch import Launch, Pointer, Wide, new_route
from ...runtime.plan import Plan
from ...runtime.template import Policy, Scratch, Template
from ...runtime.views import ALIGNED_COLUMNS, View
from .reference import run_reference
from .source import kernel_of, source_of, swept_ports
from .sweeps import Matrix, RowConfig

REGISTERS_OF_A_PROCESSOR = 2**16
SPILL_LIMIT = 256  # bytes. Library functions such as `pow` keep a few words on the stack.
CHECKED_ROWS, TIMED_ROWS = 4, 2048
LONG_ROW = 16384


@dataclass(frozen=True)
class RowTiling:
    warps: int
    runs: int  # of 16 bytes, that a thread has of each tile

    def __str__(self) -> str:
        return f"{self.warps} warps, {self.runs} runs"


@dataclass(frozen=True)
class RowTemplate(Template[RowTiling]):
    """Its tensors are each row's token, the int32 count of rows that are needed, and the program's ports."""

    program: RowProgram
    views: tuple[View, ...]
    device: torch.device
    policy: Policy

    @property
    def subject(self) -> str:
        return f"bufops_{self.program.name} over {self._width} columns"

    @property
    def key(self) -> object:
        kinds = [view.dtype for view in self.views], self._aligned
        return source_of(self.program), kinds, self._width.bit_length(), self._width % ALIGNED_COLUMNS == 0

    def candidates(self) -> list[RowTiling]:
        """With more warps on a row, fewer rows are under way, and a later sweep finds more of its own in L2."""
        if self._width < LONG_ROW:
            return [RowTiling(4, 1)]
        return [RowTiling(32, 2), RowTiling(16, 2)]

    def fallbacks(self) -> list[RowTiling]:
        return [RowTiling(8, 1)]

    def restore(self, fields: list[Any]) -> RowTiling:
        return RowTiling(*fields)

    def plan(self, choice: RowTiling) -> Plan:
        tokens, count, *views = self.views
        pairs = list(zip(self.program.ports, views, strict=True))
        aligned = self._aligned
        config = RowConfig(choice.warps, choice.runs, aligned, self._width % ALIGNED_COLUMNS == 0)
        tensors = tuple(_matrix(port.axes, view, each) for (port, view), each in zip(pairs, aligned, strict=True))
        arguments = Pointer(tokens, False), Pointer(count, False), tensors, self.program.numbers, self._width
        kernel, registers = kernel_of(source_of(self.program)), min(REGISTERS_OF_A_PROCESSOR // config.threads, 168)
        return Plan((Launch(kernel, (tokens.shape[0], 1, 1), arguments, config, registers, SPILL_LIMIT),))

    def scratch(self) -> Scratch:
        return Scratch(self.random_tensors(self.views[0].shape[0]))

    def agrees(self, choice: RowTiling) -> bool:
        few = self.with_rows(CHECKED_ROWS)
        got, wanted = (few.random_tensors(CHECKED_ROWS) for _ in range(2))
        few.plan(choice).run(new_route(), got)
        run_reference(self.program, wanted[0], *wanted[2:])
        return all(map(is_close, got, wanted))

    def with_rows(self, rows: int) -> "RowTemplate":
        """The same kernel on that many rows and tokens, none of which share their memory."""

        def resized(axes: str, view: View) -> View:
            if axes == "n":
                return view
            padding, skipped = (ALIGNED_COLUMNS, not _is_aligned(view)) if axes.endswith("n") else (1, False)
            dense = View.dense(view.source, view.dtype, (rows, *view.shape[1:]), padding)
            return replace(dense, misalignment=skipped * view.dtype.itemsize)

        axes = ("m", "n", *(port.axes for port in self.program.ports))
        return replace(self, views=tuple(map(resized, axes, self.views)))

    @cached_property
    def _width(self) -> int:
        return next((self.views[2 + each].shape[-1] for each in swept_ports(self.program)), 0)

    @cached_property
    def _aligned(self) -> tuple[bool, ...]:
        swept = swept_ports(self.program)
        return tuple(position in swept and _is_aligned(view) for position, view in enumerate(self.views[2:]))

    def random_tensors(self, rows: int) -> list[torch.Tensor]:
        tensors = random_tensors(self.views, self.device)
        tensors[0].copy_(torch.arange(rows, device=self.device).flip(0))
        tensors[1].fill_(rows)
        return tensors


def random_tensors(views: Sequence[View], device: torch.device) -> list[torch.Tensor]:
    """Floats are near 1, where most functions are defined."""
    generator = torch.Generator(device).manual_seed(0)
    tensors = [view.allocate(device) for view in views]
    for view, tensor in zip(views, tensors, strict=True):
        if view.dtype.is_floating_point and view.dtype.itemsize > 1:
            view.flat(tensor).uniform_(0.5, 1.5, generator=generator)
        else:
            as_movable(view.flat(tensor)).random_(0, 2, generator=generator)
    return tensors


def _is_aligned(view: View) -> bool:
    *outer, inner = view.strides
    return view.aligned and inner == 1 and all(each % ALIGNED_COLUMNS == 0 for each in outer)


def _matrix(axes: str, view: View, aligned: bool) -> Matrix:
    row_stride = 0 if axes == "n" else view.strides[0]
    column_stride, columns = (view.strides[-1], view.shape[-1]) if axes.endswith("n") else (0, 1)
    return Matrix(Pointer(view, aligned), Wide(row_stride), Wide(column_stride), columns)


def is_close(got: torch.Tensor, wanted: torch.Tensor) -> bool:
    """After an approximate function, a value can land on the other side of a step."""
    got, wanted = got.double(), wanted.double()
    margin = 0.02 * float(wanted.nan_to_num(0, 0, 0).abs().mean()) + 1e-4  # terms of about 1 may have cancelled
    return float((~torch.isclose(got, wanted, rtol=0.02, atol=margin, equal_nan=True)).double().mean()) <= 0.01


@lru_cache(maxsize=1024)
def row_kernel(program: RowProgram, policy: Policy) -> Dispatcher:
    def plan(views: tuple[View, ...], device: torch.device) -> Plan:
        template = RowTemplate(program, views, device, policy)
        return template.plan(tuning.choose(template.with_rows(TIMED_ROWS)))

    return Dispatcher(plan)
