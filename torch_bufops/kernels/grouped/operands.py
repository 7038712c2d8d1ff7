"""How the loader reaches a grouped GEMM's operands. One that it cannot reach as it lies is copied first."""

import operator
from dataclasses import replace
from functools import partial

import torch

from ... import language as bl
from ...epilogue.fp8 import as_movable
from ...runtime.launch import Pointer
from ...runtime.plan import Stage, Tensors
from ...runtime.views import View
from ...toolchain.descriptors import TMA_ALIGNMENT
from ..gemm.plan import lies_transposed
from .loader import Gathered
from .problem import GroupedProblem
from .scheduler import STEP_BYTES

MAX_TABLE_BYTES = 2**35


class Operands:
    """With `gathers` false, gathered operands are copied too."""

    def __init__(self, problem: GroupedProblem, gathers: bool) -> None:
        self.stages: list[Stage] = []
        self._problem, self._gathers = problem, gathers
        self._is_windowed, self._is_fp8 = problem.spec.ragged == "k", bool(problem.spec.fp8)
        # A box must start on 16 bytes, so the ragged axis is outermost. But FP8 needs K innermost.
        self.a_transposed = self._is_windowed and not self._is_fp8
        self.b_transposed = self._is_fp8 or (not self._is_windowed and lies_transposed(problem.b[0]))
        self.a = [self._ragged(view.source) for view in problem.a]
        if self._is_windowed:
            self.b = [self._ragged(view.source) for view in problem.b]
        else:
            self.b = [self._for_tma(view.transposed() if self.b_transposed else view) for view in problem.b]

    def _ragged(self, position: int) -> View | Gathered:
        problem, table = self._problem, self._problem.tables.get(position)
        view = problem.ragged_first(position)
        depth = STEP_BYTES // view.dtype.itemsize
        least = 2 * depth if self._is_windowed else 1  # so that a window starts with a step's K, or ends with it
        if self._is_windowed and self._is_fp8:
            return _windows_along_rows(self._for_tma(view.transposed(), (1, least)), depth)
        if table is None:
            matrix = self._for_tma(view, (least, 1))
        elif self._gathers and (usable := _gatherable(table)):
            index = problem.index_of(position)
            whole = bl.Table(Pointer(usable, True), usable.shape[0], usable.shape[1], usable.strides[0])
            return Gathered(whole, Pointer(index, False), index.strides[0])
        else:
            matrix = self._stage(table.dtype, view.shape, (least, 1), partial(gathered, problem, position))
        return _windows(matrix, depth) if self._is_windowed else matrix

    def _for_tma(self, view: View, least: tuple[int, int] = (1, 1)) -> View:
        """With at least these rows and columns."""
        usable = view.for_tma() if all(view.shape) and all(map(operator.ge, view.shape[-2:], least)) else None
        view = view.without_broadcast_batch()
        return usable or self._stage(view.dtype, view.shape, least, view.tensor)

    def _stage(self, dtype: torch.dtype, shape: tuple[int, ...], least: tuple[int, int], make: Stage) -> View:
        sizes = (*shape[:-2], *map(max, shape[-2:], least))
        staged = View.dense(len(self._problem.views) + len(self.stages), dtype, sizes, _unit(dtype))

        def stage(tensors: Tensors) -> torch.Tensor:
            value = make(tensors)
            if View.of(staged.source, value) == staged:
                return value
            padded = staged.allocate(value.device)
            (padded if sizes == shape else padded.zero_())[..., : shape[-2], : shape[-1]] = value
            return padded

        self.stages.append(stage)
        return staged


def gathered(problem: GroupedProblem, position: int, tensors: Tensors) -> torch.Tensor:
    """The rows that the index at `position` picks from its table. Index -1 picks the zeros that are added here."""
    table = problem.tables[position].tensor(tensors)
    padded = torch.nn.functional.pad(as_movable(table), (0, 0, 0, 1))
    return padded[problem.index_of(position).tensor(tensors)].view(table.dtype)


def _unit(dtype: torch.dtype) -> int:
    return TMA_ALIGNMENT // dtype.itemsize


def _gatherable(table: View) -> View | None:
    fits = all(table.shape) and table.shape[1] % _unit(table.dtype) == 0 and table.span_bytes < MAX_TABLE_BYTES
    return table.for_tma() if fits and table.strides[0] < 2**31 else None  # cp.async has TMA's rules of alignment


def _windows(matrix: View, depth: int) -> View:
    (rows, columns), (stride, _) = matrix.shape, matrix.strides
    return replace(matrix, shape=(rows - depth + 1, depth, columns), strides=(stride, stride, 1))


def _windows_along_rows(matrix: View, depth: int) -> View:
    (rows, columns), (stride, _), unit = matrix.shape, matrix.strides, _unit(matrix.dtype)
    return replace(matrix, shape=((columns - depth) // unit + 1, rows, depth), strides=(unit, stride, 1))
