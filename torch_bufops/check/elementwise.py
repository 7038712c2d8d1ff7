"""Ops that compute each element from the elements in the same place: `arith`, `math` and their kin in `tt`."""

import operator
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from .faults import unsupported
from .formats import FORMATS, Format, NarrowFloat, format_of, unsigned
from .intrinsics import (
    C_FUNCTIONS,
    Function,
    count_leading_zeros,
    count_ones,
    libdevice_function,
    multiply_high,
    ptx_function,
)
from .ir import Op


def _as_unsigned(function: Function) -> Function:
    return lambda *operands: function(*map(unsigned, operands))


def _as_signed(values: np.ndarray) -> np.ndarray:
    return -values.astype(np.int8) if values.dtype == np.bool_ else values


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a - np.fmod(a, b)) // b


def _divide_up(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a // b + (a % b != 0)


def _divide_scalars(a: int, b: int) -> int:
    if b == 0:  # a GPU does not trap, and a kernel may well discard the result
        return 0
    return a // b if (a < 0) == (b < 0) else -(-a // b)


_MATH_NAMES = {"absf": "fabs", "absi": "abs", "powf": "pow", "fpowi": "pow", "ipowi": "pow", "roundeven": "rint"}

# Results are converted to the op's type afterwards, which rounds a float and wraps an integer.
_FUNCTIONS: dict[str, Function] = {
    **{f"math.{name}": function for name, function in C_FUNCTIONS.items() if not name.startswith("is")},
    **{f"math.{name}": C_FUNCTIONS[c_name] for name, c_name in _MATH_NAMES.items()},
    "math.ctlz": count_leading_zeros,
    "math.cttz": lambda x: count_ones(np.asarray(~x & (x - 1))),
    "math.ctpop": count_ones,
    "math.clampf": np.clip,
    "arith.addf": np.add,
    "arith.subf": np.subtract,
    "arith.mulf": np.multiply,
    "arith.divf": np.divide,
    "arith.remf": np.fmod,
    "arith.negf": np.negative,
    "arith.maximumf": np.maximum,
    "arith.minimumf": np.minimum,
    "arith.maxnumf": np.fmax,
    "arith.minnumf": np.fmin,
    "arith.addi": lambda a, b: a ^ b if a.dtype == np.bool_ else a + b,
    "arith.subi": lambda a, b: a ^ b if a.dtype == np.bool_ else a - b,
    "arith.muli": np.multiply,
    "arith.divsi": _divide,
    "arith.remsi": np.fmod,
    "arith.floordivsi": np.floor_divide,
    "arith.ceildivsi": _divide_up,
    "arith.divui": _as_unsigned(np.floor_divide),
    "arith.remui": _as_unsigned(np.remainder),
    "arith.ceildivui": _as_unsigned(_divide_up),
    "arith.andi": np.bitwise_and,
    "arith.ori": np.bitwise_or,
    "arith.xori": np.bitwise_xor,
    "arith.shli": np.left_shift,
    "arith.shrsi": np.right_shift,
    "arith.shrui": _as_unsigned(np.right_shift),
    "arith.maxsi": lambda a, b: np.maximum(_as_signed(a), _as_signed(b)),
    "arith.minsi": lambda a, b: np.minimum(_as_signed(a), _as_signed(b)),
    "arith.maxui": _as_unsigned(np.maximum),
    "arith.minui": _as_unsigned(np.minimum),
    "arith.extf": np.asarray,
    "arith.extsi": _as_signed,
    "arith.extui": unsigned,
    "arith.sitofp": _as_signed,
    "arith.uitofp": unsigned,
    "arith.index_cast": np.asarray,
    "arith.index_castui": unsigned,
    "tt.approx_divf": np.divide,
    "tt.precise_divf": np.divide,
    "tt.precise_sqrt": np.sqrt,
    "tt.mulhiui": _as_unsigned(multiply_high),
    "tt.ptr_to_int": np.asarray,
    "tt.int_to_ptr": np.asarray,
}

# Loop counters and ring positions dominate the op count, and NumPy takes microseconds over a scalar.
_SCALAR_FUNCTIONS: dict[str, Callable[[int, int], int]] = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
    "arith.divsi": _divide_scalars,
    "arith.remsi": lambda a, b: a - b * _divide_scalars(a, b) if b else 0,
    "arith.andi": operator.and_,
    "arith.ori": operator.or_,
    "arith.xori": operator.xor,
    "arith.maxsi": max,
    "arith.minsi": min,
}

_ORDERS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def _compare_integers(op: Op) -> Function:
    compare = _ORDERS[op.keyword[-2:]]
    return _as_unsigned(compare) if op.keyword[0] == "u" else lambda a, b: compare(_as_signed(a), _as_signed(b))


