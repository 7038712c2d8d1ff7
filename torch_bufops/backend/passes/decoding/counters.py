"""Advance the lengths of all layers' caches in one launch. Inductor would spend one on each."""

import collections

from torch.fx import Graph, Node

from ....ops.few_row_gemm import advance_counters, few_row_gemm
from ...options import Options
from ..epilogues.regions.nodes import add_call, aten, example


def join_counters(graph: Graph, options: Options) -> None:
    if not graph.find_nodes(op="call_function", target=few_row_gemm):
        return
    writes, alike = graph.find_nodes(op="call_function", target=aten.copy_.default), collections.defaultdict(list)
    for write in filter(_advances_a_counter, writes):
        counter, total = write.args
        alike[total.args[1], example(counter).dtype, example(counter).device].append(write)
    for (step, _, _), group in alike.items():
        if len(group) > 1:
            with graph.inserting_before(graph.output_node()):
                add_call(group[0].args[0], advance_counters, [each.args[0] for each in group], step)
            for write in group:
                graph.erase_node(write)
    graph.eliminate_dead_code()


def _advances_a_counter(write: Node) -> bool:
    """Whether it is `counter += n`, and nothing else uses the sum."""
    counter, total = write.args[:2]
    if not (isinstance(counter, Node) and isinstance(total, Node)) or len(write.args) > 2:
        return False
    adds = total.target is aten.add.Tensor and total.args[0] is counter and type(total.args[1]) is int
    is_counter = example(counter).dim() == 0 and example(total).dtype == example(counter).dtype
    return adds and is_counter and not total.kwargs and len(total.users) == 1 and not write.users
