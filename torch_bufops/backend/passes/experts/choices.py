"""A router's choices are positions along an axis of known size. Guards against other values then do nothing.

transformers masks and clamps choices that lie past its own experts, which only expert parallelism produces.
"""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from ....ops.routing import top_k
from ..epilogues.regions.nodes import CONVERT, argument, aten, base_of, consumers, example, first_input, is_view
from .rows import replace_alike

SORTS = (aten.sort.default, aten.sort.stable)
_PICKS = (aten.clone.default, aten.index.Tensor, aten.gather.default, aten.index_select.default)
_COMPARISONS = {
    aten.ge.Scalar: operator.ge,
    aten.gt.Scalar: operator.gt,
    aten.le.Scalar: operator.le,
    aten.lt.Scalar: operator.lt,
}


def bound_of(node: Node) -> int | None:
    """A number that every element of `node` lies below, if none is negative."""
    if example(node).dtype not in (torch.int32, torch.int64) or not node.all_input_nodes:
        return None
    source = first_input(node)
    if is_view(node) or node.target in (CONVERT, *_PICKS):
        return bound_of(source) if node.target is not aten.as_strided.default else None
    if node.target is not operator.getitem:
        return None
    if source.target in SORTS and node.args[1] == 0:
        return bound_of(first_input(source))
    if source.target in (aten.topk.default, top_k) and node.args[1] == 1 and example(first_input(source)).dim():
        size = example(first_input(source)).shape[argument(source, 2, "dim", -1)]
        return size if isinstance(size, int) and 0 < size < 2**31 else None
    return None


def drop_idle_guards(graph: Graph) -> None:
    for node in list(graph.nodes):
        if _is_idle_clamp(node):
            _bypass(node, first_input(node))
        elif node.target is aten.where.self and (verdict := _constant(base_of(first_input(node)))) is not None:
            _bypass(node, node.args[1 if verdict else 2])


def _is_idle_clamp(node: Node) -> bool:
    names = {aten.clamp_min.default: ["min"], aten.clamp_max.default: ["max"], aten.clamp.default: ["min", "max"]}
    if node.target not in names or len(node.all_input_nodes) > 1 or not (bound := bound_of(first_input(node))):
        return False
    limits = {name: argument(node, place, name) for place, name in enumerate(names[node.target], 1)}
    least, most = limits.get("min"), limits.get("max")
    return (least is None or least <= 0) and (most is None or most >= bound - 1)


def _constant(mask: Node) -> bool | None:
    """What a comparison of choices with a number gives, if it gives the same for all of them."""
    compare, number = _COMPARISONS.get(mask.target), mask.args[-1] if mask.args else None  # type: ignore[call-overload]
    if not (compare and isinstance(number, int) and (bound := bound_of(first_input(mask)))):
        return None
    return compare(0, number) if compare(0, number) == compare(bound - 1, number) else None


def _bypass(copy: Node, original: Any) -> None:
    """Unless the caller would then hold a tensor that eager keeps to itself."""
    is_returned = any(user.op == "output" for each in (copy, base_of(original)) for user in consumers(each))
    if not is_returned and base_of(original).op == "call_function":
        replace_alike(copy, original)
