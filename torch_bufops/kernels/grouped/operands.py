"""How the loader reaches a grouped GEMM's operands. One that it cannot reach as it lies is copied first."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from ... import language as bl
from ...runtime.launch import Pointer
from ...runtime.plan import Stage, Tensors
from ...runtime.views import ALIGNED_COLUMNS, View
from ..gemm.plan import lies_transposed
from .loader import Gathered
from .problem import GroupedProblem
from .scheduler import STEP_DEPTH

MAX_TABLE_BYTES = 2**35
_MIN_WINDOWED_ROWS = 2 * STEP_DEPTH  # so that a window starts with a step's rows, or ends with them


class Operands:
    """With `gathers` false, gathered operands are copied too."""

    def __init__(self, problem: GroupedProblem, gathers: bool) -> None:
        self.stages: list[Stage] = []
        self._problem, self._gathers = problem, gathers
        self.a_transposed = self._is_windowed = problem.spec.ragged == "k"
        self.b_transposed = not self._is_windowed and lies_transposed(problem.b[0])
        # A box must start on 16 bytes, so the ragged axis cannot be the innermost.
        self.a = [self._ragged(view.source) for view in problem.a]
        if self._is_windowed:
            self.b = [self._ragged(view.source) for view in problem.b]
        else:
            self.b = [self._for_tma(view.transposed() if self.b_transposed else view) for view in problem.b]

    def _ragged(self, position: int) -> View | Gathered:
        problem, table = self._problem, self._problem.tables.get(position)
        view, least_rows = problem.ragged_first(position), _MIN_WINDOWED_ROWS if self._is_windowed else 1
        if table is None:
            matrix = self._for_tma(view, least_rows)
        elif self._gathers and (usable := _gatherable(table)):
            index = problem.index_of(position)
            whole = bl.Table(Pointer(usable, True), usable.shape[0], usable.shape[1], usable.strides[0])
            return Gathered(whole, Pointer(index, False), index.strides[0])
        else:
            matrix = self._stage(table.dtype, view.shape, least_rows, partial(gathered, problem, position))
        return _windows(matrix) if self._is_windowed else matrix

    def _for_tma(self, view: View, least_rows: int = 1) -> View:
        usable = view.for_tma() if all(view.shape) and view.shape[-2] >= least_rows else None
        view = view.without_broadcast_batch()
        return usable or self._stage(view.dtype, view.shape, least_rows, view.tensor)

    def _stage(
        self, dtype: torch.dtype, shape: tuple[int, ...], least_rows: int, make: Callable[[Tensors], torch.Tensor]
    ) -> View:
        sizes = (*shape[:-2], max(shape[-2], least_rows), max(shape[-1], 1))
        staged = View.dense(len(self._problem.views) + len(self.stages), dtype, sizes, ALIGNED_COLUMNS)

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
    table = torch.nn.functional.pad(problem.tables[position].tensor(tensors), (0, 0, 0, 1))
    return table[problem.index_of(position).tensor(tensors)]


def _gatherable(table: View) -> View | None:
    fits = all(table.shape) and table.shape[1] % ALIGNED_COLUMNS == 0 and table.span_bytes < MAX_TABLE_BYTES
    return table.for_tma() if fits and table.strides[0] < 2**31 else None  # cp.async has TMA's rules of alignment


def _windows(matrix: View) -> View:
    (rows, columns), (stride, _) = matrix.shape, matrix.strides
    return replace(matrix, shape=(rows - STEP_DEPTH + 1, STEP_DEPTH, columns), strides=(stride, stride, 1))
