"""Backward must not read an input or a result that has been overwritten since forward read it."""

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from ...ops.snapshots import snapshot
from ...toolchain.inductor import is_in_backward
from ..options import Options
from .epilogues.regions.nodes import (
    add_call,
    aten,
    bytes_of,
    consumers,
    example,
    first_input,
    inductor_fuses,
    is_tensor,
    is_view,
    reachable,
)


def copy_overwritten_inputs(graph: Graph, options: Options) -> None:
    """Inductor may save an input to recompute from, though the graph itself goes on to overwrite it."""
    for write in graph.find_nodes(op="call_function", target=aten.copy_.default):
        written = first_input(write)
        if written.op == "placeholder" and not is_in_backward(write) and _may_be_read_in_backward(written):
            readers = [user for user in written.users if user is not write]
            with graph.inserting_before(min(readers)):
                copy = add_call(written, snapshot, written)
            for reader in readers:
                reader.replace_input_with(written, copy)


def _may_be_read_in_backward(node: Node) -> bool:
    def is_cheap(user: Node) -> bool:
        return is_view(user) or inductor_fuses(user) or user.target is aten.select_scatter.default

    return any(map(is_in_backward, reachable(node, is_cheap)))


def save_derived_masks(graph: Graph, options: Options) -> None:
    """Where eager saves only what it computes from labels or a mask, backward does not compute that again.

    The caller may refill such a buffer before backward.
    """
    for given in filter(is_tensor, graph.find_nodes(op="placeholder")):
        readers = list(consumers(given)) if example(given).dtype in (torch.bool, torch.int32, torch.int64) else []
        if not any(map(is_in_backward, readers)):
            for reader in filter(is_tensor, readers):
                if bytes_of(reader) <= bytes_of(given):
                    reader.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)


def save_inputs_whole(graph: Graph, options: Options) -> None:
    """Where backward reads a view of an input or of a result, save that tensor itself.

    Inductor's views have version counters of their own. A caller could overwrite such a tensor before backward, and
    get wrong gradients where eager raises.
    """
    results = {node for node in graph.output_node().all_input_nodes if not is_in_backward(node)}
    views: dict[Node, None] = {}
    for node in filter(is_view, graph.nodes):
        source = first_input(node)
        if node not in results and (source in views or source in results or source.name.startswith("primals")):
            views[node] = None
    needed: set[Node] = set()
    for view in reversed(views):
        if any(user in needed or (is_in_backward(user) and user not in views) for user in view.users):
            needed.add(view)
            view.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
