"""Routing: choose each token's experts in one launch, and sort the tokens by narrow keys.

Both happen in the joint graph, so that a checkpoint which routes again breaks ties as forward did.
"""

import math
import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from ....kernels.top_k.template import DTYPES, MAX_COLUMNS, MAX_K, TopKTemplate
from ....ops.top_k import top_k
from ....runtime import tuning
from ....runtime.views import View
from ....toolchain.sizes import hint_of
from ...options import Options
from ..epilogues.regions.nodes import argument, aten, base_of, example, first_input, offsets_of
from .permutations import SORTS
from .rows import Writer, bypass_aliases, grouped_matmuls

ONE_BLOCK_KEYS = 4096  # PyTorch sorts up to so many in one launch
_KEYS = (torch.uint8, torch.int16)


def route_tokens(graph: Graph, options: Options) -> None:
    """Only what leads to a grouped matmul's offsets is routing."""
    routing = _ancestors([each for matmul in grouped_matmuls(graph, options) if (each := offsets_of(matmul))])
    if routing:
        bypass_aliases(graph)
    for sort in (node for node in sorted(routing | _sorts_beside(routing)) if node.target in SORTS):
        _narrow_keys(sort)
    for node in sorted(routing):
        if node.target is aten.topk.default and _suits(node, options):
            node.target, node.args, node.kwargs = top_k, node.args[:2], {}


def _ancestors(nodes: list[Node]) -> set[Node]:
    found = set(nodes)
    for node in nodes:  # which grows
        nodes += [each for each in node.all_input_nodes if each not in found]
        found.update(node.all_input_nodes)
    return found


def _sorts_beside(routing: set[Node]) -> set[Node]:
    """Offsets may be counted from the choices themselves, and not from their sorted form."""
    choices = (user for node in routing if node.target is aten.topk.default for user in node.users)
    return {sort for choice in choices for view in (choice, *choice.users) for sort in view.users}


def _narrow_keys(sort: Node) -> None:
    """A radix sort takes a pass for each byte of its keys, and the indices from a top-k have eight."""
    keys = first_input(sort)
    choice = base_of(keys)
    if (
        choice.target is not operator.getitem
        or choice.args[1] != 1
        or first_input(choice).target is not aten.topk.default
    ):
        return
    count = example(first_input(first_input(choice))).shape[argument(first_input(choice), 2, "dim", -1)]
    dtype = next((each for each in _KEYS if isinstance(count, int) and count - 1 <= torch.iinfo(each).max), None)
    if dtype is None or example(keys).dim() != 1 or hint_of(example(keys).shape[0]) <= ONE_BLOCK_KEYS or not sort.users:
        return
    with sort.graph.inserting_before(sort):
        write = Writer(next(iter(sort.users)))
        narrow = write(sort.target, write.cast(keys, dtype), *sort.args[1:], **sort.kwargs)
        results = write.cast(write(operator.getitem, narrow, 0), torch.int64), write(operator.getitem, narrow, 1)
    narrow.meta |= {key: value for key, value in sort.meta.items() if key != "val"}
    for pick in list(sort.users):
        pick.replace_all_uses_with(results[pick.args[1]])  # type: ignore[index]
        sort.graph.erase_node(pick)
    sort.graph.erase_node(sort)


def _suits(node: Node, options: Options) -> bool:
    scores, k = example(first_input(node)), argument(node, 1, "k")
    is_plain = scores.dim() >= 2 and scores.dtype in DTYPES and options.runs_kernels_on(scores.device)
    if (
        not is_plain
        or argument(node, 2, "dim", -1) not in (-1, scores.dim() - 1)
        or not argument(node, 3, "largest", True)
    ):
        return False
    *leading, columns = scores.shape
    if not (isinstance(k, int) and isinstance(columns, int) and 0 < k <= MAX_K and columns <= MAX_COLUMNS):
        return False
    results: Any = node.meta["val"]
    if not (rows := math.prod(map(hint_of, leading))) or not all(each.is_contiguous() for each in results):
        return False
    policy = tuning.Policy(forced=options.force, timed=not options.deterministic)
    template = TopKTemplate(View.dense(0, scores.dtype, (rows, columns)), k, scores.device, policy)
    try:
        tuning.choose(template)
    except tuning.NoKernel:
        return False
    times = None if options.force else tuning.time_against_baseline(template)
    return times is None or times[0] < times[1]
