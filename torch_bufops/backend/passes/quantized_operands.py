"""Quantize a tensor once, however many FP8 matmuls read it.

Each linear layer of a quantized model makes its own FP8 copy of its input. Matmuls form a gate, or share a launch, only
if they read one tensor.
"""

from torch.fx import Graph, Node

from ..options import Options
from .epilogues.regions.nodes import FP8_MMS, example, inductor_fuses, is_tensor, is_view, reachable
from .epilogues.regions.region import GraphFacts


def share_quantized_operands(graph: Graph, options: Options) -> None:
    matmuls = [node for node in graph.nodes if node.target in FP8_MMS]
    pending = [
        each for node in matmuls if options.runs_kernels_on(example(node).device) for each in node.all_input_nodes
    ]
    steps: set[Node] = set()
    while pending:
        if (node := pending.pop()) not in steps and _is_repeatable(node):
            steps.add(node)
            pending += node.all_input_nodes
    if not steps:
        return
    facts = GraphFacts(graph)
    first: dict[tuple[object, str], Node] = {}
    for node in sorted(steps):
        # A node prints as its name, which is unique; and unlike ==, text tells 1 from 1.0 and 0.0 from -0.0.
        earlier = first.setdefault((node.target, repr((node.args, node.kwargs))), node)
        if earlier is not node and facts.run_together(earlier, node):
            node.replace_all_uses_with(earlier)
            graph.erase_node(node)


def _is_repeatable(node: Node) -> bool:
    """A pure step that no returned tensor shares memory with, so that no two results come to be one."""
    if node.op != "call_function" or not is_tensor(node) or node.is_impure():
        return False
    is_returned = any(user.op == "output" for user in reachable(node, is_view))
    return (is_view(node) or inductor_fuses(node)) and not is_returned
