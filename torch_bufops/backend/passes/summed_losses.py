"""Add up the weight gradients of several losses one at a time, as autograd does.

Inductor would add them all in one kernel, and hold a weight's worth of memory for each until then.
"""

from typing import Any

from torch.fx import Graph, Node

from ...ops.losses.token_losses import token_losses
from ...ops.snapshots import snapshot
from ...toolchain.sizes import hint_of
from ..options import Options
from .epilogues.regions.nodes import add_call, aten, example, inductor_fuses, is_view


def sum_losses_in_turn(graph: Graph, options: Options) -> None:
    losses = graph.find_nodes(op="call_function", target=token_losses)
    gradients = [item for loss in losses for item in loss.users if _is_of_a_weight(item, loss)]
    for total in dict.fromkeys(filter(None, map(_sum_with, gradients))):
        if _sum_with(total):
            (reader,) = total.users
            with graph.inserting_after(total):
                reader.replace_input_with(total, add_call(total, snapshot, total))


def _is_of_a_weight(item: Node, loss: Node) -> bool:
    sizes: Any = loss.args[6]
    return hint_of(example(item).shape[0]) == hint_of(example(sizes[0]) if isinstance(sizes[0], Node) else sizes[0])


def _sum_with(node: Node) -> Node | None:
    """The addition that `node` goes into, past views and casts."""
    while len(node.users) == 1 and (is_view(node := next(iter(node.users))) or inductor_fuses(node)):
        if node.target is aten.add.Tensor:
            return node
    return None
