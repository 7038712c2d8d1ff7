"""Which keys a mask lets each query see."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch

from ....kernels.attention.variant import HIDING_BIAS
from ...dynamo import Value
from .elements import Element, SymbolicTensor, boolean, dependencies, truth
from .interpreter import Interpreter, sizes_of
from .logic import (
    TRUE,
    Formula,
    Linear,
    Unknown,
    all_of,
    always,
    any_index,
    any_of,
    at_least,
    implies,
    inequalities,
    negate,
    never,
)


@dataclass(frozen=True)
class Window:
    """Query `i` sees key `j` exactly when `i - left <= j <= i + right`. None leaves that side open."""

    left: int | None
    right: int | None

    def __str__(self) -> str:
        return {ALL_TRUE: "all true", CAUSAL: "causal"}.get(self, f"window ({self.left}, {self.right})")


ALL_TRUE = Window(None, None)
CAUSAL = Window(None, 0)


@dataclass(frozen=True)
class Pattern:
    """What is proven about a mask. Without a window, `obstacle` says why."""

    window: Window | None = None
    obstacle: str | None = None
    rows_are_equal: bool = False


class Prover:
    """Proves each mask once, however many layers use it."""

    def __init__(self) -> None:
        self.interpreter = Interpreter()
        self._patterns: dict[tuple[Any, ...], Pattern] = {}

    def pattern(self, mask: Value, queries: Value, keys: Value, inverted: bool = False) -> Pattern:
        """`queries` and `keys` are [..., length, head size]. In an `inverted` mask, true means hidden."""
        tensor, lengths = self.interpreter.read(mask), (sizes_of(queries)[-2], sizes_of(keys)[-2])
        if (key := (tensor, inverted, lengths)) not in self._patterns:
            inverse = SymbolicTensor(tensor.shape, torch.bool, "", lambda _, at: boolean(negate(truth(tensor.at(at)))))
            self._patterns[key] = find_pattern(inverse if inverted else tensor, *lengths)
        return self._patterns[key]


def find_pattern(mask: SymbolicTensor, queries: Linear, keys: Linear) -> Pattern:
    query, key = any_index(queries), any_index(keys)
    element = mask.broadcast_at((*map(any_index, mask.shape[:-2]), query, key))
    variables = dependencies(element)
    rows_are_equal = not variables & query.dependencies()
    try:
        visible = truth(element) if mask.dtype == torch.bool else _unbiased(element)
        window = _find_window(visible, query, key)
        # In a row with no visible key, a finite bias hides nothing.
        finite = any(isinstance(value, float) and -math.inf < value < 0 for _, value in element)
        if finite and window.left is not None and not always(at_least(keys + window.left, queries)):
            raise Unknown("has rows that may hold nothing but a finite bias")
    except Unknown as obstacle:
        causes = [v.origin for v in variables if v.origin and not any(argument.origin for argument in v.arguments)]
        reason = f"the mask depends on {min(causes)}" if causes else f"the mask {obstacle}"
        return Pattern(obstacle=reason, rows_are_equal=rows_are_equal)
    return Pattern(window, rows_are_equal=rows_are_equal)


def _unbiased(element: Element) -> Formula:
    """When an additive mask is zero, given that it hides the key whenever it is not."""
    for condition, value in element:
        if not (isinstance(value, float) and (value == 0 or value <= HIDING_BIAS)) and not never(condition):
            raise Unknown("adds a bias that neither is zero nor hides a key for certain")
    return any_of(condition for condition, value in element if value == 0)


def _find_window(visible: Formula, query: Linear, key: Linear) -> Window:
    if always(visible):
        return ALL_TRUE
    distance = key - query
    # A window's edge lies at, or next to, the constant in one of the mask's inequalities.
    edges = sorted({0} | {abs(term.offset + step) for term in inequalities(visible) for step in (0, 1)})

    def side(reach: Linear) -> tuple[int | None, Formula]:
        for edge in edges:
            inside = at_least(Linear(edge), reach)
            if always(inside):
                break
            if implies(visible, inside):
                return edge, inside
        return None, TRUE

    (left, after_left), (right, before_right) = side(-distance), side(distance)
    if not implies(all_of([after_left, before_right]), visible):
        raise Unknown("is not proven to be all true, causal or a window")
    return Window(left, right)
