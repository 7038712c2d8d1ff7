"""Programs over whole rows: the table's operations, with reductions that span all columns. A loss is one.

Beside the table's operations and row reductions there are:

    shift(v)            the row's maximum, for a use whose result does not depend on it; it has no gradient
    exp_sum(v, shift)   the sum of exp(v - shift) over the row
    pick(input, index)  one column of an input
    width(v)            the number of columns
    detach(v)           v, with no gradient

A `column_sum` is only written. It spans all rows, or with the axes "bn" each of b equal runs of them. A program with
one, with pairs of columns, or with an input that has several dimensions along an axis, runs on `kernels/strips/`.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import torch

from .builder import Builder, Value, working_dtype
from .spec import Instruction, Number
from .table import PAIRINGS, REDUCTIONS
from .text import SEPARATOR, instruction_text, parse_instruction

ROW_REDUCTIONS = {"shift", "exp_sum", *(name for name, each in REDUCTIONS.items() if each.along_row)}
_OF_WHOLE_ROWS = ROW_REDUCTIONS | {"pick", "width"}


class Port(NamedTuple):
    """A tensor that a program reads or writes. Its type is the caller's choice.

    Its `axes` are n for the columns, after m for the program's own rows, or t for the tokens that these rows stand for.
    """

    name: str
    axes: str

    @property
    def is_matrix(self) -> bool:
        return "mn" in self.axes


class Store(NamedTuple):
    port: Port
    value: int
    column: int | None = None  # the one column that is written; none is if it lies outside the tensor


@dataclass(frozen=True)
class RowProgram:
    name: str
    inputs: tuple[Port, ...]
    program: tuple[Instruction, ...]
    outputs: tuple[Store, ...]

    @cached_property
    def ports(self) -> tuple[Port, ...]:
        return *self.inputs, *(each.port for each in self.outputs)

    @cached_property
    def wide(self) -> list[bool]:
        """For each instruction, whether it varies along the columns."""
        wide: list[bool] = []
        for step in self.program:
            wide.append(_is_wide(step, self.inputs, wide))
        return wide

    @cached_property
    def numbers(self) -> tuple[float, ...]:
        return tuple(float(step.literal or 0) for step in self.program if step.op == "number")

    @cached_property
    def sums(self) -> tuple[Store, ...]:
        """They come after the other outputs."""
        return tuple(each for each in self.outputs if self.program[each.value].op == "column_sum")

    @cached_property
    def pair_distances(self) -> frozenset[int]:
        return frozenset(PAIRINGS[step.op].distance for step in self.program if step.op in PAIRINGS)

    def extent_of(self, shapes: Iterable[Sequence[int]]) -> tuple[int, int]:
        """The rows and columns that all its matrices have, from the shapes of the first ports."""
        pairs = (
            (port.axes.count("m"), shape) for port, shape in zip(self.ports, shapes, strict=False) if port.is_matrix
        )
        return min((math.prod(shape[:outer]), math.prod(shape[outer:])) for outer, shape in pairs)

    @cached_property
    def text(self) -> str:
        """One line with no quotes, as a spec's."""
        inputs = (f"in {name} {axes}" for name, axes in self.inputs)
        outputs = (f"out {name} {axes} {value}" for (name, axes), value, _ in self.outputs)
        instructions = itertools.starmap(instruction_text, enumerate(self.program))
        return SEPARATOR.join([self.name, *inputs, *instructions, *outputs])

    def __hash__(self) -> int:
        return hash(self.text)


@lru_cache(maxsize=1024)
def parse_rows(text: str) -> RowProgram:
    """For programs that write whole tensors."""
    name, *statements = text.split(SEPARATOR)
    words = [statement.split() for statement in statements]
    inputs = tuple(Port(*each[1:]) for each in words if each[0] == "in")
    outputs = tuple(Store(Port(*each[1:3]), int(each[3])) for each in words if each[0] == "out")
    instructions = (statement for statement in statements if statement.startswith("v"))
    return RowProgram(name, inputs, tuple(itertools.starmap(parse_instruction, enumerate(instructions))), outputs)


