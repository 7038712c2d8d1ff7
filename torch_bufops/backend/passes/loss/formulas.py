"""Elementwise operators that Inductor takes apart only after autograd, in the table's operations."""

import math
from collections.abc import Callable
from typing import Any

from ....epilogue.builder import Value
from ....epilogue.rows import RowBuilder


def _xlogy(build: RowBuilder, self: Value, other: Value) -> Value:
    is_zero = build("and", build("eq", self, 0), build("eq", other, other))
    return build("where", is_zero, 0, build("mul", self, build("log", other)))


def _logaddexp(build: RowBuilder, self: Value, other: Value) -> Value:
    """By choices and not by `maximum` and `abs`, whose derivatives at a tie would not add up to this one's."""
    is_larger = build("ge", self, other)
    larger, smaller = build("where", is_larger, self, other), build("where", is_larger, other, self)
    gap = build("where", build("eq", build("abs", smaller), math.inf), -math.inf, build("sub", smaller, larger))
    return build("add", larger, build("log1p", build("exp", gap)))


def _softplus(build: RowBuilder, self: Value, beta: Value, threshold: Value) -> Value:
    scaled = build("mul", self, beta)
    smooth = build("div", _logaddexp(build, scaled, build.constant(0, scaled.dtype)), beta)
    return build("where", build("gt", scaled, threshold), self, smooth)


def _log_sigmoid(build: RowBuilder, self: Value) -> Value:
    return build("mul", _logaddexp(build, build("mul", self, -1), build.constant(0, self.dtype)), -1)


def _hardtanh(build: RowBuilder, self: Value, min_val: Value, max_val: Value) -> Value:
    return build(
        "where", build("le", self, min_val), min_val, build("where", build("ge", self, max_val), max_val, self)
    )


def _gelu(build: RowBuilder, self: Value, approximate: str) -> Value:
    if approximate == "none":
        return build("mul", self, build("normal_cdf", self))
    cubic = build("mul", self, build("add", build("mul", build("mul", self, self), 0.044715), 1))
    return build("mul", self, build("sigmoid", build("mul", cubic, math.sqrt(8 / math.pi))))


def _entr(build: RowBuilder, self: Value) -> Value:
    return build("where", build("lt", self, 0), -math.inf, build("mul", _xlogy(build, self, self), -1))


# Each takes its tensors and numbers as float32 values, by their names in the operator's schema.
FORMULAS: dict[str, Callable[..., Any]] = {
    "xlogy": _xlogy,
    "logaddexp": _logaddexp,
    "softplus": _softplus,
    "log_sigmoid_forward": _log_sigmoid,
    "gelu": _gelu,
    "hardtanh": _hardtanh,
    "special_entr": _entr,
    "silu": lambda build, self: build("mul", self, build("sigmoid", self)),
    "lerp": lambda build, self, end, weight: build("add", self, build("mul", weight, build("sub", end, self))),
}
