"""Where backward reads a view of an input, save the input itself.

Inductor's views have version counters of their own. A caller could overwrite such an input before backward, and get
wrong gradients where eager raises.
"""

from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from ...toolchain.inductor import is_in_backward
from ..options import Options
from .epilogues.regions.nodes import first_input, is_view


def save_inputs_whole(graph: Graph, options: Options) -> None:
    views: dict[Node, None] = {}
    for node in graph.nodes:
        if is_view(node) and (first_input(node) in views or first_input(node).name.startswith("primals")):
            views[node] = None
    needed: set[Node] = set()
    for view in reversed(views):
        if any(user in needed or (is_in_backward(user) and user not in views) for user in view.users):
            needed.add(view)
            view.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
