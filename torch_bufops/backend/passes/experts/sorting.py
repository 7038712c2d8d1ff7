"""One counting sort in the place of the sort by expert, its inverse, the experts' counts and their running sum."""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from ....kernels.counting_sort.template import MAX_BINS, MAX_KEYS, CountingSortTemplate
from ....ops.routing import counting_sort
from ....runtime import tuning
from ....runtime.views import View
from ....toolchain.sizes import hint_of
from ...options import Options
from ..epilogues.regions.nodes import CONVERT, RESHAPES, argument, aten, example, first_input, named_arguments
from ..epilogues.regions.splice import hoist
from ..writer import Writer
from .choices import SORTS, bound_of

ORDER, INVERSE, COUNTS, ENDS = range(4)  # the results of `counting_sort`


def sort_by_counting(graph: Graph, options: Options) -> None:
    for sort in [node for node in graph.nodes if node.target in SORTS and node.users]:
        keys = first_input(sort)
        if not named_arguments(sort).get("descending") and (bins := bound_of(keys)) and can_count(keys, bins, options):
            _replace_sort(sort, keys, bins)


def can_count(keys: Node, bins: int, options: Options) -> bool:
    vector = example(keys)
    if vector.dim() != 1 or bins > MAX_BINS or not options.runs_kernels_on(vector.device):
        return False
    if (count := hint_of(vector.shape[0])) > MAX_KEYS:
        return False
    return tuning.wins(CountingSortTemplate(View.dense(0, vector.dtype, (count,)), bins, vector.device, options.policy))


def sort_behind(node: Any, result: int) -> Node | None:
    """The counting sort, if `node` is that one of its results."""
    is_item = isinstance(node, Node) and node.target is operator.getitem and node.args[1] == result
    return first_input(node) if is_item and first_input(node).target is counting_sort else None


def result_of(sort: Node, result: int) -> Node:
    if known := next((user for user in sort.users if user.args[1] == result), None):
        return known
    origin = next(iter(sort.users))
    with sort.graph.inserting_after(sort):
        return Writer(origin)(operator.getitem, sort, result)


def sorted_by(index: Node) -> Node | None:
    """The counting sort, if `index` holds its keys in order. Those then say which group each row is in."""
    args: Any = index.args
    sort = sort_behind(args[1][0], ORDER) if index.target is aten.index.Tensor else None
    return sort if sort and first_input(sort) is args[0] else None


def _replace_sort(sort: Node, keys: Node, bins: int) -> None:
    graph, write = sort.graph, Writer(next(iter(sort.users)))
    with graph.inserting_before(sort):
        counting = write(counting_sort, keys, bins)
        order = write(operator.getitem, counting, ORDER)
        results = write(aten.index.Tensor, keys, [order]), order
    counting.meta |= {key: value for key, value in sort.meta.items() if key != "val"}
    for pick in list(sort.users):
        pick.replace_all_uses_with(results[pick.args[1]])  # type: ignore[index]
        graph.erase_node(pick)
    graph.erase_node(sort)
    for histogram in graph.find_nodes(op="call_function", target=aten.histc.default):
        if _counts(histogram, keys, bins):
            _replace_histogram(histogram, counting)


def _counts(histogram: Node, keys: Node, bins: int) -> bool:
    """Whether it has a bin for each value of `keys`."""
    count, least, most = (argument(histogram, place, name, 0) for place, name in enumerate(("bins", "min", "max"), 1))
    is_exact = count == bins and least == 0 and most in (bins - 1, bins) and most > 0
    return is_exact and _unordered(first_input(histogram)) is _unordered(keys)


def _unordered(node: Node) -> Node:
    """The earliest node that holds the same numbers, in any order."""
    while node.target in (*RESHAPES, aten.clone.default) or _is_wide_cast(node) or sorted_by(node):
        node = first_input(node)
    return node


def _is_wide_cast(node: Node) -> bool:
    return node.target is CONVERT and example(node).dtype.itemsize >= 4


def _replace_histogram(histogram: Node, counting: Node) -> None:
    """It may stand before the sort, which then moves up with the views and casts that give its keys."""
    counts, ends = (result_of(counting, each) for each in (COUNTS, ENDS))
    hoist((counts, ends), histogram)
    for total in [each for each in histogram.users if each.target is aten.cumsum.default]:
        if example(total).dtype in (torch.int32, torch.int64):
            _replace_by(total, ends)
    _replace_by(histogram, counts)


def _replace_by(old: Node, new: Node) -> None:
    with old.graph.inserting_before(old):
        old.replace_all_uses_with(Writer(old).cast(new, example(old).dtype))
