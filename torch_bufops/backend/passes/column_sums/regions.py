"""Find the sums down the columns that one pass over the same rows can take, and the work that leads to them."""

import itertools
import math
import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch.fx import Node

from ....epilogue.builder import Unsupported
from ....epilogue.spec import MATMUL_DTYPES
from ....epilogue.table import DTYPE_NAMES
from ....ops.fused import fused_gemm
from ....toolchain.sizes import expression_of
from ..epilogues.regions.elementwise import check_translatable, is_elementwise
from ..epilogues.regions.nodes import (
    RESHAPES,
    argument,
    aten,
    base_of,
    bytes_of,
    consumers,
    example,
    first_input,
    inductor_fuses,
    is_matmul_or_attention,
    is_tensor,
    reduces_last_axis,
    shape_of,
)

FLOATS = (*MATMUL_DTYPES, torch.float32)
ROW_SUMS = (aten.sum.dim_IntList, aten.mean.dim)
COPIES = (*RESHAPES, aten.expand.default)  # of the same values, where they keep the rows and columns
MAX_MEMBERS = 160


def is_column_sum(node: Node) -> bool:
    if node.target is not aten.sum.dim_IntList or not _is_of_floats(node):
        return False
    rank = example(first_input(node)).dim()
    return rank > 1 and sorted(axis % rank for axis in argument(node, 1, "dim") or ()) == list(range(rank - 1))


def tensor_inputs(node: Node) -> list[Node]:
    return list(filter(is_tensor, node.all_input_nodes))


def readers(node: Node) -> list[Node]:
    """The users that need more than its sizes."""
    return [user for user in node.users if not isinstance(user.meta.get("val"), torch.SymInt)]


def producer_of(node: Node) -> Node:
    base = base_of(node)
    return first_input(base) if base.target is operator.getitem else base


def is_stored_anyway(node: Node) -> bool:
    return any(not inductor_fuses(user) for user in consumers(node))


@dataclass(frozen=True)
class Region:
    members: list[Node]  # in the graph's order, with the sums
    leaves: dict[Node, str]  # what they read, and its axes: m for the rows and n for the columns, or none
    sums: list[Node]
    results: list[Node]  # the full-size members that others need
    reread: list[Node]  # what Inductor would write and read again for a sum
    next_matmul: Node  # or attention, or the graph's output. The kernel must run before it.