def _is_wide(step: Instruction, inputs: tuple[Port, ...] | list[Port], wide: list[bool]) -> bool:
    if step.op == "input":
        return inputs[int(step.literal or 0)].axes.endswith("n")
    if step.op == "index" or step.op in PAIRINGS:
        return True
    return step.op not in _OF_WHOLE_ROWS and any(wide[each] for each in step.operands)


class RowBuilder(Builder):
    def __init__(self) -> None:
        super().__init__()
        self.ports: list[Port] = []
        self._wide: list[bool] = []
        self._stores: list[Store] = []

    def read(self, name: str, axes: str, dtype: torch.dtype = torch.float32) -> Value:
        """A tensor's elements, in their working type."""
        if (port := Port(name, axes)) not in self.ports:
            self.ports.append(port)
        return self._append(Instruction("input", working_dtype(dtype), literal=self.ports.index(port)))

    def write(self, name: str, axes: str, value: Value, column: Value | None = None) -> None:
        self._stores.append(Store(Port(name, axes), value.index, None if column is None else column.index))

    def number(self, number: float) -> Value:
        """A launch argument, so that one kernel serves all its values."""
        return self._append(Instruction("number", torch.float32, literal=float(number)))

    def instruction(self, value: Value) -> Instruction:
        return self._program[value.index]

    def operands(self, value: Value) -> list[Value]:
        return self._operands_of(value, self.instruction(value).op)

    def is_wide(self, value: Value) -> bool:
        for step in self._program[len(self._wide) : value.index + 1]:
            self._wide.append(_is_wide(step, self.ports, self._wide))
        return self._wide[value.index]

    def behind(self, *values: Value, follows: Callable[[Value], bool] = lambda _: True) -> list[Value]:
        """These and all that they are made from, operands first. It looks only behind those that `follows` accepts."""
        found, pending = set(values), list(values)
        while pending:
            value = pending.pop()
            new = set(self.operands(value) if follows(value) else ()) - found
            found |= new
            pending += new
        return sorted(found, key=lambda each: each.index)

    def ops_behind(self, value: Value) -> set[str]:
        return {self.instruction(each).op for each in self.behind(value)}

    def detached(self, value: Value) -> Value:
        is_needed = value.dtype.is_floating_point and self.instruction(value).op not in ("detach", "const")
        return self._of("detach", value.dtype, value) if is_needed else value

    def passes_gradient(self, value: Value) -> bool:
        return value.dtype.is_floating_point and self.instruction(value).op not in ("detach", "shift", "width")

    def argmax(self, value: Value) -> Value:
        """The first column with the largest value. As in PyTorch, that is NaN if there is one."""
        value = self.detached(self.cast(value, torch.float32))
        is_top = self("or", self("eq", value, self.reduce("row_max", value)), self("ne", value, value))
        columns = self("where", is_top, self.cast(self.index("column"), torch.float32), math.inf)
        return self.cast(self.reduce("row_min", columns), torch.int64)

    def width(self, like: Value) -> Value:
        return self._of("width", torch.float32, like)

    def pick(self, value: Value, column: Value) -> Value:
        """One column of `value`. Only inputs are looked up, and the rest is computed for that column alone."""
        picked: dict[Value, Value] = {}
        for each in filter(self.is_wide, self.behind(value, follows=self.is_wide)):
            step = self.instruction(each)
            if step.op == "input":
                picked[each] = self._of("pick", each.dtype, each, column)
            elif step.op == "index":
                picked[each] = self.cast(column, each.dtype)
            else:
                picked[each] = self.remade(step, [picked.get(operand, operand) for operand in self.operands(each)])
        return picked.get(value, value)

    def softmax_statistics(self, scores: Value) -> tuple[Value, Value]:
        shift = self._of("shift", torch.float32, scores)
        return shift, self._of("exp_sum", torch.float32, scores, shift)

    def softmax(self, scores: Value) -> Value:
        shift, total = self.softmax_statistics(scores)
        return self("mul", self("exp_flushed", self("sub_exact", scores, shift)), self("div", 1, total))

    def log_softmax(self, scores: Value) -> Value:
        shift, total = self.softmax_statistics(scores)
        return self("sub", self("sub_exact", scores, shift), self("log", total))

    def logsumexp(self, scores: Value) -> Value:
        shift, total = self.softmax_statistics(scores)
        return self("where", self("eq", self("abs", shift), math.inf), shift, self("add", shift, self("log", total)))

    def __call__(self, op: str, *operands: Value | Number) -> Value:
        match op, operands:
            case "tanh", [Value() as x]:
                # The GPU's own is too coarse where a cap saturates, and eager's scores are nearly exact there.
                twice = self("mul", x, 2)
                is_linear = self("lt", self("abs", twice), 2.0**-6)  # the subtraction would cancel
                return self("where", is_linear, x, self("sub", self("mul", self("sigmoid", twice), 2), 1))
            case "exp", [Value() as x] if (terms := self._operands_of(x, "sub")) and self._is_log_softmax(*terms):
                return self.softmax(self.operands(terms[0])[0])  # which shares its exponentials with the gradient
        return super().__call__(op, *operands)

    def include(self, other: RowProgram, replaced: Callable[[Instruction, list[Value]], Value | None]) -> list[Value]:
        """Appends `other`'s instructions, or what `replaced` gives for them, and returns the value of each."""
        values: list[Value] = []
        for step in other.program:
            operands = [values[each] for each in step.operands]
            value = replaced(step, operands)
            if not value and step.op == "input":
                value = self.read(*other.inputs[int(step.literal or 0)], step.dtype)
            values.append(value or self.remade(step, operands))
        return values

    def substituted(self, values: list[Value], substitutes: Mapping[Value, Value]) -> list[Value]:
        new = dict(substitutes)
        for each in self.behind(*values, follows=lambda value: value not in substitutes):
            if each not in new:
                new[each] = self.remade(self.instruction(each), [new[operand] for operand in self.operands(each)])
        return [new[each] for each in values]

    def program(self, name: str) -> RowProgram:
        """What was written since the last call, without dead instructions and inputs. The "mn" inputs come first."""
        roots = [index for each in self._stores for index in each[1:] if index is not None]
        live = self.behind(*(Value(index, self._program[index].dtype) for index in roots))  # type: ignore[index, arg-type]
        moved = {each.index: new for new, each in enumerate(live)}
        steps = [self._program[index] for index in moved]
        read = [int(step.literal or 0) for step in steps if step.op == "input"]
        read.sort(key=lambda each: (self.ports[each].axes != "mn", each))
        program = (
            replace(step, literal=read.index(int(step.literal or 0)))
            if step.op == "input"
            else replace(step, operands=tuple(moved[each] for each in step.operands))
            for step in steps
        )
        outputs = (Store(port, moved[value], None if at is None else moved[at]) for port, value, at in self._stores)
        self._stores = []
        return RowProgram(name, tuple(self.ports[each] for each in read), tuple(program), tuple(outputs))

    def runnable(self, name: str) -> RowProgram:
        """The same with no `detach`, so that a value and its detached copy share what is computed from them."""
        own, plain = self.program(name), RowBuilder()
        values = plain.include(own, lambda step, operands: operands[0] if step.op == "detach" else None)
        for port, value, column in own.outputs:
            plain.write(*port, values[value], None if column is None else values[column])
        return plain.program(name)

    def _of(self, op: str, dtype: torch.dtype, *operands: Value) -> Value:
        return self._append(Instruction(op, dtype, tuple(each.index for each in operands)))

    def _is_log_softmax(self, shifted: Value, logarithm: Value) -> bool:
        totals = self._operands_of(logarithm, "log")
        return bool(totals) and self._operands_of(totals[0], "exp_sum") == self._operands_of(shifted, "sub_exact") != []
