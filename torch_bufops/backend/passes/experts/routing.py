"""Routing: choose each token's experts in one launch, and sort the tokens by expert in three.

Both happen in the joint graph, so that a checkpoint which routes again breaks ties as forward did.
"""

import math
from typing import Any

from torch.fx import Graph, Node

from ....kernels.top_k.template import DTYPES, MAX_COLUMNS, MAX_K, TopKTemplate
from ....ops.routing import top_k
from ....runtime import tuning
from ....runtime.views import View
from ....toolchain.sizes import hint_of
from ...options import Options
from ..epilogues.regions.nodes import argument, aten, example, first_input, offsets_of
from .choices import drop_idle_guards
from .chosen_weights import chosen_weights
from .rows import bypass_aliases, grouped_matmuls
from .sorting import sort_by_counting


def route_tokens(graph: Graph, options: Options) -> None:
    """Only what leads to a grouped matmul's offsets, or to the index of a weight, is routing."""
    offsets = [each for matmul in grouped_matmuls(graph, options) if (each := offsets_of(matmul))]
    routing = _ancestors(offsets + [each.index for each in chosen_weights(graph, options)])
    if not routing:
        return
    bypass_aliases(graph)
    drop_idle_guards(graph)
    sort_by_counting(graph, options)
    for node in sorted(routing):
        if node.target is aten.topk.default and _suits(node, options):
            node.target, node.args, node.kwargs = top_k, node.args[:2], {}
    graph.eliminate_dead_code()


def _ancestors(nodes: list[Node]) -> set[Node]:
    found = set(nodes)
    for node in nodes:  # which grows
        nodes += [each for each in node.all_input_nodes if each not in found]
        found.update(node.all_input_nodes)
    return found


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
    matrix = View.dense(0, scores.dtype, (rows, columns))
    return tuning.wins(TopKTemplate(matrix, k, scores.device, options.policy))
