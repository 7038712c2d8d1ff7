"""Sizes and numbers that may be symbolic."""

from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch._guards import detect_fake_mode
from torch.fx import Graph, Node, Proxy
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.fx.proxy import GraphAppendingTracer
from torch.utils._sympy.functions import FloorDiv
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

__all__ = ["FloorDiv"]

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def expression_of(size: Any) -> sympy.Expr:
    return size.node.expr if isinstance(size, SYMBOLIC) else sympy.sympify(size)


def hint_of(size: Any, unknown: int = 1024) -> int:
    """A size in the call that is being compiled, with no guard. A symbol that depends on data counts as `unknown`."""
    if isinstance(size, int) or expression_of(size).is_Integer:
        return int(expression_of(size))
    hinted = expression_of(size).xreplace(_shape_env(size).backed_var_to_val)
    return int(hinted.xreplace(dict.fromkeys(hinted.free_symbols, sympy.Integer(unknown))))


def as_meta(tensor: torch.Tensor) -> torch.Tensor:
    """A meta tensor with its sizes and strides in the call that is being compiled."""
    shape, strides = ([hint_of(number) for number in numbers] for numbers in (tensor.shape, tensor.stride()))
    return torch.empty_strided(shape, strides, dtype=tensor.dtype, device="meta")


def depends_on_data(size: sympy.Expr) -> bool:
    return any(symbol not in _shape_env(size).backed_var_to_val for symbol in size.free_symbols)


def bounds_of(part: sympy.Expr, size: torch.SymInt) -> list[int | None]:
    """The least and greatest value that the graph's guards allow a `part` of `size`. None where there is no limit."""
    bounds = _shape_env(size).bound_sympy(part)
    return [int(each) if isinstance(each, sympy.Integer) else None for each in (bounds.lower, bounds.upper)]


def fixed(number: Any) -> Any:
    """A symbolic number's value, to which the graph is then specialized; None if it depends on a tensor's data."""
    if not isinstance(number, SYMBOLIC):
        return number
    return None if number.node.hint is None else guard_scalar(number)


def add_arithmetic(graph: Graph, number: Any, node_of: Callable[[sympy.Symbol], Node]) -> Any:
    """Nodes, at the insertion point, that compute a symbolic number from the nodes of its symbols."""
    expression, tracer = expression_of(number), GraphAppendingTracer(graph)
    symbols = {symbol: Proxy(node_of(symbol), tracer) for symbol in expression.free_symbols}
    result = sympy_interp(PythonReferenceAnalysis, symbols, expression)
    return result.node if isinstance(result, Proxy) else result


def _shape_env(size: Any) -> Any:
    owner: Any = size.node if isinstance(size, SYMBOLIC) else detect_fake_mode()
    return owner.shape_env
