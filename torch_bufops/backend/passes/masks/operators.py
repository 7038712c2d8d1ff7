"""The op table: for each ATen op, its result's element at an index.

A rule takes the result, an index into it, and the op's arguments by their names in the schema. Tensors arrive as
`SymbolicTensor` and integers as `Linear`. A rule that cannot be exact raises `Unknown`.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch

from .elements import (
    Element,
    Index,
    SymbolicTensor,
    Value,
    apply,
    boolean,
    cast,
    choose,
    exactly,
    integer,
    single,
    truth,
    where,
)
from .logic import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Formula,
    Linear,
    Unknown,
    all_of,
    always,
    any_index,
    any_of,
    at_least,
    equal,
    negate,
    never,
)

Arguments = dict[str, Any]
Rule = Callable[[SymbolicTensor, Index, Arguments], Element]
RULES: dict[str, Rule] = {}

# Index arithmetic within these bounds is far from overflowing int64.
MAX_FACTOR = 2**20
MAX_OFFSET = 2**48


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _read(operand: Any, index: Index) -> Element:
    if isinstance(operand, SymbolicTensor):
        return operand.broadcast_at(index)
    if isinstance(operand, Linear | float):
        return single(operand)
    raise Unknown(f"an argument of type {type(operand).__name__}")


def _read_as(operand: Any, index: Index, dtype: torch.dtype) -> Element:
    element = _read(operand, index)
    return element if isinstance(operand, SymbolicTensor) and operand.dtype == dtype else cast(element, dtype)


def _axis(dim: Linear, tensor: SymbolicTensor) -> int:
    if not tensor.shape:
        raise Unknown("a tensor without dimensions")
    return dim.constant() % len(tensor.shape)


def _replaced(index: Index, axis: int, position: Linear) -> Index:
    return (*index[:axis], position, *index[axis + 1 :])


def _from_start(position: Linear, size: Linear) -> Linear:
    """Resolve a position that counts from the end when it is negative."""
    if always(at_least(position, 0)):
        return position
    if always(all_of([at_least(-position, 1), at_least(position + size, 0)])):
        return position + size
    raise Unknown("a position of unknown sign")


def _without_overflow(term: Linear) -> Linear:
    if abs(term.offset) > MAX_OFFSET or any(v.origin or abs(factor) > MAX_FACTOR for v, factor in term.terms):
        raise Unknown("integers that may overflow")
    return term


# Tensors made from nothing


def _filled(value: Callable[[Arguments], Any]) -> Rule:
    return lambda result, index, arguments: _read_as(value(arguments), index, result.dtype)


_rule("ones", "ones_like", "new_ones")(_filled(lambda _: ONE))
_rule("zeros", "zeros_like", "new_zeros", "zero")(_filled(lambda _: ZERO))
_rule("full", "full_like", "new_full")(_filled(lambda arguments: arguments["fill_value"]))
_rule("fill")(_filled(lambda arguments: arguments["value"]))
_rule("scalar_tensor")(_filled(lambda arguments: arguments["s"]))


@_rule("arange")
def _arange(result: SymbolicTensor, index: Index, arguments: Arguments) -> Element:
    start, step = integer(arguments.get("start", ZERO)), integer(arguments.get("step", ONE))
    return single(exactly(_without_overflow(start + index[0] * step), result.dtype))


@_rule("eye")
def _eye(result: SymbolicTensor, index: Index, arguments: Arguments) -> Element:
    return cast(boolean(equal(*index)), result.dtype)


# Ops that move elements


@_rule("alias", "clone", "detach", "expand", "lift_fresh", "lift_fresh_copy")
def _same(result: SymbolicTensor, index: Index, arguments: Arguments) -> Element:
    return _read_as(arguments["self"], index, result.dtype)


@_rule("view", "_unsafe_view", "reshape", "squeeze", "unsqueeze")
def _reshape(result: SymbolicTensor, index: Index, arguments: Arguments) -> Element:
    source = arguments["self"]
    if source.dtype != result.dtype:
        raise Unknown("reinterpreted bits")
    axes = [axis for axis, size in enumerate(source.shape) if size != ONE]
    positions = [(position, size) for position, size in zip(index, result.shape, strict=True) if size != ONE]
    source_index = [ZERO] * len(source.shape)
    # From the innermost dimension outwards, pair up runs of dimensions that hold equally many elements.
    while axes and positions:
        run = [axes.pop()]
        source_count = source.shape[run[0]]
        flat, count = positions.pop()
        while count != source_count:
            if positions and count.is_constant and (not source_count.is_constant or count.offset < source_count.offset):
                position, size = positions.pop()
                flat, count = flat + position * count, size * count
            elif axes and source_count.is_constant:
                run.append(axes.pop())
                source_count *= source.shape[run[-1]]
            else:
                raise Unknown("dynamic sizes merged or split")
        for axis in run[:-1]:
            inner = source.shape[axis].constant()
            source_index[axis], flat = flat % inner, flat // inner
        source_index[run[-1]] = flat
    if axes or positions:
        raise Unknown("dynamic sizes merged or split")
    return source.at(tuple(source_index))


@_rule("permute")
def _permute(result: SymbolicTensor, index: Index, arguments: Arguments) -> Element:
    axes = [_axis(dim, result) for dim in arguments["dims"]]
    return arguments["self"].at(tuple(index[axes.index(axis)] for axis in range(len(index))))


@_rule("transpose", "t")
def _transpose(result: SymbolicTensor, index: Index, arguments: Arguments) -> Element:
    first, second = _axis(arguments.get("dim0", ZERO), result), _axis(arguments.get("dim1", -ONE), result)
    return arguments["self"].at(_replaced(_replaced(index, first, index[second]), second, index[first]))


@_rule("flip")
def _flip(result: SymbolicTensor, index: Index, arguments: Arguments) -> Element:
    for axis in (_axis(dim, result) for dim in arguments["dims"]):
        index = _replaced(index, axis, result.shape[axis] - 1 - index[axis])
    return arguments["self"].at(index)


@_rule("slice")
def _slice(result: SymbolicTensor, index: Index, arguments: Arguments) -> Element:
    source, axis = arguments["self"], _axis(arguments["dim"], result)
    start = _from_start(arguments["start"] or ZERO, source.shape[axis])
    return source.at(_replaced(index, axis, start + index[axis] * arguments["step"]))


@_rule("select")
def _select(result: SymbolicTensor, index: Index, arguments: Arguments) -> Element:
    source = arguments["self"]
    axis = _axis(arguments["dim"], source)
    return source.at((*index[:axis], _from_start(arguments["index"], source.shape[axis]), *index[axis:]))


@_rule("repeat")
def _repeat(result: SymbolicTensor, index: Index, arguments: Arguments) -> Element:
    source = arguments["self"]
    added = len(index) - len(source.shape)
    dimensions = zip(index[added:], result.shape[added:], source.shape, strict=True)
    return source.at(tuple(i if size == period else i % period.constant() for i, size, period in dimensions))


@_rule("cat")
def _cat(result: SymbolicTensor, index: Index, arguments: Arguments) -> Element:
    axis = _axis(arguments["dim"], result)
    position, options = index[axis], []
    for piece in arguments["tensors"]:
        if ZERO in piece.shape:
            continue
        inside = all_of([at_least(position, 0), at_least(piece.shape[axis] - 1, position)])
        if not never(inside):
            options.append((inside, _read_as(piece, _replaced(index, axis, position), result.dtype)))
        position -= piece.shape[axis]
    return choose(options)


@_rule("stack")
def _stack(result: SymbolicTensor, index: Index, arguments: Arguments) -> Element:
    axis = _axis(arguments["dim"], result)
    others = index[:axis] + index[axis + 1 :]
    return choose(
        (equal(index[axis], Linear(place)), _read_as(piece, others, result.dtype))
        for place, piece in enumerate(arguments["tensors"])
    )


@_rule("index")
def _index(result: SymbolicTensor, index: Index, arguments: Arguments) -> Element:
    source = arguments["self"]
    selectors = {axis: tensor for axis, tensor in enumerate(arguments["indices"]) if tensor is not None}
    if any(selector.dtype not in (torch.int32, torch.int64) for selector in selectors.values()):
        raise Unknown("a boolean index")
    # The selectors' common shape takes their place if they are adjacent, and comes first if they are not.
    start = min(selectors) if max(selectors) - min(selectors) + 1 == len(selectors) else 0
    stop = start + max(len(selector.shape) for selector in selectors.values())

    def pick(*positions: Value) -> Element:
        selected, others = dict(zip(selectors, positions, strict=True)), iter(index[:start] + index[stop:])
        return source.at(
            tuple(
                _from_start(integer(selected[axis]), size) if axis in selected else next(others)
                for axis, size in enumerate(source.shape)
            )
        )

    return apply(pick, *(selector.broadcast_at(index[start:stop]) for selector in selectors.values()))


@_rule("tril")
def _tril(result: SymbolicTensor, index: Index, arguments: Arguments) -> Element:
    kept = at_least(index[-2] + arguments["diagonal"], index[-1])
    return where(kept, arguments["self"].at(index), cast(single(ZERO), result.dtype))


@_rule("triu")
def _triu(result: SymbolicTensor, index: Index, arguments: Arguments) -> Element:
    kept = at_least(index[-1], index[-2] + arguments["diagonal"])
    return where(kept, arguments["self"].at(index), cast(single(ZERO), result.dtype))


@_rule("cumsum")
def _cumsum(result: SymbolicTensor, index: Index, arguments: Arguments) -> Element:
    """Exact where every summand is the same integer."""
    axis = _axis(arguments["dim"], result)
    if result.dtype == torch.bool or not always(at_least(result.shape[axis], 1)):
        raise Unknown("a boolean or empty sum")
    summand = _read_as(arguments["self"], _replaced(index, axis, any_index(result.shape[axis])), result.dtype)
    values = {integer(value) for condition, value in summand if not never(condition)}
    if len(values) != 1 or not (step := values.pop()).is_constant:
        raise Unknown("summands that vary")
    return single(exactly(_without_overflow((index[axis] + 1) * step), result.dtype))


# Elementwise ops


def _elementwise(*names: str) -> Callable[[Rule], Rule]:
    """Register a rule whose result, even when unknown, varies only where its operands do."""

    def register(rule: Rule) -> Rule:
        def with_fallback(result: SymbolicTensor, index: Index, arguments: Arguments) -> Element:
            try:
                return rule(result, index, arguments)
            except Unknown as obstacle:
                operands = tuple(a.broadcast_at(index) for a in arguments.values() if isinstance(a, SymbolicTensor))
                return result.function_of(operands, f"{result.origin}, with {obstacle}")

        return _rule(*names)(with_fallback)

    return register


_elementwise("_to_copy")(_filled(lambda arguments: arguments["self"]))
_elementwise("copy")(_filled(lambda arguments: arguments["src"]))


@_elementwise("where")
def _where(result: SymbolicTensor, index: Index, arguments: Arguments) -> Element:
    chosen, otherwise = (_read_as(arguments[name], index, result.dtype) for name in ("self", "other"))
    return where(truth(_read(arguments["condition"], index)), chosen, otherwise)


@_elementwise("masked_fill")
def _masked_fill(result: SymbolicTensor, index: Index, arguments: Arguments) -> Element:
    chosen, otherwise = (_read_as(arguments[name], index, result.dtype) for name in ("value", "self"))
    return where(truth(_read(arguments["mask"], index)), chosen, otherwise)


def _operands(arguments: Arguments) -> list[Any]:
    return [arguments[name] for name in ("self", "other") if name in arguments]


def _promoted(operands: list[Any], index: Index, function: Callable[..., Element]) -> Element:
    """Apply `function` to operands that stay exact in whichever of their types PyTorch promotes them to."""
    dtypes = [operand.dtype for operand in operands if isinstance(operand, SymbolicTensor)]
    floating = [dtype for dtype in dtypes if dtype.is_floating_point]
    if not floating and any(isinstance(operand, float) for operand in operands):
        floating = [torch.get_default_dtype()]

    def promote(value: Value) -> Value:
        for dtype in floating or dtypes:
            value = exactly(value, dtype)
        return value

    return apply(lambda *values: function(*map(promote, values)), *(_read(operand, index) for operand in operands))


def _at_least(left: Any, right: Any) -> Formula:
    if isinstance(left, Linear):
        # Settled here, a comparison such as `row >= 0` leaves no false dependence on the row.
        formula = at_least(left, right)
        return TRUE if always(formula) else FALSE if never(formula) else formula
    return TRUE if left >= right else FALSE


def _comparison(holds: Callable[[Any, Any], Formula]) -> Rule:
    def rule(result: SymbolicTensor, index: Index, arguments: Arguments) -> Element:
        return cast(_promoted(_operands(arguments), index, lambda a, b: boolean(holds(a, b))), result.dtype)

    return rule


def _logical(connective: Callable[..., Formula], *, bitwise: bool) -> Rule:
    def rule(result: SymbolicTensor, index: Index, arguments: Arguments) -> Element:
        if bitwise and result.dtype != torch.bool:
            raise Unknown("the bits of an integer")
        return cast(boolean(connective(*(truth(_read(o, index)) for o in _operands(arguments)))), result.dtype)

    return rule


def _arithmetic(function: Callable[..., Element]) -> Rule:
    def rule(result: SymbolicTensor, index: Index, arguments: Arguments) -> Element:
        if arguments.get("alpha", ONE) != ONE or arguments.get("rounding_mode", "floor") != "floor":
            raise Unknown("a scale or a rounding mode")

        def checked(value: Value) -> Element:
            return single(exactly(_without_overflow(value) if isinstance(value, Linear) else value, result.dtype))

        element = _promoted(_operands(arguments), index, function)
        return cast(element, torch.bool) if result.dtype == torch.bool else apply(checked, element)

    return rule


def _of_values(function: Callable[..., Value]) -> Rule:
    return _arithmetic(lambda *values: single(function(*values)))


def _larger(left: Any, right: Any) -> Element:
    return where(_at_least(left, right), single(left), single(right))


@_elementwise("div")
def _div(result: SymbolicTensor, index: Index, arguments: Arguments) -> Element:
    if "rounding_mode" not in arguments:
        raise Unknown("true division")
    return RULES["floor_divide"](result, index, arguments)


_COMPARISONS: dict[str, Callable[[Any, Any], Formula]] = {
    "ge": _at_least,
    "le": lambda a, b: _at_least(b, a),
    "gt": lambda a, b: negate(_at_least(b, a)),
    "lt": lambda a, b: negate(_at_least(a, b)),
    "eq": lambda a, b: all_of([_at_least(a, b), _at_least(b, a)]),
    "ne": lambda a, b: negate(all_of([_at_least(a, b), _at_least(b, a)])),
}
_CONNECTIVES: dict[str, Callable[..., Formula]] = {
    "not": negate,
    "and": lambda a, b: all_of([a, b]),
    "or": lambda a, b: any_of([a, b]),
    "xor": lambda a, b: any_of([all_of([a, negate(b)]), all_of([negate(a), b])]),
}
_ARITHMETIC: dict[str, Rule] = {
    "add": _of_values(operator.add),
    "sub": _of_values(operator.sub),
    "rsub": _of_values(lambda a, b: b - a),
    "mul": _of_values(operator.mul),
    "neg": _of_values(operator.neg),
    "floor_divide": _of_values(lambda a, b: integer(a) // integer(b).constant()),
    "remainder": _of_values(lambda a, b: integer(a) % integer(b).constant()),
    "abs": _arithmetic(lambda a: _larger(a, -a)),
    "maximum": _arithmetic(_larger),
    "minimum": _arithmetic(lambda a, b: where(_at_least(a, b), single(b), single(a))),
}

for _name, _holds in _COMPARISONS.items():
    _elementwise(_name)(_comparison(_holds))
for _name, _connective in _CONNECTIVES.items():
    _elementwise(f"logical_{_name}")(_logical(_connective, bitwise=False))
    _elementwise(f"bitwise_{_name}")(_logical(_connective, bitwise=True))
for _name, _computation in _ARITHMETIC.items():
    _elementwise(_name)(_computation)
