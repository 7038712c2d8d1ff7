"""Matmuls that are only ever added up run as one, over their K segments in turn."""

from collections.abc import Sequence, Set

import torch
from torch.fx import Graph, Node

from .....ops.indexed_mm import indexed_mm
from .....ops.token_losses import token_losses
from .....toolchain.sizes import hint_of
from ....report.sites import phase_of
from .nodes import (
    MATMULS,
    RESHAPES,
    SCALED_MMS,
    add_call,
    aten,
    example,
    first_input,
    is_tensor,
    matmul_operands,
    matmul_sizes,
    offsets_of,
    ragged_axis,
    shape_of,
    take_rows,
)

MAX_SEGMENTS = 8
MAX_DEPTH = 48  # additions and reshapes between a summand and the sum


def summands_with(matmul: Node, claimed: Set[Node]) -> tuple[list[Node], set[Node]]:
    """The matmuls of the sum that `matmul` is in, in graph order, and the additions that join them."""
    path = [matmul]
    while len(path[-1].users) == 1 and _passes_sum(user := next(iter(path[-1].users)), matmul) and user not in claimed:
        path.append(user)
    # The shortest path that reaches all the summands: what follows it is an ordinary epilogue.
    trees = [_tree(top, matmul, claimed) for top in path[:MAX_DEPTH]]
    fitting = [tree for tree in trees if len(tree[0]) <= MAX_SEGMENTS]
    summands, additions = max(fitting, key=lambda tree: len(tree[0]))
    return sorted(summands), additions


def spans_a_checkpoint(summands: Sequence[Node]) -> bool:
    """Whether backward computes a matmul again amid `summands`. One launch would hold what checkpoints free in turn."""
    graph, first, last = summands[0].graph, summands[0], summands[-1]
    again = (node for node in graph.nodes if first < node < last and "recompute" in node.meta)
    return phase_of(graph) == "backward" and any(node.target in (*MATMULS, token_losses) for node in again)


def scale_thin_summands_first(graph: Graph) -> None:
    """`y + (h @ b) * c` becomes `y + (h * c) @ b` where h is thin, as LoRA's is. That product can then join y's sum."""
    for scaled in graph.find_nodes(op="call_function", target=aten.mul.Tensor):
        factor, product = scaled.args[1], first_input(scaled)
        while product.target in RESHAPES and len(product.users) == 1:
            product = first_input(product)
        is_thin = product.target is aten.mm.default and len(product.users) == 1 and _is_thin(product)
        if not is_thin or not isinstance(factor, (int, float)) or not 2**-16 < abs(factor) < 2**16:
            continue
        if len(scaled.users) == 1 and _tree(next(iter(scaled.users)), product, set())[0]:
            with graph.inserting_before(product):
                product.update_arg(0, add_call(product, aten.mul.Tensor, first_input(product), factor))
            scaled.replace_all_uses_with(first_input(scaled))
            graph.erase_node(scaled)


def _is_thin(matmul: Node) -> bool:
    """In float16 the scaled operand could overflow."""
    _, columns, depth = map(hint_of, matmul_sizes(matmul))
    return example(matmul).dtype == example(first_input(matmul)).dtype == torch.bfloat16 and 4 * depth <= columns


def _tree(node: Node, like: Node, claimed: Set[Node], depth: int = MAX_DEPTH) -> tuple[list[Node], set[Node]]:
    if node is like or _can_join(node, like):
        return [node], set()
    summands: list[Node] = []
    additions: set[Node] = set()
    for child in node.all_input_nodes if depth and _passes_sum(node, like) else ():
        if is_tensor(child) and len(child.users) == 1 and child not in claimed:
            below, joins = _tree(child, like, claimed, depth - 1)
            summands, additions = summands + below, additions | joins
    return summands, (additions | {node}) if summands and node.target is aten.add.Tensor else additions


def _passes_sum(node: Node, like: Node) -> bool:
    """Whether each element of `node` is that of its input, or that plus something else."""
    if node.target in RESHAPES:
        return True
    inputs = node.all_input_nodes
    return (
        node.target is aten.add.Tensor
        and not node.kwargs
        and len(inputs) == 2
        and all(is_tensor(each) and shape_of(each) == shape_of(node) for each in inputs)
        and example(node).dtype == example(like).dtype
    )


def _can_join(node: Node, like: Node) -> bool:
    if node.target not in MATMULS or node.kwargs or like.kwargs or shape_of(node) != shape_of(like):
        return False
    if node.target in SCALED_MMS or like.target in SCALED_MMS:
        return False  # each product has scales of its own
    if offsets_of(node) is not offsets_of(like) or ragged_axis(node) not in ("", "m"):
        return False
    if any(take_rows is matmul_operands(each)[0].target or each.target is indexed_mm for each in (node, like)):
        return False  # rows or weights are gathered for one K segment only
    return _kind(node) == _kind(like) and 0 not in shape_of(matmul_operands(node)[0])


def _kind(matmul: Node) -> tuple[object, ...]:
    """K segments share the dtype and the operand layouts."""
    return tuple(
        (example(each).dtype, isinstance(step := example(each).stride(-1), int) and step == 1)
        for each in matmul_operands(matmul)[:2]
    )
