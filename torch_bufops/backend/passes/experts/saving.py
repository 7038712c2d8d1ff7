"""Where a weight's gradient reads gathered rows, save the table and the index, and gather again."""

import itertools

from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from ....ops.snapshots import snapshot
from ....toolchain.inductor import is_in_backward
from ....toolchain.sizes import hint_of
from ...options import Options
from ..epilogues.regions.elementwise import is_elementwise
from ..epilogues.regions.nodes import aten, base_of, consumers, example, is_view, reachable
from ..writer import Writer
from .dense import gathering_matmuls
from .rows import flatten_indices, gather_at, grouped_matmuls, ragged_operands, rows_in


def gather_again_in_backward(graph: Graph, options: Options) -> None:
    flatten_indices(graph)
    matmuls = grouped_matmuls(graph, options) + gathering_matmuls(graph, options)
    # Checkpoints would share one zero for all their masks, and save it. Backward could then not see that it is zero.
    for constant in graph.find_nodes(op="call_function", target=aten.scalar_tensor.default) if matmuls else ():
        constant.meta.pop("recompute", None)
    for matmul in itertools.filterfalse(is_in_backward, grouped_matmuls(graph, options)):
        _save_after_bias(matmul)
    for matmul in filter(is_in_backward, matmuls):
        for operand in filter(None, ragged_operands(matmul)):
            rows = rows_in(operand, scaled=False)
            gather, again = gather_at(rows.source), (rows.source, *rows.chain)
            # Inside a checkpoint, its policy decides.
            if not gather or is_in_backward(rows.source) or any("recompute" in each.meta for each in again):
                continue
            table = gather[0]
            if hint_of(example(table).shape[0]) > hint_of(example(operand).shape[0]):
                continue
            if _could_change_unnoticed(table):
                with graph.inserting_before(rows.source):
                    rows.source.replace_input_with(table, Writer(rows.source)(snapshot, table))
            for node in again:
                node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
            for user in (user for user in operand.users if matmul in user.users and not is_in_backward(user)):
                user.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE  # its transpose


def _save_after_bias(matmul: Node) -> None:
    """The bare product would take as much memory, and leave backward to gather and add the bias again."""
    for total in (user for user in matmul.users if user.target is aten.add.Tensor):
        readers = reachable(total, lambda user: is_view(user) or is_elementwise(user))
        if any(map(gather_at, total.all_input_nodes)) and any(map(is_in_backward, readers)):
            total.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)


def _could_change_unnoticed(table: Node) -> bool:
    """Whether the caller holds `table`, and eager would not save it, and so not object to a write before backward."""
    base = base_of(table)
    readers = list(consumers(base))
    is_held = base.op == "placeholder" or any(each.op == "output" for each in readers)
    return is_held and not any(is_in_backward(each) for each in readers if each.op != "output")
