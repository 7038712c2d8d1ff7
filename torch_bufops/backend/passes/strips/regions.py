"""The nodes that one pass over a matrix's rows can compute."""

import itertools
import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch.fx import Node

from ....epilogue.builder import Unsupported
from ....epilogue.spec import MATMUL_DTYPES
from ....epilogue.table import DTYPE_NAMES
from ....ops.fused import fused_gemm
from ....toolchain.sizes import depends_on_data, expression_of
from ..epilogues.regions.elementwise import check_translatable, is_elementwise
from ..epilogues.regions.layout import Layout, Piece, layout_of, reshaped
from ..epilogues.regions.nodes import (
    RESHAPES,
    argument,
    aten,
    base_of,
    example,
    first_input,
    is_matmul_or_attention,
    is_tensor,
    reduces_last_axis,
    shape_of,
)

MAX_MEMBERS = 160
FLOATS = (*MATMUL_DTYPES, torch.float32)
ROW_REDUCTIONS: dict[Any, str] = {
    aten.sum.dim_IntList: "row_sum",
    aten.mean.dim: "row_sum",
    aten.amax.default: "row_max",
}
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
    rounded: frozenset[Node] = frozenset()  # the members that later ones read as their type holds them
    layouts: dict[Node, Layout] = field(default_factory=dict)  # of results and terms, where shapes do not tell

    @property
    def samples(self) -> sympy.Expr:
        return next((each for each in map(samples_of, self.sums) if each != 1), sympy.Integer(1))

    def layout_of(self, node: Node) -> Layout:
        return self.layouts[node] if node in self.layouts else self.rows.layout_of(node)


class Rows:
    """The rows and columns of `matrix`, whose last axis is the columns."""

    def __init__(self, matrix: Node) -> None:
        *leading, self.columns = 1, *shape_of(matrix)
        self.matrix, self.count = matrix, sympy.Mul(*leading)

    def have_width(self, least: int, most: int) -> bool:
        is_known = self.columns.is_Integer and not any(map(depends_on_data, shape_of(self.matrix)))
        return bool(is_known and least <= self.columns <= most)

    def axes(self, node: Node) -> str | None:
        """m for the rows and n for the columns. None for a tensor that is no such matrix, nor a broadcast of one."""
        if self.is_foreign(node):
            return None
        *leading, last = (1, *shape_of(node))
        rows, columns = {1: "", self.count: "m"}.get(math.prod(leading)), {1: "", self.columns: "n"}.get(last)
        return None if rows is None or columns is None else rows + columns

    def is_foreign(self, node: Node) -> bool:
        """Whether the kernel could not read it, whatever its shape."""
        if not is_tensor(node):
            return True
        return example(node).device != example(self.matrix).device or example(node).dtype not in DTYPE_NAMES

    def layout_of(self, node: Node) -> Layout:
        """For a node that has `axes`."""
        pieces = (Piece("m", self.count), Piece("n", self.columns))
        return reshaped(layout_of([each for each in pieces if each.axis in (self.axes(node) or "")]), shape_of(node))

    def is_reduction(self, node: Node) -> bool:
        return is_row_reduction(node) and (self.axes(first_input(node)), self.axes(node)) == ("mn", "m")

    def can_compute(self, node: Node) -> bool:
        if node.op != "call_function" or any(self.axes(each) is None for each in (node, *tensor_inputs(node))):
            return False
        if node.target in RESHAPES:
            return self.axes(node) == self.axes(first_input(node))
        return node.target in COPIES or self.is_reduction(node) or is_translatable(node)

    def is_modulation(self, node: Node) -> bool:
        """Whether it combines a whole matrix with any broadcast, such as one with a row for each sample."""
        inputs = tensor_inputs(node)
        is_whole = self.axes(node) == "mn" and "mn" in map(self.axes, inputs)
        return is_whole and not any(map(self.is_foreign, inputs)) and is_translatable(node)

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


def multiplies_matrices(node: Node) -> bool:
    return is_matmul_or_attention(node) or node.target is fused_gemm


def producer_of(node: Node) -> Node:
    base = base_of(node)
    return first_input(base) if base.target is operator.getitem else base


def is_row_reduction(node: Node) -> bool:
    return node.target in ROW_REDUCTIONS and reduces_last_axis(node) and _is_of_floats(node)


def is_column_sum(node: Node) -> bool:
    """Over all the leading axes."""
    return samples_of(node) == 1 and len(argument(node, 1, "dim")) == example(first_input(node)).dim() - 1


def samples_of(node: Node) -> sympy.Expr | None:
    """For a sum down the columns within each of several equal runs of rows, as for a modulation: how many."""
    if node.target is not aten.sum.dim_IntList or not _is_of_floats(node):
        return None
    shape = shape_of(first_input(node))
    axes = sorted(axis % len(shape) for axis in argument(node, 1, "dim") or ()) if shape else []
    return sympy.Mul(*shape[: axes[0]]) if axes and axes == list(range(axes[0], len(shape) - 1)) else None


def _is_of_floats(total: Node) -> bool:
    """A sum into a narrower type would round each term first."""
    terms = example(first_input(total)).dtype
    return terms in FLOATS and example(total).dtype in (terms, torch.float32)


def has_one_row_stride(node: Node) -> bool:
    axes = zip(shape_of(node)[:-1], map(expression_of, example(node).stride()), strict=False)
    pairs = itertools.pairwise((size, stride) for size, stride in axes if size != 1)
    return all(outer == size * stride for (_, outer), (size, stride) in pairs)


def is_translatable(node: Node) -> bool:
    if not is_elementwise(node):
        return False
    try:
        check_translatable(node, example(node).device)
    except Unsupported:
        return False
    return True
