"""The operations of the epilogue IR. Each entry gives its typing, its Gluon and its meaning in PyTorch."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

DTYPE_NAMES = {
    torch.bool: "bool",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
}
NAMED_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}

# Narrow floats are only loaded, stored and cast: arithmetic on them happens in fp32.
FLOAT = frozenset({torch.float32})
INTEGER = frozenset({torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64})
NUMBER = FLOAT | INTEGER
BITS = INTEGER | {torch.bool}

NORMAL_PEAK = (2 * math.pi) ** -0.5


@dataclass(frozen=True)
class Operation:
    gluon: str  # an expression over {0}, {1}, ...
    reference: Callable[..., torch.Tensor]
    dtypes: frozenset[torch.dtype]  # all operands share one of these
    compares: bool = False  # the result is bool
    jumps: bool = False  # the last bit of an operand can change the result by a whole step
    instructions: int = 1  # roughly, in the compiled code

    @property
    def arity(self) -> int:
        return sum(f"{{{index}}}" in self.gluon for index in range(3))


def _library(names: str, operands: str) -> dict[str, Operation]:
    return {
        name: Operation(f"libdevice.{name}({operands})", getattr(torch, name), FLOAT, instructions=30)
        for name in names.split()
    }


OPERATIONS = {
    "add": Operation("{0} + {1}", torch.add, NUMBER),
    "sub": Operation("{0} - {1}", torch.sub, NUMBER),
    "sub_exact": Operation("functions.sub_exact({0}, {1})", torch.sub, FLOAT),
    "mul": Operation("{0} * {1}", torch.mul, NUMBER),
    "div": Operation("{0} / {1}", torch.div, FLOAT, instructions=6),
    "div_exact": Operation("gl.div_rn({0}, {1})", torch.div, FLOAT, instructions=12),
    "quotient": Operation("{0} // {1}", lambda a, b: torch.div(a, b, rounding_mode="trunc"), INTEGER, instructions=20),
    "rest": Operation("{0} % {1}", torch.fmod, INTEGER, instructions=20),
    "fmod": Operation("libdevice.fmod({0}, {1})", torch.fmod, FLOAT, jumps=True, instructions=60),
    "abs": Operation("gl.abs({0})", torch.abs, NUMBER),
    "maximum": Operation("gl.maximum({0}, {1}, tl.PropagateNan.ALL)", torch.maximum, NUMBER),
    "minimum": Operation("gl.minimum({0}, {1}, tl.PropagateNan.ALL)", torch.minimum, NUMBER),
    **{
        name: Operation(f"{{0}} {symbol} {{1}}", getattr(torch, name), NUMBER, compares=True, jumps=True)
        for name, symbol in {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}.items()
    },
    "and": Operation("{0} & {1}", torch.bitwise_and, BITS),
    "or": Operation("{0} | {1}", torch.bitwise_or, BITS),
    "xor": Operation("{0} ^ {1}", torch.bitwise_xor, BITS),
    "shift_left": Operation("{0} << {1}", torch.bitwise_left_shift, INTEGER),  # by less than the type's width
    "shift_right": Operation("{0} >> {1}", torch.bitwise_right_shift, INTEGER),
    "where": Operation("gl.where({0}, {1}, {2})", torch.where, NUMBER | BITS),  # the first operand is bool
    "floor": Operation("gl.floor({0})", torch.floor, FLOAT, jumps=True),
    "ceil": Operation("gl.ceil({0})", torch.ceil, FLOAT, jumps=True),
    "trunc": Operation("libdevice.trunc({0})", torch.trunc, FLOAT, jumps=True),
    "round": Operation("libdevice.rint({0})", torch.round, FLOAT, jumps=True),
    **{
        name: Operation(f"gl.{name}({{0}})", getattr(torch, name), FLOAT, instructions=count)
        for name, count in {
            "exp": 5,
            "exp2": 1,
            "log": 25,
            "log2": 25,
            "sqrt": 1,
            "rsqrt": 1,
            "sin": 60,
            "cos": 60,
        }.items()
    },
    **{
        name: Operation(f"functions.{name}({{0}})", getattr(torch, name), FLOAT, instructions=count)
        for name, count in {"tanh": 1, "sigmoid": 4, "erf": 13}.items()
    },
    "exp_flushed": Operation("functions.exp_flushed({0})", torch.exp, FLOAT, instructions=2),
    "normal_cdf": Operation("functions.normal_cdf({0})", torch.special.ndtr, FLOAT, instructions=9),
    "normal_pdf": Operation(
        "functions.normal_pdf({0})", lambda x: (x * x / -2).exp() * NORMAL_PEAK, FLOAT, instructions=3
    ),
    **_library("expm1 log1p log10 tan asin acos atan sinh cosh asinh acosh atanh erfc", "{0}"),
    **_library("pow atan2 copysign hypot", "{0}, {1}"),
}

INDICES = ("batch", "row", "column")  # of each element in the product, as int32
GROUP_ROWS = 16  # those of one warp, so that a column reduction needs no barrier


@dataclass(frozen=True)
class Reduction:
    """Combines fp32 values within aligned groups: of a spec's `span` columns, or of GROUP_ROWS rows."""

    along_row: bool
    kind: str
    identity: float
    reference: Callable[..., torch.Tensor]

    @property
    def instructions(self) -> int:
        """A column lies in more threads than a row."""
        return 2 if self.along_row else 4


REDUCTIONS = {
    f"{axis}_{kind}": Reduction(axis == "row", kind, identity, reference)
    for axis in ("row", "column")
    for kind, identity, reference in (
        ("sum", 0.0, torch.sum),
        ("max", -math.inf, torch.amax),
        ("min", math.inf, torch.amin),
    )
}


PAIR_DISTANCES = (1, 8, 16, 32, 64, 128)  # at 2 and 4, another thread holds the other column


@dataclass(frozen=True)
class Pairing:
    """Pairs the columns whose indices differ in just the bit `distance`. No data moves between threads.

    A pair's lower column takes member `picks[0]` of the first operand's pair, its upper one `picks[1]` of the last's.
    """

    distance: int
    picks: tuple[int, int]

    @property
    def arity(self) -> int:
        return len(set(self.picks))


PAIRINGS = {
    f"{kind}_{distance}": Pairing(distance, picks)
    for distance in PAIR_DISTANCES
    for kind, picks in (("lower", (0, 0)), ("upper", (1, 1)), ("paired", (0, 1)))
}
