"""The nodes that one pass over a matrix's rows can compute."""

import itertools
import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch.fx import Node

from ....epilogue.builder import Unsupported
from ....epilogue.spec import MATMUL_DTYPES
from ....epilogue.table import DTYPE_NAMES
from ....toolchain.sizes import depends_on_data, expression_of
from ..epilogues.regions.elementwise import check_translatable, is_elementwise
from ..epilogues.regions.nodes import (
    RESHAPES,
    aten,
    base_of,
    example,
    first_input,
    is_tensor,
    reduces_last_axis,
    shape_of,
)

FLOATS = (*MATMUL_DTYPES, torch.float32)
ROW_REDUCTIONS = {aten.sum.dim_IntList: "row_sum", aten.mean.dim: "row_sum", aten.amax.default: "row_max"}
COPIES = (*RESHAPES, aten.expand.default)  # of the same values, where they keep the rows and columns


@dataclass(frozen=True)
class Region:
    name: str
    rows: "Rows"
    members: list[Node]  # in the graph's order, with the sums
    results: list[Node]  # the members that others need, but the sums
    deadline: Node  # the kernel must run before it
    sums: list[Node] = field(default_factory=list)  # down the columns
    reread: list[Node] = field(default_factory=list)  # what Inductor would write and read again for a sum


class Rows:
    """The rows and columns of `matrix`, whose last axis is the columns."""

    def __init__(self, matrix: Node) -> None:
        *leading, self.columns = 1, *shape_of(matrix)
        self.matrix, self.count = matrix, math.prod(leading)

    def have_width(self, least: int, most: int) -> bool:
        is_known = self.columns.is_Integer and not any(map(depends_on_data, shape_of(self.matrix)))
        return bool(is_known and least <= self.columns <= most)

    def axes(self, node: Node) -> str | None:
        """m for the rows and n for the columns. None for a tensor that is no such matrix, nor a broadcast of one."""
        if not is_tensor(node) or example(node).device != example(self.matrix).device:
            return None
        *leading, last = (1, *shape_of(node))
        rows, columns = {1: "", self.count: "m"}.get(math.prod(leading)), {1: "", self.columns: "n"}.get(last)
        return None if rows is None or columns is None or example(node).dtype not in DTYPE_NAMES else rows + columns

    def is_reduction(self, node: Node) -> bool:
        reduces = node.target in ROW_REDUCTIONS and reduces_last_axis(node) and is_of_floats(node)
        return reduces and (self.axes(first_input(node)), self.axes(node)) == ("mn", "m")

    def can_compute(self, node: Node) -> bool:
        if node.op != "call_function" or any(self.axes(each) is None for each in (node, *tensor_inputs(node))):
            return False
        if node.target in RESHAPES:
            return self.axes(node) == self.axes(first_input(node))
        return node.target in COPIES or self.is_reduction(node) or _is_translatable(node)

    def after_reductions(self, members: Iterable[Node]) -> set[Node]:
        """The reductions among `members`, and all that depends on one."""
        found: set[Node] = set()
        for node in sorted(members):
            if self.is_reduction(node) or not found.isdisjoint(node.all_input_nodes):
                found.add(node)
        return found

    def leaves_of(self, members: list[Node]) -> dict[Node, str]:
        """What they read, and its axes."""
        inside = set(members)
        return {each: self.axes(each) or "" for node in members for each in tensor_inputs(node) if each not in inside}


def tensor_inputs(node: Node) -> list[Node]:
    return list(filter(is_tensor, node.all_input_nodes))


def readers(node: Node) -> list[Node]:
    """The users that need more than its sizes."""
    return [user for user in node.users if not isinstance(user.meta.get("val"), torch.SymInt)]


def producer_of(node: Node) -> Node:
    base = base_of(node)
    return first_input(base) if base.target is operator.getitem else base


def is_of_floats(total: Node) -> bool:
    """A sum into a narrower type would round each term first."""
    terms = example(first_input(total)).dtype
    return terms in FLOATS and example(total).dtype in (terms, torch.float32)


def has_one_row_stride(node: Node) -> bool:
    axes = zip(shape_of(node)[:-1], map(expression_of, example(node).stride()), strict=False)
    pairs = itertools.pairwise((size, stride) for size, stride in axes if size != 1)
    return all(outer == size * stride for (_, outer), (size, stride) in pairs)


def _is_translatable(node: Node) -> bool:
    if not is_elementwise(node):
        return False
    try:
        check_translatable(node, example(node).device)
    except Unsupported:
        return False
    return True
