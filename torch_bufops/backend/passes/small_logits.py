"""Return a copy of logits that are too few for the loss rewrites, so that the caller may write to them, as in eager.

Eager saves the log-probabilities. Inductor saves the logits in their place, and then raises over a write to them or,
if they are returned as a view, computes the gradient from what was written.
"""

from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from ...ops.snapshots import snapshot
from ...toolchain.sizes import hint_of
from ..options import Options
from ..report.sites import phase_of
from .epilogues.regions.nodes import (
    add_call,
    base_of,
    example,
    inductor_fuses,
    is_tensor,
    is_view,
    reachable,
    source_name,
)
from .loss.regions import MIN_LOGITS


def copy_small_logits(graph: Graph, options: Options) -> None:
    output = graph.output_node()
    results = list(filter(is_tensor, output.all_input_nodes)) if phase_of(graph) == "backward" else []
    bases = list(map(base_of, results))
    for result, base in zip(results, bases, strict=True):
        is_own = base.op == "call_function" and bases.count(base) == 1 and example(result).is_contiguous()
        if is_own and hint_of(example(result).numel()) < MIN_LOGITS and _feeds_a_loss(base):
            # Computed again in backward, they would need inputs that eager does not save, such as the bias.
            base.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)
            with graph.inserting_after(result):
                output.replace_input_with(result, add_call(result, snapshot, result))


def _feeds_a_loss(node: Node) -> bool:
    readers = reachable(node, lambda user: is_view(user) or inductor_fuses(user))
    return source_name(node) != "_log_softmax" and any(source_name(user) == "_log_softmax" for user in readers)