def _compare_floats(op: Op) -> Function:
    def unordered(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.isnan(a) | np.isnan(b)

    if op.keyword in ("ord", "uno"):
        return lambda a, b: unordered(a, b) == (op.keyword == "uno")
    if op.keyword in ("true", "false"):
        return lambda a, b: np.full(a.shape, op.keyword == "true")
    if op.keyword == "one":
        return lambda a, b: (a < b) | (a > b)
    compare = _ORDERS[op.keyword[1:]]
    return compare if op.keyword[0] == "o" else lambda a, b: compare(a, b) | unordered(a, b)


def _truncate_integer(op: Op) -> Function:
    return (lambda x: x & 1) if op.types[-1].element == "i1" else np.asarray


def _float_to_integer(op: Op) -> Function:
    """Saturates, as `cvt` does."""
    target = format_of(op.types[-1])
    if target is FORMATS["i1"]:
        return np.trunc
    limits = np.iinfo(target.raw if op.name == "arith.fptoui" else target.held)

    def convert(x: np.ndarray) -> np.ndarray:
        wide = np.nan_to_num(x.astype(np.float64))
        converted = np.maximum(wide, limits.min).astype(limits.dtype)
        return np.where(wide >= limits.max, limits.dtype.type(limits.max), converted)

    return convert


def _convert_float(op: Op) -> Function:
    target = format_of(op.types[-1])
    if "rtz" not in op.text and "toward_zero" not in op.text:
        return np.asarray
    if not isinstance(target, NarrowFloat):
        raise unsupported(f"rounding toward zero to {op.types[-1].element}")
    return target.round_toward_zero


def _bitcast(op: Op) -> Function:
    source, target = format_of(op.types[0]), format_of(op.types[-1])
    return lambda x: target.decode(np.asarray(source.encode(x)))


def _clamp(op: Op) -> Function:
    if op.attribute("propagateNan") == "all":
        return lambda x, low, high: np.minimum(np.maximum(x, low), high)
    return lambda x, low, high: np.fmin(np.fmax(x, low), high)


def _add_to_pointer(op: Op) -> Function:
    size = format_of(op.types[0].pointee).size
    return lambda address, offset: address + offset.astype(np.int64) * size


def _inline_assembly(op: Op) -> Function:
    function = ptx_function(op.text.split('"')[1])
    if len(op.results) != 1 or op.attribute("packed_element") != "1":
        raise unsupported("inline assembly with packed elements or several results")
    return function or (lambda *_: np.zeros(op.types[-1].shape or ()))


_BUILDERS: dict[str, Callable[[Op], Function]] = {
    "arith.cmpi": _compare_integers,
    "arith.cmpf": _compare_floats,
    "arith.trunci": _truncate_integer,
    "arith.fptosi": _float_to_integer,
    "arith.fptoui": _float_to_integer,
    "arith.truncf": _convert_float,
    "tt.fp_to_fp": _convert_float,
    "arith.bitcast": _bitcast,
    "tt.bitcast": _bitcast,
    "tt.clampf": _clamp,
    "tt.addptr": _add_to_pointer,
    "tt.extern_elementwise": lambda op: libdevice_function(op.attribute("symbol")),
    "tt.elementwise_inline_asm": _inline_assembly,
    **dict.fromkeys(("math.isnan", "math.isinf", "math.isfinite"), lambda op: C_FUNCTIONS[op.name[5:]]),
}


def constant(op: Op) -> Any:
    """The value of an `arith.constant`."""
    literal = re.sub(r"^\{.*?\} ", "", op.text).removeprefix("dense<").removesuffix(">")
    if not op.types:
        return literal == "true"
    target, shape = format_of(op.types[0]), op.types[0].shape
    if literal.startswith('"'):
        raise unsupported("a constant tensor given as raw bytes")
    values = np.array([_number(word, target) for word in re.findall(r"[^\[\], ]+", literal)], target.held)
    if shape is None:
        return target.scalar(values[0])
    return np.broadcast_to(values[0], shape) if values.size == 1 else values.reshape(shape)


def _number(word: str, target: Format) -> Any:
    if word in ("true", "false"):
        return word == "true"
    if word.startswith("0x"):
        return target.decode(np.array(int(word, 16), target.raw))
    return target.round(float(word) if target.is_float else int(word))


def build(op: Op, lanes: bool) -> Function | None:
    """The function of the op's operands, or None if this is no elementwise op.

    With `lanes`, arrays stand in for the op's scalars: the body of a reduction runs on whole slices at once.
    """
    if op.name == "arith.select":
        on_tiles = lanes or (len(op.types) == 2 and op.types[0].shape is not None)
        return np.where if on_tiles else lambda condition, a, b: a if condition else b
    if op.name not in _FUNCTIONS and op.name not in _BUILDERS:
        return None
    if not lanes and op.types[-1].shape is None and (shortcut := _scalar_shortcut(op)):
        return shortcut

    function = _FUNCTIONS.get(op.name) or _BUILDERS[op.name](op)
    target = _result_format(op)
    convert = np.asarray if op.name.endswith("bitcast") else target.round  # rounding would saturate an fp8 infinity
    if op.types[-1].shape is not None:
        return lambda *operands: convert(function(*operands))
    # Types that are not printed repeat the first.
    sources = [format_of(op.types[i if i < len(op.types) else 0]).held for i in range(len(op.operands))]
    finish = np.asarray if lanes else target.scalar
    return lambda *operands: finish(convert(function(*map(np.asarray, operands, sources))))


def _result_format(op: Op) -> Format:
    if op.name.startswith(("arith.cmp", "math.is")):
        return FORMATS["i1"]
    return format_of(op.types[0 if op.name in ("tt.addptr", "math.fpowi") else -1])


def _scalar_shortcut(op: Op) -> Function | None:
    element = op.types[0].element
    if element == "i1":
        return _SCALAR_FUNCTIONS[op.name] if op.name in ("arith.andi", "arith.ori", "arith.xori") else None
    if op.name == "arith.cmpi" and op.keyword[0] != "u":
        return _ORDERS[op.keyword[-2:]]
    if op.name == "arith.extsi":
        return int
    half = 1 << (8 * format_of(element).size - 1)
    mask = 2 * half - 1
    if op.name in _SCALAR_FUNCTIONS:
        function = _SCALAR_FUNCTIONS[op.name]
        return lambda a, b: ((function(a, b) + half) & mask) - half
    if op.name in ("arith.divui", "arith.remui"):
        divide = operator.floordiv if op.name == "arith.divui" else operator.mod
        return lambda a, b: ((divide(a & mask, b & mask) + half) & mask) - half if b else 0
    return None
