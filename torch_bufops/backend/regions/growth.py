"""Grow a region: from a matmul, take every user that one tile of the product is enough to compute."""

import heapq
import operator
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch.fx import Node

from ...epilogue.builder import Unsupported
from ..inductor import expression_of
from .elementwise import check_translatable
from .layout import Layout, Piece, broadcast_from, layout_of, quotient, reshaped, size_of
from .nodes import (
    MATMULS,
    RESHAPES,
    SPLITS,
    argument,
    aten,
    example,
    first_input,
    is_tensor,
    is_view,
    matmul_operands,
    shape_of,
)
from .reductions import KINDS, exponential_sum_from, reduction_at, whole_row_span
from .region import GraphFacts, Halves, Member, Region, Waits

MAX_OPERATIONS = 96
_CUTS = (aten.slice.Tensor, aten.select.int, operator.getitem)


def grow(seed: Region, facts: GraphFacts, max_operations: int = MAX_OPERATIONS) -> Region:
    """Grow from the matmul in `seed`. The result is a gate, with two N segments, if these meet in it."""
    (matmul,) = seed.matmuls
    plain = _Growth(replace(seed, members={}, stops={}, partials={}), facts, max_operations).run()
    for stop in plain.stops.values() if not seed.summands else ():
        if isinstance(stop, Halves) and quotient(shape_of(matmul)[-1], 2) is not None:
            gate = Region((matmul,), packed=True, whole_rows=seed.whole_rows)
        elif isinstance(stop, Waits) and stop.blocker not in facts.claimed and _are_siblings(matmul, stop.blocker):
            gate = Region((matmul, stop.blocker), whole_rows=seed.whole_rows)
        else:
            continue
        if _Growth(gate, facts, max_operations).run().segments_meet:
            return gate
    return plain


class _Growth:
    def __init__(self, region: Region, facts: GraphFacts, max_operations: int) -> None:
        self.region, self.facts, self.room = region, facts, max_operations
        self.root = region.matmuls[0]
        self.available: set[Node] = set()
        self.reduced: list[Layout] = []  # of the tensors whose rows the region reduces whole

    def run(self) -> Region:
        region, queue, seen = self.region, list(self.region.matmuls), set(self.region.matmuls)
        while queue:
            node = heapq.heappop(queue)
            try:
                region.members[node] = self._place(node)
            except Unsupported as stop:
                region.stops[node] = stop
                if isinstance(stop, Waits) and self.room and (source := region.members.get(first_input(node))):
                    whole = len(source.parts) == 1 and stop.blocker in region.members
                    region.partials |= exponential_sum_from(node, source.layout, region.extents) if whole else {}
                continue
            for user in node.users:
                if user not in seen and user.op != "output":
                    seen.add(user)
                    heapq.heappush(queue, user)
        return region

    def _place(self, node: Node) -> Member:
        if self.facts.mutations_before[node] != self.facts.mutations_before[self.root]:
            raise Waits(node, "an operation with side effects comes between it and the matmul")
        if node in self.region.matmuls:
            return self._place_matmul(node)
        if is_view(node) or node.target is aten.clone.default:
            return self._place_view(node, self.region.members[first_input(node)])
        if node in self.region.additions:
            return self._place_elementwise(node)
        if self.room == 0:
            raise Unsupported("the epilogue would outgrow the GPU's registers or shared memory")
        place = self._place_reduction if node.target in KINDS else self._place_elementwise
        member = self._place_concatenation(node) if node.target is aten.cat.default else place(node)
        self.room -= 1
        return member

    def _place_reduction(self, node: Node) -> Member:
        source, extents = self.region.members[first_input(node)], self.region.extents
        reduction = reduction_at(node, source.layout, extents)
        if not reduction.op.startswith("row") or not self.region.whole_rows or not whole_row_span(extents):
            self.region.partials[node] = reduction
            raise Unsupported("it spans several tiles, and Inductor's kernel reads the result anyway")
        self.reduced.append(source.layout)
        return Member(reduction.layout, source.parts, reduction=reduction)

    def _place_matmul(self, node: Node) -> Member:
        _, b, addend = matmul_operands(node)
        for operand in filter(None, (b, addend)):
            self._require_available(operand)
        extents, packed = self.region.extents, self.region.packed
        columns = [Piece("s", sympy.Integer(1 + packed)), Piece("n", extents["n"])]
        dimensions = [[Piece("b", extents["b"])], [Piece("m", extents["m"])], columns]
        segments = range(2) if packed else [self.region.matmuls.index(node)]
        return Member(layout_of(*dimensions[-example(node).dim() :]), tuple(frozenset({each}) for each in segments))

    def _place_view(self, node: Node, source: Member) -> Member:
        if node.target in SPLITS:
            return source  # each part is placed where it is picked
        if node.target is aten.permute.default:
            return Member(tuple(source.layout[axis] for axis in node.args[1]), source.parts)  # type: ignore[union-attr,index]
        if node.target is aten.clone.default and _strides(node) != _strides(first_input(node)):
            raise Unsupported("it copies into another memory layout")
        if node.target in RESHAPES:
            return Member(reshaped(source.layout, shape_of(node)), source.parts)
        if node.target in (aten.clone.default, aten.expand.default, aten.slice.Tensor) and _fills(node, source.layout):
            return Member(source.layout, source.parts)
        if node.target in _CUTS:
            return self._place_cut(node, source)
        raise Unsupported("it is a view that the epilogue cannot follow")

    def _place_cut(self, node: Node, source: Member) -> Member:
        axis, start, length = _cut_of(node)
        outermost, *inner = source.layout[axis] or [Piece("", sympy.Integer(1))]
        part: Any = quotient(start, size_of(inner))
        if outermost.axis != "s" or sympy.expand(length) != size_of(inner) or part not in range(len(source.parts)):
            raise (Halves if outermost.axis == "n" else Unsupported)("it takes only part of the result")
        kept = [inner] * (example(node).dim() == len(source.layout))
        layout = layout_of(*source.layout[:axis], *kept, *source.layout[axis:][1:])
        return Member(layout, (source.parts[int(part)],), int(part))

    def _place_concatenation(self, node: Node) -> Member:
        tensors: Any = node.args[0]
        members = [self.region.members[each] for each in tensors if each in self.region.members]
        axis, layout = argument(node, 1, "dim", 0) % example(node).dim(), members[0].layout
        alike = all(member.layout == layout and len(member.parts) == 1 for member in members)
        columns = [
            piece
            for piece in layout[axis][:1]
            if piece.axis == "n" and size_of([piece]) * piece.step == self.region.extents["n"]
        ]
        if (
            len(members) < len(tensors)
            or not alike
            or not columns
            or len({example(each).dtype for each in tensors}) > 1
        ):
            raise Unsupported("it does not put whole results of the region side by side")
        joined = (Piece("s", sympy.Integer(len(members))), *layout[axis])
        return Member(layout_of(*layout[:axis], joined, *layout[axis + 1 :]), tuple(each.parts[0] for each in members))

    def _place_elementwise(self, node: Node) -> Member:
        inputs = [each for each in node.all_input_nodes if is_tensor(each)]
        members = [self.region.members[each] for each in inputs if each in self.region.members]
        check_translatable(node, example(self.root).device)
        for each in inputs:
            if each not in self.region.members:
                self._require_available(each)
        layouts = [((),) * (example(node).dim() - len(member.layout)) + member.layout for member in members]

        def covers(layout: Layout) -> bool:
            """A row's statistic may be broadcast back along the row that it came from."""
            spread = (broadcast_from(layout, tuple(map(size_of, each))) == each for each in layouts)
            return _fills(node, layout) and all(spread)

        layout = next(filter(covers, [*layouts, *self.reduced]), None)
        if layout is None or len({len(member.parts) for member in members}) > 1:
            raise Unsupported("it broadcasts the product, or combines different elements of it")
        parts = zip(*(member.parts for member in members), strict=True)
        return Member(layout, tuple(frozenset().union(*part) for part in parts))

    def _require_available(self, needed: Node) -> None:
        """`needed` must stand before the first matmul, or be free to move there with all that it depends on."""
        pending, visited = [needed], set()
        while pending:
            node = pending.pop()
            if node < self.root or node in self.available or node in visited:
                continue
            if node in self.region.members:
                raise Waits(node, "it also needs a result that depends on more than one element of the product")
            if node.target in MATMULS:
                raise Waits(node, "it also needs the result of a later matmul")
            if not _can_move(node):
                raise Waits(node, f"it also needs {node.target}, which cannot run before the matmul")
            visited.add(node)
            pending += node.all_input_nodes
        self.available |= visited


