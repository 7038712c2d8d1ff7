"""Reverse-mode differentiation of a program over whole rows."""

from collections import defaultdict
from collections.abc import Collection, Mapping

import torch

from .builder import Value
from .derivatives import operand_gradients
from .rows import ROW_REDUCTIONS, RowBuilder


class RowGradients:
    """The gradients of the `trained` inputs, from the `upstream` gradients of some values with one element a row.

    A wide input's gradient is a sum of terms. Each of its `spread` ones is a factor for the row times a slope for each
    column. Each of its `picked` ones is a number for the row, in one column.

    What a reduction passes to a value of its own row is the row's factor times a sum of slopes. That sum is taken in
    the same sweep as the reduction, so the gradient needs just one more sweep.
    """

    def __init__(self, build: RowBuilder, upstream: list[tuple[Value, Value]], trained: Collection[Value]) -> None:
        self._build, self._varying = build, set(trained)
        self.spread: dict[Value, list[tuple[Value, Value]]] = defaultdict(list)
        self.picked: dict[Value, list[tuple[Value, Value]]] = defaultdict(list)
        values = build.behind(*(value for value, _ in upstream))
        for value in values:
            if build.passes_gradient(value) and self._varying.intersection(build.operands(value)):
                self._varying.add(value)
        self._of_rows: dict[Value, Value] = {}
        for value, gradient in upstream:
            self._add(self._of_rows, value, gradient)
        for value in reversed(values):
            if value in self._of_rows:
                self._pass_back(value)

    def of(self, given: Value) -> Value:
        build = self._build
        terms = [build("mul", factor, slope) for factor, slope in self.spread[given]]
        for number, column in self.picked[given]:
            is_picked = build("eq", build.index("column"), build.cast(column, torch.int32))
            terms.append(build("where", is_picked, number, 0))  # an infinite number times 0 would be NaN
        total = self._of_rows.get(given) or (terms.pop(0) if terms else build.constant(0, torch.float32))
        for term in terms:
            total = build("add", total, term)
        return total

    def _pass_back(self, value: Value) -> None:
        build, gradient = self._build, self._of_rows[value]
        op, operands = build.instruction(value).op, build.operands(value)
        if op == "pick":
            self.picked[operands[0]].append((gradient, operands[1]))
        elif op in ROW_REDUCTIONS:
            if op == "exp_sum":
                seed = build("exp_flushed", build("sub_exact", *operands))
            elif op == "row_sum":
                seed = build.constant(1, torch.float32)
            else:  # ties share the gradient of a maximum or a minimum
                seed = build.cast(build("eq", operands[0], value), torch.float32)
                gradient = build("div", gradient, build.reduce("row_sum", seed))
            for source, slope in self._slopes(operands[0], seed).items():
                if build.is_wide(source):
                    self.spread[source].append((gradient, slope))
                elif build.is_wide(slope):
                    self._add(self._of_rows, source, build("mul", gradient, build.reduce("row_sum", slope)))
                else:
                    self._add(
                        self._of_rows, source, build("mul", gradient, build("mul", slope, build.width(operands[0])))
                    )
        elif op != "input":
            self._pass_to_operands(self._of_rows, value, gradient)

    def _slopes(self, root: Value, seed: Value) -> Mapping[Value, Value]:
        """Column by column, the derivatives of `root` by the wide inputs and by the values of the row."""
        build, slopes = self._build, {root: seed}
        for value in reversed(build.behind(root, follows=build.is_wide)):
            if value in slopes and build.is_wide(value) and build.instruction(value).op != "input":
                self._pass_to_operands(slopes, value, slopes.pop(value))
        return slopes

    def _pass_to_operands(self, gradients: dict[Value, Value], value: Value, gradient: Value) -> None:
        operands = self._build.operands(value)
        parts = operand_gradients(self._build, self._build.instruction(value).op, operands, value, gradient)
        for operand, part in zip(operands, parts, strict=True):
            if part:
                self._add(gradients, operand, part)

    def _add(self, gradients: dict[Value, Value], value: Value, part: Value) -> None:
        if value in self._varying:
            gradients[value] = self._build("add", gradients[value], part) if value in gradients else part
