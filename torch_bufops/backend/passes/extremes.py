"""Take a maximum or minimum from the very numbers that are compared with it.

The backward pass of `amax` and its like finds the winners by equality. If the numbers are computed again or rounded
once more, none of them may equal the forward pass's result, and the gradient is then 0 / 0.
"""

from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from ...epilogue.aten import operator_name
from ...ops.snapshots import snapshot
from ..options import Options
from ..report.sites import phase_of
from .epilogues.regions.nodes import (
    CONVERT,
    add_call,
    base_of,
    example,
    first_input,
    inductor_fuses,
    is_tensor,
    is_view,
)

_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
_SELECTIONS = {"amax", "amin", "aminmax", "max", "min", "median", "nanmedian", "scatter_reduce", "index_reduce"}
_MOVES = {"convert_element_type", "clone", "gather", "index", "index_select"}


def pin_extremes(graph: Graph, options: Options) -> None:
    comparisons = [node for node in graph.nodes if operator_name(node.target) in _COMPARISONS]
    for comparison in comparisons if phase_of(graph) == "backward" else ():
        sides: Any = comparison.args
        for values, extreme in (sides, sides[::-1]) if all(map(is_tensor, sides)) else ():
            # Any other result is in memory, and the same for every reader.
            may_differ = example(values).is_floating_point() and inductor_fuses(base_of(values))
            if may_differ and _pin(comparison, values, extreme):
                break


def _pin(comparison: Node, values: Node, extreme: Node) -> bool:
    """If `extreme` was selected from `values`, select it again from a stored copy, which is then compared."""
    path = [extreme]
    while is_view(path[-1]) or operator_name(path[-1].target) in _MOVES or _is_selected(path[-1]):
        path.append(first_input(path[-1]))
    selection = path[-1]
    candidates = selection.all_input_nodes if operator_name(selection.target) in _SELECTIONS else ()
    if not (source := next((each for each in candidates if _are_alike(each, values)), None)):
        return False
    with comparison.graph.inserting_before(comparison):
        stored = add_call(comparison, snapshot, values)
        copies = {source: add_call(comparison, CONVERT, stored, example(source).dtype)}
        for node in reversed(path):
            args, kwargs = map_arg((node.args, node.kwargs), lambda each: copies.get(each, each))
            copies[node] = add_call(comparison, node.target, *args, **kwargs)
    comparison.replace_input_with(values, stored)
    comparison.replace_input_with(extreme, copies[extreme])
    return True


def _is_selected(node: Node) -> bool:
    """Whether `node` picks one of a selection's several results."""
    return node.op == "call_function" and any(isinstance(each.meta.get("val"), tuple) for each in node.all_input_nodes)


def _are_alike(one: Node, other: Node) -> bool:
    """Whether they are one value but for casts. An infinity norm takes `abs` anew in backward."""
    one, other = _uncast(one), _uncast(other)
    if operator_name(one.target) == operator_name(other.target) == "abs":
        one, other = _uncast(first_input(one)), _uncast(first_input(other))
    return one is other


def _uncast(node: Node) -> Node:
    while node.target in (CONVERT, torch.ops.aten.alias.default):
        node = first_input(node)
    return node