def _can_move(node: Node) -> bool:
    """Collectives and random numbers must keep their order, and we know nothing of other libraries' operators."""
    if node.op != "call_function":
        return node.op == "get_attr"
    if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
        return False
    return getattr(node.target, "namespace", None) in ("aten", "prims") or node.target.__module__ == "_operator"


def _are_siblings(first: Node, second: Node) -> bool:
    if second.target not in MATMULS or not first < second:
        return False
    (a, b, _), (other_a, other_b, _) = matmul_operands(first), matmul_operands(second)
    return shape_of(b) == shape_of(other_b) and _same_value(a, other_a)


def _same_value(one: Node, other: Node) -> bool:
    """Each linear layer reshapes its input anew, and under autocast casts it anew."""
    if one is other:
        return True
    repeatable = is_view(one) or one.target is torch.ops.prims.convert_element_type.default
    same_call = (one.target, one.args[1:], one.kwargs) == (other.target, other.args[1:], other.kwargs)
    return repeatable and same_call and _same_value(first_input(one), first_input(other))


def _fills(node: Node, layout: Layout) -> bool:
    return tuple(map(sympy.expand, shape_of(node))) == tuple(map(size_of, layout))


def _strides(node: Node) -> list[sympy.Expr]:
    return [expression_of(step) for step, size in zip(example(node).stride(), shape_of(node), strict=True) if size != 1]


def _cut_of(node: Node) -> tuple[int, sympy.Expr, sympy.Expr]:
    """The dimension, start and length of a slice, a selection or one part of a split."""
    source = first_input(node)
    if source.target is aten.unbind.int:
        return argument(source, 1, "dim", 0) % (example(node).dim() + 1), sympy.Integer(node.args[1]), sympy.Integer(1)
    if node.target is operator.getitem:
        axis = argument(source, 2, "dim", 0) % example(node).dim()
        earlier = source.meta["val"][: node.args[1]]
        return axis, sympy.Add(*(expression_of(part.shape[axis]) for part in earlier)), shape_of(node)[axis]
    axis = argument(node, 1, "dim", 0) % example(source).dim()
    start = expression_of(argument(node, 2, "start") or 0)
    start += shape_of(source)[axis] if start.is_negative else 0
    if node.target is aten.select.int:
        return axis, start, sympy.Integer(1)
    if argument(node, 4, "step", 1) != 1:
        raise Unsupported("it takes a strided slice of the result")
    return axis, start, shape_of(node)[axis]
