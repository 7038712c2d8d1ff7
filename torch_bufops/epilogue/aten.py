"""What each elementwise ATen operator means in the epilogue IR, with eager's type promotion."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch

from ..toolchain.torch_private import real_tensors
from .builder import Builder, Unsupported, Value, working_dtype
from .spec import Number
from .table import OPERATIONS


@dataclass(frozen=True)
class Term:
    """A tensor operand: its value in the program, and a tensor with its dtype and rank."""

    value: Value
    example: torch.Tensor


Argument = Term | Number
_signature_of = cache(inspect.signature)


@dataclass(frozen=True)
class Call:
    """One operator call being translated."""

    build: Builder
    dtype: torch.dtype  # of the result
    explicit: bool  # the user wrote it, rather than a decomposition

    def read(self, argument: Argument, dtype: torch.dtype | None = None) -> Value:
        working = working_dtype(dtype or self.dtype)
        if isinstance(argument, Term):
            return self.build.cast(argument.value, working)
        return self.build.constant(argument, working)

    def exact(self, argument: Argument, dtype: torch.dtype | None = None) -> Value:
        """The very number that eager holds, for an operation where a last bit decides a whole step."""
        dtype = dtype or self.dtype
        if isinstance(argument, Term):
            return self.build.rounded(self.build.rounded(argument.value, argument.example.dtype), dtype)
        return self.read(_round(argument, dtype), dtype)

    def truth(self, argument: Argument) -> Value:
        return self.exact(argument, torch.bool)


def translate(
    build: Builder, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], dtype: torch.dtype, explicit: bool
) -> Value:
    """Append `target(*args, **kwargs)`, whose result has `dtype`. Raises Unsupported for what has no translation."""
    rule = _RULES.get(operator_name(target))
    if rule is None:
        raise Unsupported("it is not an elementwise operation that the epilogue knows")
    for argument in (*args, *kwargs.values()):
        if isinstance(argument, complex) or (type(argument) is int and abs(argument) >= 2**63):
            raise Unsupported(f"the epilogue has no constant like {argument}")
    try:
        bound = _signature_of(rule).bind(Call(build, dtype, explicit), *args, **kwargs)
    except TypeError as mismatch:
        raise Unsupported(f"the epilogue does not know this form of it ({mismatch})") from None
    return build.cast(rule(*bound.args, **bound.kwargs), working_dtype(dtype))


def is_known(target: Any) -> bool:
    return operator_name(target) in _RULES


def operator_name(target: Any) -> str:
    """The name of an ATen or prims operator without its overload, or "" for any other callable."""
    return target.overloadpacket.__name__ if getattr(target, "namespace", None) in ("aten", "prims") else ""


def _round(number: Number, dtype: torch.dtype) -> Number:
    """Round to a narrow float type, without a tensor: this runs under a fake tensor mode."""
    if not dtype.is_floating_point or not number or not math.isfinite(number):
        return number
    info = torch.finfo(dtype)
    step = max(2.0 ** (math.frexp(number)[1] - 1), info.smallest_normal) * info.eps
    nearest = round(number / step) * step
    return math.copysign(math.inf if abs(nearest) > info.max else nearest, number)


def _unary(op: str, call: Call, x: Term) -> Value:
    if op == "abs" and call.dtype in (torch.bool, torch.uint8):
        return call.read(x)
    if not OPERATIONS[op].jumps:
        return call.build(op, call.read(x))
    return call.build(op, call.exact(x)) if call.dtype.is_floating_point else call.read(x)


_ON_BOOLS = {"add": "or", "mul": "and", "maximum": "or", "minimum": "and"}


def _binary(op: str, call: Call, x: Argument, y: Argument) -> Value:
    return call.build(_ON_BOOLS.get(op, op) if call.dtype == torch.bool else op, call.read(x), call.read(y))


def _sum(op: str, call: Call, x: Argument, y: Argument, alpha: Number = 1) -> Value:
    if alpha == 1:
        return _binary(op, call, x, y)
    return call.build(op, call.read(x), call.build("mul", call.read(y), alpha))


def _compare(op: str, call: Call, x: Argument, y: Argument) -> Value:
    common = torch.result_type(*(each.example if isinstance(each, Term) else each for each in (x, y)))  # type: ignore[arg-type]
    common = torch.uint8 if common == torch.bool else common
    return call.build(op, call.exact(x, common), call.exact(y, common))


def _logical(op: str, call: Call, x: Term, y: Argument = True) -> Value:
    return call.build(op, call.truth(x), call.truth(y))


def _invert(call: Call, x: Term) -> Value:
    return call.build("xor", call.read(x), 255 if call.dtype == torch.uint8 else -1)


def _negate(call: Call, x: Term) -> Value:
    # 0 - x would lose the sign of a floating zero.
    return call.build("mul", call.read(x), -1) if call.dtype.is_floating_point else call.build("sub", 0, call.read(x))


def _truncated_rest(build: Builder, x: Value, y: Value) -> tuple[Value, Value]:
    """C's remainder, and where its sign differs from the divisor's."""
    rest = build("fmod" if x.dtype.is_floating_point else "rest", x, y)
    return rest, build("and", build("ne", rest, 0), build("xor", build("lt", rest, 0), build("lt", y, 0)))


def _fmod(call: Call, x: Argument, y: Argument) -> Value:
    return _truncated_rest(call.build, call.exact(x), call.exact(y))[0]


def _remainder(call: Call, x: Argument, y: Argument) -> Value:
    rest, differs = _truncated_rest(call.build, call.exact(x), divisor := call.exact(y))
    return call.build("where", differs, call.build("add", rest, divisor), rest)


def _divide(call: Call, x: Argument, y: Argument, *, rounding_mode: str | None = None) -> Value:
    build = call.build
    if rounding_mode is None:
        return build("div", call.read(x), call.read(y))
    dividend, divisor = call.exact(x), call.exact(y) if isinstance(y, Term) else call.read(y)
    rest, differs = _truncated_rest(build, dividend, divisor)
    borrow = build.cast(differs, dividend.dtype)
    if not call.dtype.is_floating_point:
        quotient = build("quotient", dividend, divisor)
        return quotient if rounding_mode == "trunc" else build("sub", quotient, borrow)
    ratio = build("div_exact", dividend, divisor)
    if rounding_mode == "trunc":
        return build("trunc", build.rounded(ratio, call.dtype))
    whole = build("round", build("div_exact", build("sub", dividend, rest), divisor))
    return build("where", build("eq", divisor, 0), ratio, build("copysign", build("sub", whole, borrow), ratio))


def _power(call: Call, x: Argument, y: Argument) -> Value:
    build, base = call.build, call.read(x)
    if isinstance(y, Term) or not (y in (0.5, -0.5) or (y != 0 and y in range(-2, 9))):
        return build("pow", base, call.read(y))
    if y in (0.5, -0.5):
        return build("sqrt" if y > 0 else "rsqrt", base)
    product = call.read(1)
    for _ in range(int(abs(y))):
        product = build("mul", product, base)
    return build("div", 1, product) if y < 0 else product


def _clamp(call: Call, x: Term, min: Argument | None = None, max: Argument | None = None) -> Value:
    value = call.read(x) if min is None else call.build("maximum", call.read(x), call.read(min))
    return value if max is None else call.build("minimum", value, call.read(max))


def _sign(call: Call, x: Term) -> Value:
    value = call.exact(x)
    positive, negative = (call.build.cast(call.build(op, value, 0), value.dtype) for op in ("gt", "lt"))
    return call.build("sub", positive, negative)


def _is_nan(call: Call, x: Term) -> Value:
    value = call.read(x, torch.float32)
    return call.build("ne", value, value)


def _convert(call: Call, x: Term, dtype: torch.dtype) -> Value:
    if dtype.is_floating_point and dtype.itemsize == 1:
        return _to_fp8(call.build, call.build.cast(call.exact(x, x.example.dtype), torch.float32), dtype)
    if not dtype.is_floating_point:
        return call.exact(x)
    # A decomposition narrows only to restore its operator's dtype. A cast that the user wrote is meant to round.
    return call.build.rounded(x.value, dtype) if call.explicit else call.read(x)


def _to_fp8(build: Builder, value: Value, dtype: torch.dtype) -> Value:
    """The GPU saturates. Eager overflows to infinity or NaN, except where newer releases saturate too."""
    largest = torch.finfo(dtype).max
    if max(map(abs, build.bounds(value))) <= largest:  # which every wider float holds, so no rounding passes it
        return build.cast(value, dtype)  # mending the overflows takes many registers
    with real_tensors(torch.device("cpu")):
        overflowed = int(torch.tensor(2 * largest, device="cpu").to(dtype).view(torch.uint8))
    half_step = 2.0 ** (math.frexp(largest)[1] - 2) * torch.finfo(dtype).eps
    # A tie rounds to the even neighbour, which is the largest number in e4m3 and beyond it in e5m2.
    beyond = build("gt" if dtype == torch.float8_e4m3fn else "ge", build("abs", value), largest + half_step)
    bits = build.bitcast(build.cast(value, dtype), torch.uint8)
    return build.bitcast(build("where", beyond, build("or", build("and", bits, 0x80), overflowed), bits), dtype)


def _bitcast(call: Call, x: Term, dtype: torch.dtype) -> Value:
    return call.build.bitcast(call.build.cast(x.value, x.example.dtype), dtype)


def _shift(op: str, call: Call, x: Argument, y: Argument) -> Value:
    """A count that is negative or too large shifts every bit out."""
    build, value, count, last = call.build, call.read(x), call.read(y), 8 * call.dtype.itemsize - 1
    within = build("and", build("ge", count, 0), build("le", count, last))
    shifted = build(op, value, build("where", within, count, last))
    return shifted if op == "shift_right" and call.dtype.is_signed else build("where", within, shifted, 0)


def _full(call: Call, size: Any, fill_value: Number, **placement: Any) -> Value:
    return call.exact(fill_value)


_SAME_NAME = "abs floor ceil trunc round exp exp2 expm1 log log2 log10 log1p sqrt rsqrt tanh sigmoid erf erfc"
_TRIGONOMETRY = "sin cos tan asin acos atan sinh cosh asinh acosh atanh"

_RULES: dict[str, Callable[..., Value]] = {
    **{name: partial(_unary, name) for name in f"{_SAME_NAME} {_TRIGONOMETRY}".split()},
    **{name: partial(_binary, name) for name in ("mul", "maximum", "minimum", "atan2", "copysign", "hypot")},
    **{name: partial(_sum, name) for name in ("add", "sub")},
    **{name: partial(_compare, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{f"bitwise_{name}": partial(_binary, name) for name in ("and", "or", "xor")},
    **{f"logical_{name}": partial(_logical, name) for name in ("and", "or", "xor")},
    **{name: partial(_shift, "shift_left") for name in ("bitwise_left_shift", "__lshift__")},
    **{name: partial(_shift, "shift_right") for name in ("bitwise_right_shift", "__rshift__")},
    "view": _bitcast,  # the other forms of view move no data, and never get here
    "logical_not": partial(_logical, "xor"),
    "bitwise_not": _invert,
    "neg": _negate,
    "div": _divide,
    "true_divide": _divide,
    "floor_divide": partial(_divide, rounding_mode="floor"),
    "fmod": _fmod,
    "remainder": _remainder,
    "reciprocal": lambda call, x: _divide(call, 1, x),
    "pow": _power,
    "square": lambda call, x: _power(call, x, 2),
    "fma": lambda call, x, y, z: call.build("add", _binary("mul", call, x, y), call.read(z)),
    "addcmul": lambda call, x, y, z, *, value=1: call.build(
        "add", call.read(x), call.build("mul", _binary("mul", call, y, z), value)
    ),
    "addcdiv": lambda call, x, y, z, *, value=1: call.build(
        "add", call.read(x), call.build("mul", _divide(call, y, z), value)
    ),
    "relu": lambda call, x: _clamp(call, x, 0),
    "clamp": _clamp,
    "clamp_min": lambda call, x, min: _clamp(call, x, min),
    "clamp_max": lambda call, x, max: _clamp(call, x, None, max),
    "where": lambda call, condition, x, y: call.build("where", call.truth(condition), call.read(x), call.read(y)),
    "sign": _sign,
    "isnan": _is_nan,
    "isinf": lambda call, x: call.build("eq", call.build("abs", call.exact(x, torch.float32)), math.inf),
    "convert_element_type": _convert,
    "full": _full,
    "scalar_tensor": lambda call, number, **placement: _full(call, (), number),
}
