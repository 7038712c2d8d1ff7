"""A spec says what one fused kernel computes, whatever the sizes and strides of its tensors."""

import collections
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch

from .fp8 import FP8_DTYPES, Fp8
from .table import DTYPE_NAMES, GROUP_ROWS, INDICES, OPERATIONS, PAIRINGS, REDUCTIONS

MATMUL_DTYPES = (torch.bfloat16, torch.float16)

SOURCES = ("acc", "input", "const", "number", "index")  # a number is a float that a launch passes as an argument
LOOKUP = "lookup_"
SPANS = (64, 128, 256)

Number = bool | int | float


class SpecError(ValueError):
    """A spec is ill-typed, or its text is damaged."""


@dataclass(frozen=True)
class Operand:
    """A tensor that the epilogue reads or writes.

    `axes` is its index map: for each of its dimensions, the axis of the product (b, m or n) that it runs along.
    A repeated letter splits that axis, outermost part first. Along a missing letter the tensor is broadcast.
    """

    dtype: torch.dtype
    axes: str


class Part(NamedTuple):
    """One dimension of an output whose elements lie in another order than the product's."""

    axis: str
    size: int  # 0 for whatever the other parts leave of the axis
    place: int  # in memory, where 0 is outermost


@dataclass(frozen=True)
class Output(Operand):
    """After an optional b, `axes` is mn; or gm, a value for each row and group of columns; or gn, the reverse.

    With mp, it holds the first of each pair of neighbouring columns.
    """

    values: tuple[int, ...]  # instructions whose results lie side by side along the last axis
    parts: tuple[Part, ...] = ()  # if any, the memory of the output holds these, given in the order b, m, n

    def part_sizes(self, shape: Sequence[int]) -> list[int]:
        extents = dict(zip(self.axes, shape, strict=True))
        known = {axis: math.prod(part.size or 1 for part in self.parts if part.axis == axis) for axis in extents}
        return [part.size or extents[part.axis] // known[part.axis] for part in self.parts]


@dataclass(frozen=True, eq=False)
class Instruction:
    """`op` is in one of the tables, or "cast" or "bitcast", or one of the SOURCES, which `literal` specifies.

    In attention it may be "lookup_3" and so on, which reads that input, a table, at an int32 offset.
    """

    op: str
    dtype: torch.dtype
    operands: tuple[int, ...] = ()  # earlier instructions
    literal: Number | None = None

    @property
    def table(self) -> int | None:
        """The input that a lookup reads."""
        return int(self.op.removeprefix(LOOKUP)) if self.op.startswith(LOOKUP) else None

    def __eq__(self, other: object) -> bool:
        return repr(self) == repr(other)  # unlike == on floats, this tells 0.0 from -0.0 and finds NaN

    def __hash__(self) -> int:
        return hash((self.op, self.operands))


@dataclass(frozen=True)
class Spec:
    """Accumulator `j` is the sum over K segments `i` of `a[i] @ b[i][j]`; `program` turns these into `outputs`.

    A kernel takes its tensors in this order: every `a`, every `b` (K segment by K segment), inputs, outputs.

    In a grouped product, int32 offsets follow the inputs. They cut the `ragged` axis into groups, which are the
    batches. With ragged rows, `a` is [M, K] and `b` is [groups, K, N]; rows past the last offset have sums of zero, and
    count as the last batch. With a ragged K, `a` is [M, K] broadcast over the groups, and `b` is [K, N].
    An indexed product, "i", is as with ragged rows, but for an index with each row's group in the place of offsets.

    A tensor whose position is in `gathered` is `table[index]` along the ragged axis, with zeros where the index is -1.
    The int32 index, broadcast to that tensor's shape, takes its place, and the tables follow the offsets.

    With `fp8`, `dtype` is that of `a`. Block scales follow the inputs: those of `a`, then those of each `b`. Offsets
    along K must be multiples of 16.
    """

    name: str
    dtype: torch.dtype
    k_segments: int
    n_segments: int
    inputs: tuple[Operand, ...]
    program: tuple[Instruction, ...]
    outputs: tuple[Output, ...]
    span: int = 0  # the columns that a row reduction combines, and within which pairs lie
    ragged: str = ""  # "m", "k" or "i"
    gathered: tuple[int, ...] = ()
    fp8: Fp8 | None = None
    early: bool = False  # an indexed product's index and weights may be read while the previous kernel runs

    def __post_init__(self) -> None:
        _require(re.fullmatch(r"\w+", self.name, re.ASCII), f"the name {self.name!r} is not an identifier")
        if self.fp8:
            _require(self.dtype in FP8_DTYPES and self.fp8.is_valid, f"{self.dtype} with {self.fp8} is no FP8 product")
            _require(self.k_segments == 1 and self.ragged != "i", "an FP8 product has one K segment, and no index")
            _require(not (self.ragged and self.fp8.has_blocks), "a grouped FP8 product has no block scales")
        else:
            _require(self.dtype in MATMUL_DTYPES, f"the matmul is {self.dtype}, not bfloat16 or float16")
        _require(self.k_segments >= 1 and self.n_segments in (1, 2), "it needs K segments, and 1 or 2 N segments")
        _require(self.outputs, "there is no output")
        for operand in self.inputs:
            _require(re.fullmatch("b*m*n*", operand.axes), f"the axes {operand.axes!r} are not in the order b, m, n")
        for position, instruction in enumerate(self.program):
            _require(all(0 <= index < position for index in instruction.operands), f"v{position} reads ahead")
            _require(self._is_well_typed(instruction), f"v{position} is ill-typed: {instruction}")
        for output in self.outputs:
            _require(re.fullmatch("b?(mn|mp|gm|gn)", output.axes), f"an output has the axes {output.axes!r}")
            _require(
                len(output.values) == 1 or (output.values and output.axes[-1] == "n"), "an output has no one value"
            )
            _require(not output.parts or _is_a_permutation(output), f"the parts {output.parts} do not make an output")
            for index in output.values:
                _require(0 <= index < len(self.program), f"an output names v{index}, which does not exist")
                _require(self.program[index].dtype == output.dtype, f"v{index} is stored as {output.dtype} uncast")
                varies = {"mn": "mn", "mp": "mn", "gm": "m", "gn": "g"}[output.axes[-2:]]
                _require(self._varies_along[index] == set(varies), f"v{index} does not vary along just {varies}")
        _require(self.span or all("p" not in each.axes for each in self.outputs), "it stores pairs, and has none")
        _require(self.span in spans_for(self.program), f"the span {self.span} does not suit the program")
        _require(self._is_well_grouped(), f"its tensors do not suit ragged={self.ragged!r}, gathered={self.gathered}")

    @property
    def first_input(self) -> int:
        return self.k_segments * (1 + self.n_segments)

    @property
    def offsets_position(self) -> int:
        return self.first_input + len(self.inputs)

    @property
    def block_scale_positions(self) -> range:
        count = 1 + self.n_segments if self.fp8 and self.fp8.has_blocks else 0
        return range(self.offsets_position, self.offsets_position + count)

    @property
    def operand_count(self) -> int:
        """The tensors ahead of the outputs."""
        return self.block_scale_positions.stop + bool(self.ragged) + len(self.gathered)

    @cached_property
    def is_elementwise(self) -> bool:
        return not any(step.op in REDUCTIONS or step.op in PAIRINGS for step in self.program)

    @cached_property
    def row_reductions(self) -> tuple[int, ...]:
        return tuple(
            at for at, step in enumerate(self.program) if step.op in REDUCTIONS and REDUCTIONS[step.op].along_row
        )

    @cached_property
    def pair_distance(self) -> int:
        """Of the pairs of columns that lie furthest apart, or 0."""
        return max((PAIRINGS[step.op].distance for step in self.program if step.op in PAIRINGS), default=0)

    @cached_property
    def instructions(self) -> float:
        """Roughly how many the program takes for each element."""
        costs = {name: each.instructions for table in (OPERATIONS, REDUCTIONS) for name, each in table.items()}  # type: ignore[attr-defined]
        pairs = zip(self.program, self._varies_along, strict=True)
        steps = [step for step, axes in pairs if len(axes) == 2 or step.op in REDUCTIONS]
        uses = collections.Counter(index for step in self.program for index in step.operands)
        products = {index for index, count in uses.items() if count == 1 and self.program[index] in steps}
        products = {index for index in products if self.program[index].op == "mul"}
        contracted = sum(step.op in ("add", "sub") and not products.isdisjoint(step.operands) for step in steps)
        return sum(costs.get(step.op, 0.75 * (step.op == "cast")) for step in steps) - contracted

    @cached_property
    def numbers(self) -> tuple[float, ...]:
        return tuple(dict.fromkeys(step.literal for step in self.program if step.op == "number"))  # type: ignore[misc]

    def generic(self, numbers: Sequence[float] | None = None) -> "Spec":
        """What a kernel is compiled from: the spec with its numbers, or with `numbers`, as further scalar inputs."""
        numbers = self.numbers if numbers is None else numbers
        places = {number: len(self.inputs) + place for place, number in enumerate(numbers)}
        program = (
            Instruction("input", step.dtype, literal=places[step.literal or 0]) if step.op == "number" else step
            for step in self.program
        )
        inputs = self.inputs + (Operand(torch.float32, ""),) * len(numbers)
        return replace(self, inputs=inputs, program=tuple(program)) if numbers else self

    def shape_of(self, output: Output, a_shape: Sequence[int], columns: int) -> tuple[int, ...]:
        *batch, rows, _ = a_shape
        if output.axes.endswith("mp"):
            return (*batch, rows, columns // 2)
        if output.axes.endswith("gm"):
            return (*batch, -(-columns // self.span), rows)
        return (*batch, -(-rows // GROUP_ROWS) if output.axes.endswith("gn") else rows, columns * len(output.values))

    @cached_property
    def _varies_along(self) -> list[set[str]]:
        """For each instruction, along which of m and n its value can change within one group.

        A column reduction has a row for each group, and varies along g alone.
        """
        axes: list[set[str]] = []
        for step in self.program:
            along = set().union(*(axes[index] for index in step.operands))
            if step.op in REDUCTIONS:
                _require(along == {"m", "n"}, f"{step.op} of v{step.operands[0]}, which is broadcast")
                along = {"m" if REDUCTIONS[step.op].along_row else "g"}
            elif step.op in PAIRINGS:
                _require(all(axes[index] == {"m", "n"} for index in step.operands), f"{step.op} of a broadcast value")
            elif step.op in ("acc", "input", "index"):
                number = int(step.literal or 0)
                letters = (
                    "mn" if step.op == "acc" else "bmn"[number] if step.op == "index" else self.inputs[number].axes
                )
                along = set(letters) - {"b"}
            _require("g" not in along or along == {"g"}, f"{step.op} spreads a column's reduction over its rows")
            axes.append(along)
        return axes

    @cached_property
    def stored(self) -> tuple[int, ...]:
        """The instruction behind each stored tile, in output order."""
        return tuple(index for output in self.outputs for index in output.values)

    def _is_well_grouped(self) -> bool:
        gatherable = set()
        if self.ragged in ("m", "i"):
            gatherable = {self.first_input + index for index, each in enumerate(self.inputs) if each.axes == "mn"}
            gatherable |= {0} if self.k_segments == 1 and self.ragged == "m" else set()
            # Tiles start wherever a group does, and so not on the aligned groups of rows that a column reduction has.
            suits = all(each.axes in ("mn", "mp", "gm") for each in self.outputs)
            suits &= self.k_segments == 1 or self.ragged == "m"
        elif self.ragged == "k":
            gatherable, suits = {0, 1} if self.n_segments == 1 else {0}, self.k_segments == 1
            gatherable = set() if self.fp8 else gatherable  # FP8 lies with K innermost
        else:
            suits = not self.ragged
        return suits and gatherable.issuperset(self.gathered)

    def _is_well_typed(self, instruction: Instruction) -> bool:
        op, dtype, literal = instruction.op, instruction.dtype, instruction.literal
        types = [self.program[index].dtype for index in instruction.operands]
        if op == "acc":
            return type(literal) is int and 0 <= literal < self.n_segments and dtype == torch.float32
        if op == "input":
            return type(literal) is int and 0 <= literal < len(self.inputs) and dtype == self.inputs[literal].dtype
        if op in ("const", "number"):
            return fits(literal, dtype) and (op == "const" or dtype == torch.float32)
        if op == "index":
            return type(literal) is int and 0 <= literal < len(INDICES) and dtype == torch.int32
        if (table := instruction.table) is not None:
            return types == [torch.int32] and table < len(self.inputs) and dtype == self.inputs[table].dtype
        if op == "cast":
            return len(types) == 1 and dtype in DTYPE_NAMES
        if op == "bitcast":
            return len(types) == 1 and types[0].itemsize == dtype.itemsize and torch.bool not in (dtype, *types)
        if op in REDUCTIONS:
            return types == [dtype] and dtype == torch.float32
        if op in PAIRINGS:
            return types == [dtype] * PAIRINGS[op].arity
        operation = OPERATIONS.get(op)
        if operation is None or len(types) != operation.arity or (op == "where" and types.pop(0) != torch.bool):
            return False
        result = torch.bool if operation.compares else types[0]
        return len(set(types)) == 1 and types[0] in operation.dtypes and dtype == result


def span_for(columns: int) -> int | None:
    """The span that holds a whole row, if one does."""
    return next((span for span in SPANS if columns <= span), None)


def spans_for(program: Sequence[Instruction]) -> tuple[int, ...]:
    """The spans that `program` can have."""
    pairs = [2 * PAIRINGS[step.op].distance for step in program if step.op in PAIRINGS]
    reduces_rows = any(step.op in REDUCTIONS and REDUCTIONS[step.op].along_row for step in program)
    return tuple(span for span in SPANS if span >= max(pairs, default=0)) if pairs or reduces_rows else (0,)


def fits(literal: Number | None, dtype: torch.dtype) -> bool:
    """Whether `literal` is a valid constant of `dtype`."""
    if dtype.is_floating_point:
        return type(literal) is float and dtype == torch.float32
    if dtype == torch.bool:
        return type(literal) is bool
    return type(literal) is int and torch.iinfo(dtype).min <= literal <= torch.iinfo(dtype).max


def _is_a_permutation(output: Output) -> bool:
    axes, rests = (
        "".join(part.axis for part in output.parts if any_size or not part.size) for any_size in (True, False)
    )
    whole = len(output.values) == 1 and output.axes.endswith("mn") and set(axes) <= set(output.axes)
    ordered = re.fullmatch("b*m+n+", axes) and sorted(part.place for part in output.parts) == list(range(len(axes)))
    return bool(whole and ordered) and sorted(rests) == sorted(set(axes))


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise SpecError(f"invalid spec: {problem}")
