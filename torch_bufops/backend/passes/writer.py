"""Add nodes to an ATen graph on behalf of one that they replace."""

from typing import Any

import torch
from torch.fx import Node

from ...toolchain.origin import inherit_placement
from .epilogues.regions.nodes import CONVERT, GROUPED_MM, add_call, aten, example


class Writer:
    """Adds nodes at the graph's insertion point, with the origin and the checkpoint policy of `origin`."""

    def __init__(self, origin: Node) -> None:
        self._origin = origin

    def __call__(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        node = add_call(self._origin, target, *args, **kwargs)
        inherit_placement(node, self._origin)
        return node

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        if example(node).dtype == dtype:
            return node
        node = self(CONVERT, node, dtype)
        node.meta["original_aten"] = GROUPED_MM  # the user wrote no cast here, so an epilogue need not round
        return node

    def length(self, of: Node) -> Node | int:
        count = example(of).shape[0]
        return count if isinstance(count, int) else self(aten.sym_size.int, of, 0)

    def row_numbers(self, of: Node, dtype: torch.dtype) -> Node:
        placement = {"dtype": dtype, "device": example(of).device, "requires_grad": False}
        return self(torch.ops.prims.iota.default, self.length(of), start=0, step=1, **placement)

    def masked(self, node: Node, masks: tuple[tuple[Node, bool], ...], fill: int = 0) -> Node:
        for mask, at in masks:
            other = self(aten.scalar_tensor.default, fill, dtype=example(node).dtype, device=example(node).device)
            node = self(aten.where.self, mask, *((other, node) if at else (node, other)))
        return node
