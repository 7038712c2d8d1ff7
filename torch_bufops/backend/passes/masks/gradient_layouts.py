"""Keep the strides that eager gives a gradient, where they can last until it leaves the graph."""

from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from .internals import example, target_name, tensors_in

_NEW_GRADIENT_LAYOUT = ("linear", "conv1d", "conv2d", "embedding", "addmm", "mm", "bmm", "baddbmm", "matmul", "einsum")


def layout_reaches_an_input(node: Node) -> bool:
    pending, seen = [node], {node}
    while pending:
        node = pending.pop()
        if not any(tensor.requires_grad and tensor.dim() > 1 for tensor in tensors_in(example(node))):
            continue
        if node.op == "placeholder":
            return True
        if target_name(node) not in _NEW_GRADIENT_LAYOUT or len(node.all_input_nodes) == 1:
            pending += [each for each in node.all_input_nodes if each not in seen]
            seen.update(node.all_input_nodes)
    return False


def with_gradient_order(build: Any, tensor: Node, axes: Sequence[int]) -> Node:
    """A view of `tensor` whose gradient gets that order in memory, since the backward of `select` allocates anew."""
    if not axes:
        return tensor
    selected = build("select", build("unsqueeze", build("permute", tensor, list(axes)), 0), 0, 0)
    return build("permute", selected, [axes.index(axis) for axis in sorted(axes)])
