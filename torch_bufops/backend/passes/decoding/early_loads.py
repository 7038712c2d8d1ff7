"""Prove that nothing in flight can write a launch's weights, so that it may read them before its predecessor ends.

A launch that does not load early lets its successor start only after it has waited for all that came before it. One
that does has such a launch among its ancestors, so when it starts, all work before the graph is complete. What remains
is the graph's own work, which cannot touch an input that it never writes.
"""

from typing import Any

from torch.fx import Graph, Node

from ....ops.few_row_gemm import few_row_gemm
from ....ops.fused import by_spec
from ....toolchain.origin import stream_of
from ..epilogues.regions.nodes import is_settled


def early_launches(graph: Graph) -> set[Node]:
    """Work on another stream is ordered by events, which this proof does not follow."""
    if any(stream_of(node) for node in graph.nodes):
        return set()
    followers: set[Node] = set()
    for node in graph.nodes:
        if any(each.target is few_row_gemm or each in followers for each in node.all_input_nodes):
            followers.add(node)
    return {node for node in followers if node.target is few_row_gemm and all(map(is_settled, _weights(node)))}


def _weights(call: Node) -> list[Node]:
    arguments: Any = call.args
    return [weight for spec, own in by_spec(arguments[3], arguments[0]) for weight in own[1 : 1 + spec.n_segments]]