class Growth:
    """Grows a region from one column sum, up to the next matmul. It stops at what earlier regions have `stored`."""

    def __init__(self, seed: Node, stored: set[Node]) -> None:
        *leading, self._columns = shape_of(first_input(seed))
        self._rows, self._seed, self._stored = math.prod(leading), seed, stored
        self._next_matmul = seed
        while not (self._next_matmul.op == "output" or _multiplies_matrices(self._next_matmul)):
            self._next_matmul = self._next_matmul.next
        self._members: set[Node] = set()
        self._leaves: set[Node] = set()
        tried, pending = {seed}, [seed]
        for node in pending:  # which grows
            new = {each for source in self._admit(node) for each in self._neighbours(source)} - tried
            tried |= new
            pending += sorted(new)
        self.sums = sorted(filter(is_column_sum, self._members))

    def region(self) -> Region | None:
        """None if the kernel would need more memory traffic than Inductor's."""
        reduced: set[Node] = set()
        for node in sorted(self._members):
            if self._is_row_sum(node) or not reduced.isdisjoint(node.all_input_nodes):
                reduced.add(node)
        members = self._trimmed(self._behind([*self.sums, *reduced]))
        leaves = {each: self._axes(each) or "" for node in sorted(members) for each in tensor_inputs(node)}
        leaves = {each: axes for each, axes in leaves.items() if each not in members}
        results = [each for each in sorted(members - {*self.sums}) if self._must_store(each, members, each in reduced)]
        matrices = [each for each, axes in leaves.items() if axes == "mn"]
        is_flat = all(self._axes(each) == "mn" and example(each).is_contiguous() for each in results)
        is_flat &= all(map(_has_one_row_stride, matrices))
        are_floats = all(example(each).dtype in FLOATS for each in results)
        is_free = all(self._is_in_memory(base_of(each)) for each in matrices)
        is_small = sum(map(bytes_of, set(map(base_of, results)))) <= sum(map(bytes_of, matrices))
        if not (matrices and is_flat and are_floats and is_free and is_small):
            return None
        reread = [first_input(each) for each in self.sums if each in reduced]
        return Region(sorted(members), leaves, self.sums, results, reread, self._next_matmul)

    def _admit(self, node: Node) -> set[Node]:
        """Adds `node` and all that it is computed from, unless some of that comes too late. Returns what is new."""
        if node in self._members or not (self._can_compute(node) or self._sums_own_rows(node)):
            return set()
        members, leaves, pending = {node}, set(), [node]
        for member in pending:
            for each in set(tensor_inputs(member)) - members - self._members:
                if self._can_compute(each) and len(members) <= MAX_MEMBERS:
                    members.add(each)
                    pending.append(each)
                else:
                    leaves.add(each)
        new = members | (leaves - self._leaves)
        members, leaves = members | self._members, leaves | self._leaves
        is_late = any(base_of(each) in members or producer_of(each) >= self._next_matmul for each in leaves)
        if is_late or len(members) > MAX_MEMBERS:
            return set()
        self._members, self._leaves = members, leaves
        return new

    def _neighbours(self, node: Node) -> Iterator[Node]:
        """Its users; and for a leaf, the sums of its producer's other results, such as those of Q, K and V."""
        if self._axes(node) == "mn" or self._is_row_sum(node) or (self._axes(node) == "m" and node in self._members):
            yield from node.users
        if node in self._leaves and self._axes(node) == "mn" and base_of(node).target is operator.getitem:
            yield from (each for item in producer_of(node).users for each in consumers(item) if is_column_sum(each))

    def _axes(self, node: Node) -> str | None:
        """None for a tensor that is no matrix of these rows and columns, nor a broadcast of one."""
        if not is_tensor(node) or example(node).device != example(self._seed).device:
            return None
        *leading, last = (1, *shape_of(node))
        rows, columns = {1: "", self._rows: "m"}.get(math.prod(leading)), {1: "", self._columns: "n"}.get(last)
        return None if rows is None or columns is None or example(node).dtype not in DTYPE_NAMES else rows + columns

    def _sums_own_rows(self, node: Node) -> bool:
        return is_column_sum(node) and node not in self._stored and self._axes(first_input(node)) == "mn"

    def _is_row_sum(self, node: Node) -> bool:
        is_sum = node.target in ROW_SUMS and reduces_last_axis(node) and _is_of_floats(node)
        return is_sum and (self._axes(first_input(node)), self._axes(node)) == ("mn", "m")

    def _can_compute(self, node: Node) -> bool:
        if node.op != "call_function" or node in self._stored:
            return False
        if any(self._axes(each) is None for each in (node, *tensor_inputs(node))):
            return False
        if node.target in RESHAPES:
            return self._axes(node) == self._axes(first_input(node))
        if node.target in COPIES or self._is_row_sum(node):
            return True
        earlier = (user for user in consumers(node) if user < self._seed)
        if not is_elementwise(node) or any(map(_multiplies_matrices, earlier)):
            return False  # what a matmul has read is in memory already
        try:
            check_translatable(node, example(node).device)
        except Unsupported:
            return False
        return True

    def _behind(self, nodes: Iterable[Node]) -> set[Node]:
        found = list(nodes)
        seen = set(found)
        for node in found:  # which grows
            new = self._members.intersection(node.all_input_nodes) - seen
            seen |= new
            found += new
        return seen

    def _trimmed(self, members: set[Node]) -> set[Node]:
        """Without the last steps, where Inductor can take them on its way from a tensor that is no larger."""
        for node in sorted(members - {*self.sums}, reverse=True):
            sources = [each for each in tensor_inputs(node) if each in members]
            is_last = members.isdisjoint(node.users) and not is_stored_anyway(node)
            if is_last and [self._axes(each) for each in sources] == ["mn"] and bytes_of(sources[0]) <= bytes_of(node):
                members.remove(node)
        return members

    def _must_store(self, node: Node, members: set[Node], is_reduced: bool) -> bool:
        """Inductor can compute again what needs no row's sum."""
        if members.issuperset(readers(node)):
            return False
        source = base_of(node)
        return is_reduced or (source in members and self._axes(source) == "mn" and is_stored_anyway(node))

    def _is_in_memory(self, base: Node) -> bool:
        return base in self._stored or not inductor_fuses(base) or is_stored_anyway(base)


def _is_of_floats(total: Node) -> bool:
    """A sum into a narrower type would round each term first."""
    terms = example(first_input(total)).dtype
    return terms in FLOATS and example(total).dtype in (terms, torch.float32)


def _has_one_row_stride(node: Node) -> bool:
    axes = zip(shape_of(node)[:-1], map(expression_of, example(node).stride()), strict=False)
    pairs = itertools.pairwise((size, stride) for size, stride in axes if size != 1)
    return all(outer == size * stride for (_, outer), (size, stride) in pairs)


def _multiplies_matrices(node: Node) -> bool:
    return is_matmul_or_attention(node) or node.target is fused_gemm
