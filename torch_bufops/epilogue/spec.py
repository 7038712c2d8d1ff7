"""A spec says what one fused kernel computes, whatever the sizes and strides of its tensors."""

import re
from dataclasses import dataclass
from functools import cached_property

import torch

from .table import DTYPE_NAMES, OPERATIONS

MATMUL_DTYPES = (torch.bfloat16, torch.float16)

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


@dataclass(frozen=True)
class Output(Operand):
    values: tuple[int, ...]  # instructions whose results lie side by side along n


@dataclass(frozen=True, eq=False)
class Instruction:
    """`op` is a name in OPERATIONS, "cast", or a source: "acc", "input" or "const", which `literal` specifies."""

    op: str
    dtype: torch.dtype
    operands: tuple[int, ...] = ()  # earlier instructions
    literal: Number | None = None

    def __eq__(self, other: object) -> bool:
        return repr(self) == repr(other)  # unlike == on floats, this tells 0.0 from -0.0 and finds NaN

    def __hash__(self) -> int:
        return hash((self.op, self.operands))


@dataclass(frozen=True)
class Spec:
    """Accumulator `j` is the sum over K segments `i` of `a[i] @ b[i][j]`; `program` turns these into `outputs`.

    A kernel takes its tensors in this order: every `a`, every `b` (K segment by K segment), inputs, outputs.
    """

    name: str
    dtype: torch.dtype
    k_segments: int
    n_segments: int
    inputs: tuple[Operand, ...]
    program: tuple[Instruction, ...]
    outputs: tuple[Output, ...]

    def __post_init__(self) -> None:
        _require(re.fullmatch(r"\w+", self.name, re.ASCII), f"the name {self.name!r} is not an identifier")
        _require(self.dtype in MATMUL_DTYPES, f"the matmul is {self.dtype}, not bfloat16 or float16")
        _require(self.k_segments >= 1 and self.n_segments in (1, 2), "it needs K segments, and 1 or 2 N segments")
        _require(self.outputs, "there is no output")
        for operand in self.inputs:
            _require(re.fullmatch("b*m*n*", operand.axes), f"the axes {operand.axes!r} are not in the order b, m, n")
        for position, instruction in enumerate(self.program):
            _require(all(0 <= index < position for index in instruction.operands), f"v{position} reads ahead")
            _require(self._is_well_typed(instruction), f"v{position} is ill-typed: {instruction}")
        for output in self.outputs:
            _require(output.axes in ("mn", "bmn") and output.values, f"an output has axes {output.axes!r} or no value")
            for index in output.values:
                _require(0 <= index < len(self.program), f"an output names v{index}, which does not exist")
                _require(self.program[index].dtype == output.dtype, f"v{index} is stored as {output.dtype} uncast")

    @cached_property
    def stored(self) -> tuple[int, ...]:
        """The instruction behind each stored tile, in output order."""
        return tuple(index for output in self.outputs for index in output.values)

    def _is_well_typed(self, instruction: Instruction) -> bool:
        op, dtype, literal = instruction.op, instruction.dtype, instruction.literal
        types = [self.program[index].dtype for index in instruction.operands]
        if op == "acc":
            return type(literal) is int and 0 <= literal < self.n_segments and dtype == torch.float32
        if op == "input":
            return type(literal) is int and 0 <= literal < len(self.inputs) and dtype == self.inputs[literal].dtype
        if op == "const":
            return fits(literal, dtype)
        if op == "cast":
            return len(types) == 1 and dtype in DTYPE_NAMES
        operation = OPERATIONS.get(op)
        if operation is None or len(types) != operation.arity or (op == "where" and types.pop(0) != torch.bool):
            return False
        result = torch.bool if operation.compares else types[0]
        return len(set(types)) == 1 and types[0] in operation.dtypes and dtype == result


def fits(literal: Number | None, dtype: torch.dtype) -> bool:
    """Whether `literal` is a valid constant of `dtype`."""
    if dtype.is_floating_point:
        return type(literal) is float and dtype == torch.float32
    if dtype == torch.bool:
        return type(literal) is bool
    return type(literal) is int and torch.iinfo(dtype).min <= literal <= torch.iinfo(dtype).max


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise SpecError(f"invalid spec: {problem}")
