"""Byproducts: operands of later matmuls that an epilogue can compute from what it loads anyway.

The gradient of an expert's gate reads the gate's input. So does the gate's result, which the weight's gradient needs.
"""

from torch.fx import Node

from .....epilogue.builder import Unsupported
from .....ops.fp8_casts import quantize_groups
from .branches import Branches
from .elementwise import check_translatable, is_elementwise
from .growth import are_available
from .nodes import MATMULS, bytes_of, consumers, example, is_view, ragged_axis, reachable, shape_of
from .region import Region

LIGHT_EPILOGUE = 30  # instructions. SwiGLU's gradient has room for a byproduct; gpt-oss's would spill too much.


def add_byproducts(region: Region, branches: Branches) -> int:
    """To a trimmed region of ragged rows. Returns the bytes that Inductor's kernels then no longer move."""
    root, saved_bytes = region.matmuls[0], 0
    if ragged_axis(root) != "m" or region.is_gate:
        return 0
    loaded = _large_loads(branches, root, *region.members)
    downstream = {node for each in loaded for node in reachable(each, _keeps_elements)}
    for node in sorted(downstream - branches.region.members.keys()):
        if _suits(node, region, branches):
            branches.region.members[node] = region.members[root]
            if (own := _large_loads(branches, root, node)) <= loaded:
                region.members[node], region.stored = region.members[root], (*region.stored, node)
                saved_bytes += sum(map(bytes_of, (node, *own)))
            else:
                del branches.region.members[node]
    return saved_bytes


def _keeps_elements(node: Node) -> bool:
    return is_view(node) or is_elementwise(node)


def _large_loads(branches: Branches, root: Node, *members: Node) -> set[Node]:
    sides = (side for node in members for side in branches.loads_of_member(node))
    return {side.node for side in sides if shape_of(side.node) == shape_of(root)}


def _suits(node: Node, region: Region, branches: Branches) -> bool:
    root, facts = region.matmuls[0], branches.facts
    if not is_elementwise(node) or node in facts.claimed or not all(user > root for user in node.users):
        return False
    is_operand = all(each.target in (*MATMULS, quantize_groups) for each in consumers(node))
    if not is_operand or not facts.run_together(node, root):
        return False
    if (shape_of(node), example(node).dtype) != (shape_of(root), example(root).dtype):
        return False
    try:
        check_translatable(node, example(root).device)
    except Unsupported:
        return False
    is_free = are_available(node.all_input_nodes, branches.region, facts) and example(node).is_contiguous()
    return is_free and region.members.keys().isdisjoint(reachable(node, lambda _: True))
