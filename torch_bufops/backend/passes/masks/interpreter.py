"""Abstract interpretation of steps: from a value to a `SymbolicTensor`."""

from __future__ import annotations

from typing import Any

import torch

from ....toolchain.tracing import literal_value
from ...dynamo import Value
from .elements import SymbolicTensor, linear_size, single
from .logic import ZERO, Linear
from .operators import RULES

# Longer chains of steps count as data, which keeps evaluation inside Python's recursion limit.
MAX_DEPTH = 48


class Interpreter:
    """Evaluates each tensor once. The values in `given` are taken as they are, without looking at their steps."""

    def __init__(self, given: dict[Value, SymbolicTensor] | None = None) -> None:
        self._known = dict(given or {})
        self._equal_steps: dict[Any, SymbolicTensor] = {}  # autocast converts a mask anew in each layer

    def read(self, value: Value, depth: int = 0) -> SymbolicTensor:
        if value not in self._known:
            self._known[value] = self._evaluate(value, depth)
        return self._known[value]

    def _evaluate(self, value: Value, depth: int) -> SymbolicTensor:
        step = value.step
        result = data_like(value, step.obstacle or f"the result of `{step.name}`")
        number = literal_value(value.example)
        if isinstance(number, int | float) and number == number:
            element = single(number if isinstance(number, float) else Linear(int(number)))
            result.compute = lambda tensor, index: element
        if step.obstacle or step.name not in RULES or depth > MAX_DEPTH or ZERO in result.shape:
            return result

        def symbolic(argument: Any) -> Any:
            if isinstance(argument, Value):
                return self.read(argument, depth + 1) if step.inputs else None
            if isinstance(argument, list):
                return tuple(map(symbolic, argument))
            return linear_size(argument) if isinstance(argument, int | torch.SymInt) else argument

        arguments, rule = {name: symbolic(each) for name, each in step.arguments.items()}, RULES[step.name]
        result.depth = 1 + max((self.read(each).depth for each in step.inputs), default=0)
        if result.depth <= MAX_DEPTH:
            result.compute = lambda tensor, index: rule(tensor, index, arguments)
        if step.name == "_to_copy":
            return self._equal_steps.setdefault((arguments["self"], value.dtype), result)
        return result


def data_like(value: Value, origin: str) -> SymbolicTensor:
    return SymbolicTensor(() if value.example.is_nested else sizes_of(value), value.dtype, origin)


def sizes_of(value: Value) -> tuple[Linear, ...]:
    return tuple(map(linear_size, value.example.shape))
