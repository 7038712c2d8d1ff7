"""Respell RoPE's complex products and strided assignments as slices and a `cat`, which an epilogue can follow."""

from functools import partial
from typing import Any

import torch
from torch.fx import Graph, Node

from ...toolchain.inductor import trace_before
from ..options import Options
from .epilogues.regions.nodes import argument, aten, example, first_input, is_tensor, shape_of
from .epilogues.regions.stores import with_strides_of

Tensor = torch.Tensor


def respell_rotations(graph: Graph, options: Options) -> None:
    for target, respell in ((aten.view_as_real.default, _complex_product), (aten.slice_scatter.default, _assignments)):
        for node in graph.find_nodes(op="call_function", target=target):
            if options.runs_kernels_on(example(node).device) and (new := respell(node)):
                with graph.inserting_before(node):
                    node.replace_all_uses_with(with_strides_of(node, new))
    graph.eliminate_dead_code()


def _complex_product(as_real: Node) -> Node | None:
    """Inductor has no code for complex numbers, and runs each step of one through ATen."""
    product = first_input(as_real)
    if product.target is not aten.mul.Tensor or len(product.users) > 1 or not all(map(is_tensor, product.args)):
        return None
    factors: Any = product.args
    if any(example(each).dtype != torch.complex64 or example(each).is_conj() for each in factors):
        return None
    if not any(each.target is aten.view_as_complex.default for each in factors):
        return None
    operands = [first_input(each) if each.target is aten.view_as_complex.default else each for each in factors]
    return trace_before(as_real, _multiply, operands)


def _multiply(*factors: Tensor) -> Tensor:
    (a, b), (c, d) = ((torch.view_as_real(each) if each.is_complex() else each).unbind(-1) for each in factors)
    return torch.stack((a * c - b * d, a * d + b * c), -1)


def _assignments(second: Node) -> Node | None:
    """Two assignments that fill a tensor: its halves, or its even and its odd places."""
    first = first_input(second)
    if first.target is not aten.slice_scatter.default:
        return None
    axis = argument(second, 2, "dim", 0) % example(second).dim()
    if argument(first, 2, "dim", 0) % example(first).dim() != axis or not (size := shape_of(second)[axis]).is_Integer:
        return None
    values = {}
    for each in (first, second):
        if (own := assigned_places(each, size)) is None:
            return None
        values[own] = assigned_value(each)
    halves, alternating = (range(size // 2), range(size // 2, size)), (range(0, size, 2), range(1, size, 2))
    for places in (halves, alternating):
        if size > 2 and size % 2 == 0 and set(places) == values.keys():
            join = partial(_join, axis=axis, dtype=example(second).dtype, alternates=places is alternating)
            return trace_before(second, join, [values[each] for each in places])
    return None


def assigned_places(scatter: Node, size: int) -> range | None:
    """The indices that a `slice_scatter` writes along its axis of `size`, or None if they change from call to call."""
    bounds = [argument(scatter, at, name) for at, name in enumerate(("start", "end", "step"), 3)]
    return range(size)[slice(*bounds)] if all(isinstance(bound, int | None) for bound in bounds) else None


def assigned_value(scatter: Node) -> Node:
    value: Any = scatter.args[1]
    is_copy = value.target is aten.copy.default and is_tensor(source := value.args[1])
    is_whole = is_copy and shape_of(source) == shape_of(value) and example(source).device == example(value).device
    return source if is_whole else value


def _join(lower: Tensor, upper: Tensor, axis: int, dtype: torch.dtype, alternates: bool) -> Tensor:
    pair = lower.to(dtype), upper.to(dtype)
    return torch.stack(pair, axis + 1).flatten(axis, axis + 1) if alternates else torch.cat(pair, axis)
