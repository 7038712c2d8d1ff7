"""Linear integer arithmetic: terms, formulas over them, and a prover.

The prover is sound and incomplete: `always` may miss a true formula, and never accepts a false one.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field

MAX_FORMULA_SIZE = 400
MAX_BRANCHES = 1000
MAX_INEQUALITIES = 200


class Unknown(Exception):
    """A value cannot be described exactly. The interpreter then treats it as arbitrary data."""


@dataclass(frozen=True)
class Variable:
    """An unknown with `lower <= scale * self <= upper`. Bounds must leave it at least one value."""

    key: Hashable
    lower: Linear | None = field(default=None, compare=False)
    upper: Linear | None = field(default=None, compare=False)
    scale: int = field(default=1, compare=False)
    # Every variable that this one is a function of, directly or not.
    arguments: frozenset[Variable] = field(default=frozenset(), compare=False)
    # Set for tensor data only: why its value is not known.
    origin: str | None = field(default=None, compare=False)

    @property
    def term(self) -> Linear:
        return Linear(0, frozenset({(self, 1)}))

    def facts(self) -> Iterator[Linear]:
        """Terms that are never negative."""
        if self.lower is not None:
            yield self.term * self.scale - self.lower
        if self.upper is not None:
            yield self.upper - self.term * self.scale


@dataclass(frozen=True)
class Linear:
    """A constant plus integer multiples of variables."""

    offset: int
    terms: frozenset[tuple[Variable, int]] = frozenset()

    @property
    def is_constant(self) -> bool:
        return not self.terms

    def constant(self) -> int:
        if self.terms:
            raise Unknown("a term that is not linear")
        return self.offset

    def dependencies(self) -> frozenset[Variable]:
        return frozenset().union(*({variable} | variable.arguments for variable, _ in self.terms))

    def __add__(self, other: Linear | int) -> Linear:
        if isinstance(other, int):
            return Linear(self.offset + other, self.terms)
        factors = dict(self.terms)
        for variable, factor in other.terms:
            factors[variable] = factors.get(variable, 0) + factor
        return Linear(self.offset + other.offset, frozenset(item for item in factors.items() if item[1]))

    def __neg__(self) -> Linear:
        return self * -1

    def __sub__(self, other: Linear | int) -> Linear:
        return self + -other

    def __mul__(self, other: Linear | int) -> Linear:
        if isinstance(other, Linear):
            return other * self.offset if self.is_constant else self * other.constant()
        return Linear(self.offset * other, frozenset((v, factor * other) for v, factor in self.terms if other))

    def __floordiv__(self, divisor: int) -> Linear:
        if divisor <= 0:
            raise Unknown("a divisor that is not positive")
        whole = Linear(self.offset // divisor, frozenset((v, f // divisor) for v, f in self.terms if f % divisor == 0))
        rest = self - whole * divisor
        if rest.is_constant:
            return whole
        return whole + Variable((rest, divisor), rest - (divisor - 1), rest, divisor, rest.dependencies()).term

    def __mod__(self, divisor: int) -> Linear:
        return self - (self // divisor) * divisor


ZERO = Linear(0)
ONE = Linear(1)


def any_index(size: Linear) -> Linear:
    """A new variable that stands for every position in a dimension."""
    return ZERO if size == ONE else Variable(object(), ZERO, size - 1).term


@dataclass(frozen=True)
class Junction:
    """All of `parts`, or any of them."""

    needs_all: bool
    parts: tuple[Formula, ...]
    size: int


# A `Linear` used as a formula states that it is not negative.
Formula = Linear | Junction
TRUE = Junction(True, (), 0)
FALSE = Junction(False, (), 0)


def at_least(left: Linear, right: Linear | int) -> Formula:
    difference = left - right
    if difference.is_constant:
        return TRUE if difference.offset >= 0 else FALSE
    return _tightened(difference)


def equal(left: Linear, right: Linear) -> Formula:
    return all_of([at_least(left, right), at_least(right, left)])


def all_of(formulas: Iterable[Formula]) -> Formula:
    return _join(True, formulas)


def any_of(formulas: Iterable[Formula]) -> Formula:
    return _join(False, formulas)


def negate(formula: Formula) -> Formula:
    if isinstance(formula, Linear):
        return -formula - 1
    return Junction(not formula.needs_all, tuple(map(negate, formula.parts)), formula.size)


def inequalities(formula: Formula) -> Iterator[Linear]:
    if isinstance(formula, Linear):
        yield formula
    else:
        for part in formula.parts:
            yield from inequalities(part)


def always(formula: Formula) -> bool:
    return never(negate(formula))


def implies(premise: Formula, conclusion: Formula) -> bool:
    return never(premise, negate(conclusion))


def never(*formulas: Formula) -> bool:
    """Whether the formulas are proven never to hold together."""
    branches: list[tuple[frozenset[Linear], list[Formula]]] = [(frozenset(), list(formulas))]
    for _ in range(MAX_BRANCHES):
        if not branches:
            return True
        inherited, pending = branches.pop()
        assumed, choices = set(inherited), []
        while pending:
            formula = pending.pop()
            if isinstance(formula, Linear):
                assumed.add(formula)
            elif formula.needs_all:
                pending.extend(formula.parts)
            else:
                choices.append(formula)
        if _contradictory(assumed):
            continue
        if not choices:
            return False
        narrowest, *others = sorted(choices, key=lambda choice: len(choice.parts))
        branches.extend((frozenset(assumed), [part, *others]) for part in narrowest.parts)
    return False


def _join(needs_all: bool, formulas: Iterable[Formula]) -> Formula:
    deciding = FALSE if needs_all else TRUE
    parts: dict[Formula, None] = {}
    for formula in formulas:
        if formula == deciding:
            return deciding
        nested = formula.parts if isinstance(formula, Junction) and formula.needs_all == needs_all else (formula,)
        parts.update(dict.fromkeys(nested))
    if any(negate(part) in parts for part in parts):
        return deciding
    if len(parts) == 1:
        return next(iter(parts))
    size = sum(part.size if isinstance(part, Junction) else 1 for part in parts)
    if size > MAX_FORMULA_SIZE:
        raise Unknown("a formula that is too large")
    return Junction(needs_all, tuple(parts), size)


def _tightened(term: Linear) -> Linear:
    """Over the integers, 2x - 1 >= 0 says that x - 1 >= 0."""
    divisor = math.gcd(*(factor for _, factor in term.terms))
    return term // divisor if divisor > 1 else term


def _with_facts(assumed: set[Linear]) -> set[Linear]:
    system, seen, pending = set(assumed), set(), list(assumed)
    while pending:
        for variable, _ in pending.pop().terms:
            if variable not in seen:
                seen.add(variable)
                facts = list(variable.facts())
                system.update(facts)
                pending.extend(facts)
    return system


def _contradictory(assumed: set[Linear]) -> bool:
    """Fourier-Motzkin elimination on terms that are all assumed not to be negative."""
    system = _with_facts(assumed)
    while len(system) <= MAX_INEQUALITIES:
        if any(term.is_constant and term.offset < 0 for term in system):
            return True
        bounds: dict[Variable, tuple[list[tuple[Linear, int]], list[tuple[Linear, int]]]] = {}
        for term in system:
            for variable, factor in term.terms:
                bounds.setdefault(variable, ([], []))[factor < 0].append((term, abs(factor)))
        if not bounds:
            return False
        # Eliminating a variable whose factors are all 1 loses nothing over the integers, so those go first.
        lower, upper = min(
            bounds.values(), key=lambda pair: (max(f for _, f in pair[0] + pair[1]), len(pair[0]) * len(pair[1]))
        )
        system -= {term for term, _ in lower + upper}
        system |= {_tightened(low * down + high * up) for low, up in lower for high, down in upper}
    return False
