"""Side branches: elementwise work that feeds a region, and is cheaper to redo in the epilogue than to load."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.fx import Node

from .....epilogue.aten import operator_name
from .....epilogue.builder import Unsupported
from .....epilogue.table import OPERATIONS
from .....toolchain.sizes import hint_of
from .elementwise import check_translatable
from .layout import Layout, before_permuting, broadcast_from, pieces_of, reshaped
from .nodes import (
    MATMULS,
    RESHAPES,
    addend_of,
    argument,
    aten,
    bytes_of,
    example,
    first_input,
    is_tensor,
    offsets_of,
    shape_of,
)
from .region import GraphFacts, Region
from .scales import scale_layouts, scales_of

MAX_DEPTH = 32
COSTLY = 20  # instructions


class Side(NamedTuple):
    """A tensor from outside the region, and how it lines up with the product."""

    node: Node
    layout: Layout


class Branches:
    def __init__(self, region: Region, facts: GraphFacts) -> None:
        self.region, self.facts = region, facts
        self._loads: dict[Side, frozenset[Side]] = {}

    def side(self, node: Node, layout: Layout) -> Side:
        """The tensor behind `node`, an input of something with `layout`. Views of one tensor give the same side."""
        while True:
            layout = broadcast_from(layout, shape_of(node))
            if node.target is aten.permute.default:
                layout = before_permuting(layout, argument(node, 1, "dims"))
            elif node.target in RESHAPES:
                try:
                    layout = reshaped(layout, shape_of(first_input(node)))
                except Unsupported:
                    return Side(node, layout)  # the view itself lines up with the product, so load through it
            elif node.target is not aten.expand.default:
                return Side(node, layout)
            node = first_input(node)

    def loads_of_member(self, node: Node) -> frozenset[Side]:
        """What the kernel reads to compute one member of the region."""
        return frozenset().union(*map(self.loads, self._inputs(Side(node, self.region.members[node].layout))))

    def is_loaded(self, side: Side) -> bool:
        return side in self.loads(side)

    def loads(self, side: Side, depth: int = 0) -> frozenset[Side]:
        """What the kernel reads to get `side`: the tensor itself, or what it is recomputed from."""
        if side not in self._loads:
            self._loads[side] = frozenset({side})
            # The accumulator holds the earlier summands, so no sum of them may be loaded as well.
            in_sum = side.node in self.region.summands or side.node in self.region.additions
            if in_sum or (depth < MAX_DEPTH and self._can_recompute(side)):
                sources = frozenset().union(*(self.loads(each, depth + 1) for each in self._inputs(side)))
                if in_sum or self._worth_recomputing(side.node, sources):
                    self._loads[side] = sources
        return self._loads[side]

    def _inputs(self, side: Side) -> Iterator[Side]:
        node = side.node
        plain = filter(None, [addend_of(node)] if node.target in MATMULS else node.all_input_nodes)
        inputs = [*((each, side.layout) for each in plain), *scale_layouts(node, side.layout)]
        return (
            self.side(each, layout) for each, layout in inputs if is_tensor(each) and each not in self.region.members
        )

    def index_axis(self, side: Side) -> str | None:
        """The axis of the product whose indices `side` counts, if it is an `arange` over a whole one."""
        node, pieces = side.node, pieces_of(side.layout)
        plain = node.target is torch.ops.prims.iota.default and (node.kwargs["start"], node.kwargs["step"]) == (0, 1)
        whole = plain and len(pieces) == 1 and pieces[0].size == self.region.extents.get(pieces[0].axis)
        return pieces[0].axis if whole else None

    def _can_recompute(self, side: Side) -> bool:
        if self.index_axis(side):
            return True
        node, root = side.node, self.region.matmuls[0]
        if node in self.facts.claimed or not self.facts.run_together(node, root):
            return False
        if scales_of(root) and node.all_input_nodes and _elements(node) < _elements(root):
            return False  # scales, before or after the matmul, are the very numbers that the graph computes
        operation = OPERATIONS.get(operator_name(node.target))
        if operation and operation.instructions >= COSTLY and _elements(node) < _elements(root):
            return False  # such as RoPE's cosines, which every head would compute again
        try:
            check_translatable(node, example(root).device)
        except Unsupported:
            return False
        return True

    def _worth_recomputing(self, node: Node, sources: frozenset[Side]) -> bool:
        if not sources:
            return True  # a constant
        if offsets_of(self.region.matmuls[0]) and all(each.node.target is aten.view.dtype for each in sources):
            return True  # two interleaved values in each word, which is loaded once for all that is made of them
        if self.facts.is_in_memory(node):
            return False
        reads_no_more = sum(bytes_of(source.node) for source in sources) <= 1.25 * bytes_of(node)
        saves_a_kernel = len(node.users) == 1 and all(self.facts.is_in_memory(source.node) for source in sources)
        return reads_no_more or saves_a_kernel


def _elements(node: Node) -> int:
    return hint_of(example(node).numel())
