"""Turn scatters by a sort's permutation into gathers, which need no atomics and add in a fixed order.

Tokens are sorted by expert, so `x[order // k]` repeats each of them k times. Its gradient, like a hand-written combine,
is a scatter that adds k rows into each: the sum over k of a gather by the inverse permutation.
"""

import operator
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node

from ...options import Options
from ..epilogues.regions.nodes import RESHAPES, aten, example, first_input, named_arguments, shape_of
from ..writer import Writer
from .choices import SORTS
from .rows import Scatter, bypass_aliases, gather_at, grouped_matmuls, is_zero, replace_alike, scatter_at
from .sorting import INVERSE, ORDER, result_of, sort_behind


def gather_for_scatters(graph: Graph, options: Options) -> None:
    if not grouped_matmuls(graph, options):
        return
    bypass_aliases(graph)
    for node in list(graph.nodes):
        if (scatter := scatter_at(node)) and example(node).is_floating_point():
            _replace_scatter(node, scatter)
        elif (order := _inverted_by(node)) and (inverse := _counted_inverse(order)):
            replace_alike(node, inverse)
    for node in list(graph.nodes):
        if (gather := gather_at(node)) and (repeated := _repeated_rows(gather[0])):
            with graph.inserting_before(node):
                write, (source, count) = Writer(node), repeated
                index = write(aten.div.Tensor_mode, gather[1], count, rounding_mode="floor")
                replace_alike(node, write(aten.index.Tensor, source, [index]))
    graph.eliminate_dead_code()


def _replace_scatter(node: Node, scatter: Scatter) -> None:
    order, count = _quotient(scatter.index)
    is_onto = sympy.expand(shape_of(node)[0] * count - shape_of(order)[0]) == 0
    if not (is_onto and _is_permutation(order) and (scatter.adds or count == 1)):
        return
    with node.graph.inserting_before(node):
        write = Writer(node)
        inverse = _inverse(order, node, write)
        if count == 1:
            result = write(aten.index.Tensor, scatter.values, [inverse])
        else:
            picked = write(aten.index.Tensor, scatter.values, [write(aten.view.default, inverse, [-1, count])])
            result = write(aten.sum.dim_IntList, picked, [1])
        if scatter.adds and not is_zero(scatter.base):
            result = write(aten.add.Tensor, scatter.base, result)
        replace_alike(node, result)


def _quotient(index: Node) -> tuple[Node, int]:
    """`index` as a vector that is divided by a positive constant, which may be 1."""
    divides = index.target in (aten.floor_divide.default, aten.div.Tensor_mode)
    if divides and type(divisor := index.args[1]) is int and divisor > 0:
        return first_input(index), divisor
    return index, 1


def _sort_of(index: Node) -> Node | None:
    """PyTorch's sort of a vector, if `index` is its order."""
    is_order = index.target is operator.getitem and index.args[1] == 1 and first_input(index).target in SORTS
    return first_input(index) if is_order and example(index).dim() == 1 else None


def _is_permutation(index: Node) -> bool:
    is_counted = sort_behind(index, ORDER) or sort_behind(index, INVERSE)
    return bool(_sort_of(index) or is_counted or _inverted_by(index))


def _inverted_by(node: Node) -> Node | None:
    """The permutation `order`, if `node` is `empty[order] = arange(n)` or `order.argsort()`."""
    if sort := _sort_of(node):
        is_inverse = _is_permutation(first_input(sort)) and not named_arguments(sort).get("descending")
        return first_input(sort) if is_inverse else None
    scatter = scatter_at(node)
    if scatter is None or scatter.adds or shape_of(node) != shape_of(scatter.index):
        return None
    values = scatter.values
    counts = values.target is torch.ops.prims.iota.default and (values.kwargs["start"], values.kwargs["step"]) == (0, 1)
    return scatter.index if counts and example(node).dtype.itemsize >= 4 and _is_permutation(scatter.index) else None


def _counted_inverse(order: Node) -> Node | None:
    """A counting sort gives a permutation and its inverse."""
    for own, other in ((ORDER, INVERSE), (INVERSE, ORDER)):
        if sort := sort_behind(order, own):
            return result_of(sort, other)
    return None


def _inverse(order: Node, before: Node, write: Writer) -> Node:
    known = (user for user in order.users if user < before and _inverted_by(user) is order)
    if found := _counted_inverse(order) or _inverted_by(order) or next(known, None):
        return found
    dtype = example(order).dtype
    blank = write(aten.empty.memory_format, [write.length(order)], dtype=dtype, device=example(order).device)
    return write(aten.index_put.default, blank, [order], write.row_numbers(order, dtype))


def _repeated_rows(matrix: Node) -> tuple[Node, int] | None:
    """A matrix and a count, if `matrix` holds each of its rows that many times in a row."""
    copy: Any = first_input(matrix) if matrix.target in RESHAPES else None
    if not copy or copy.target is not aten.clone.default or first_input(copy).target is not aten.expand.default:
        return None
    column, shape = first_input(first_input(copy)), shape_of(copy)
    if column.target not in RESHAPES or len(shape) != 3 or not shape[1].is_Integer or shape[2] != shape_of(matrix)[1]:
        return None
    is_spread = shape_of(column) == (shape[0], 1, shape[2]) and shape_of(first_input(column)) == (shape[0], shape[2])
    return (first_input(column), int(shape[1])) if is_spread and shape[1] > 0 else None
