"""The abstract domain: one element of a tensor as an exact function of its index."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field

import sympy
import torch

from ....toolchain.sizes import bounds_of, expression_of
from ....toolchain.tracing import rounded
from .logic import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Formula,
    Linear,
    Unknown,
    Variable,
    all_of,
    always,
    any_of,
    at_least,
    equal,
    inequalities,
    negate,
)

MAX_CASES = 16

# An integer (booleans are 0 and 1), a floating-point constant, or floating-point data.
Value = Linear | float | Variable
# Values under conditions, of which exactly one holds.
Element = tuple[tuple[Formula, Value], ...]
Index = tuple[Linear, ...]


@dataclass(eq=False)
class SymbolicTensor:
    """A tensor's contents at one moment. Without `compute` they are arbitrary, for the reason in `origin`."""

    shape: Index
    dtype: torch.dtype
    origin: str
    compute: Callable[[SymbolicTensor, Index], Element] | None = None
    depth: int = 0
    _elements: dict[Index, Element] = field(default_factory=dict)
    _data: dict[Hashable, Variable] = field(default_factory=dict)

    def at(self, index: Index) -> Element:
        if index not in self._elements:
            self._elements[index] = self._evaluate(index)
        return self._elements[index]

    def broadcast_at(self, index: Index) -> Element:
        trailing = index[len(index) - len(self.shape) :]
        return self.at(tuple(ZERO if size == ONE else i for i, size in zip(trailing, self.shape, strict=True)))

    def elements_read(self) -> list[tuple[Index, Element]]:
        return list(self._elements.items())

    def function_of(self, arguments: tuple[Element, ...], origin: str) -> Element:
        """An element of which only this is known: equal `arguments` give equal values."""
        if arguments not in self._data:
            variables = frozenset().union(*map(dependencies, arguments))
            self._data[arguments] = Variable(object(), arguments=variables, origin=origin)
        variable = self._data[arguments]
        if self.dtype == torch.bool:
            return boolean(at_least(variable.term, 1))
        return single(variable if self.dtype.is_floating_point or self.dtype.is_complex else variable.term)

    def _evaluate(self, index: Index) -> Element:
        origin = self.origin
        if self.compute is not None:
            try:
                return self.compute(self, index)
            except Unknown as obstacle:
                origin = f"{origin}, with {obstacle}"
        return self.function_of(tuple(map(single, index)), origin)


def linear_size(size: int | torch.SymInt) -> Linear:
    """A size as a term. Its variables are bounded by what the graph's guards already check."""
    if isinstance(size, int):
        return Linear(int(size))
    expression = sympy.expand(expression_of(size))
    parts = expression.as_coefficients_dict()
    if not all(factor.is_Integer for factor in parts.values()):
        parts = {expression: 1}
    total = Linear(int(parts.pop(1, 0)))
    for part, factor in parts.items():
        lower, upper = (None if bound is None else Linear(bound) for bound in bounds_of(part, size))
        total += Variable(part, lower, upper).term * int(factor)
    return total


def single(value: Value) -> Element:
    return ((TRUE, value),)


def cases(pairs: Iterable[tuple[Formula, Value]]) -> Element:
    conditions: dict[Value, list[Formula]] = {}
    for condition, value in pairs:
        if condition != FALSE:
            conditions.setdefault(value, []).append(condition)
    if not 0 < len(conditions) <= MAX_CASES:
        raise Unknown("too many cases, or a position out of range")
    if len(conditions) == 1:
        return single(next(iter(conditions)))
    return tuple((any_of(alternatives), value) for value, alternatives in conditions.items())


def boolean(formula: Formula) -> Element:
    return cases([(formula, ONE), (negate(formula), ZERO)])


def choose(options: Iterable[tuple[Formula, Element]]) -> Element:
    return cases((all_of([outer, inner]), value) for outer, element in options for inner, value in element)


def where(condition: Formula, chosen: Element, otherwise: Element) -> Element:
    return choose([(condition, chosen), (negate(condition), otherwise)])


def apply(function: Callable[..., Element], *elements: Element) -> Element:
    """Lift a function of values to elements."""
    return choose(
        (all_of(condition for condition, _ in combination), function(*(value for _, value in combination)))
        for combination in itertools.product(*elements)
    )


def truth(element: Element) -> Formula:
    """When the element is not zero."""

    def nonzero(value: Value) -> Formula:
        if isinstance(value, float):
            return TRUE if value else FALSE
        return negate(equal(integer(value), ZERO))

    return any_of(all_of([condition, nonzero(value)]) for condition, value in element)


def dependencies(element: Element) -> frozenset[Variable]:
    terms = [term for condition, _ in element for term in inequalities(condition)]
    terms += [v.term if isinstance(v, Variable) else v for _, v in element if not isinstance(v, float)]
    return frozenset().union(*(term.dependencies() for term in terms))


def integer(value: object) -> Linear:
    if not isinstance(value, Linear):
        raise Unknown("a value that is not an integer")
    return value


def exactly(value: Value, dtype: torch.dtype) -> Linear | float:
    """`value` as `dtype` holds it, provided that it is neither rounded nor wrapped around."""
    if dtype.is_floating_point:
        number = _number(value)
        if rounded(float(number), dtype) != number:
            raise Unknown(f"a value that {dtype} rounds")
        return float(number)
    if dtype.is_complex:
        raise Unknown("complex numbers")
    term = integer(value)
    if dtype not in (torch.bool, torch.int64):
        limits = torch.iinfo(dtype)
        if not always(all_of([at_least(term, limits.min), at_least(Linear(limits.max), term)])):
            raise Unknown(f"a value that may overflow {dtype}")
    return term


def cast(element: Element, dtype: torch.dtype) -> Element:
    if dtype == torch.bool:
        return boolean(truth(element))

    def convert(value: Value) -> Value:
        if dtype.is_floating_point:
            number = float(_number(value))
            if math.isnan(number):
                raise Unknown("a NaN")
            return rounded(number, dtype)
        if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
            value = Linear(int(value))
        return exactly(value, dtype)

    return cases((condition, convert(value)) for condition, value in element)


def _number(value: Value) -> float:
    if isinstance(value, float):
        return value
    if isinstance(value, Linear) and value.is_constant:
        return value.offset
    raise Unknown("floating-point values that vary")
