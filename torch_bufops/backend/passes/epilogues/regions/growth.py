"""Grow a region: from a matmul, take every user that one tile of the product is enough to compute."""

import heapq
from collections.abc import Iterable
from dataclasses import replace

import sympy
import torch
from torch.fx import Node

from .....epilogue.builder import Unsupported
from .....epilogue.fp8 import FP8_DTYPES, SCALE_BLOCK
from .....epilogue.spec import MATMUL_DTYPES, SPANS
from .....ops.fp8_casts import cast_both_ways, quantize_groups, quantize_rows
from .....ops.strips import run_strips
from .....toolchain.sizes import expression_of
from .cuts import CUTS, place_concatenation, place_cut
from .elementwise import check_translatable
from .layout import (
    Layout,
    Piece,
    broadcast_from,
    layout_of,
    missing_columns,
    permuted,
    pieces_of,
    quotient,
    reshaped,
    size_of,
)
from .nodes import (
    CONVERT,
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
    offsets_of,
    ragged_axis,
    shape_of,
    take_rows,
    target_name,
)
from .reductions import KINDS, exponential_sum_from, reduction_at
from .region import GraphFacts, Halves, Member, Region, Waits
from .scales import are_scaled_alike, scales_of
from .stores import parts_of

MAX_OPERATIONS = 96
_TOO_LARGE = "the epilogue would outgrow the GPU's registers or shared memory"


def grow(seed: Region, facts: GraphFacts, max_operations: int = MAX_OPERATIONS) -> Region:
    """Grow from the matmul in `seed`. The result is a gate, with two N segments, if these meet in it."""
    (matmul,) = seed.matmuls
    plain = _Growth(replace(seed, members={}, stops={}, partials={}), facts, max_operations).run()
    for stop in plain.stops.values() if not seed.summands else ():
        if isinstance(stop, Halves) and _can_halve(matmul):
            gate = Region((matmul,), packed=True, whole_rows=seed.whole_rows)
        elif isinstance(stop, Waits) and stop.blocker not in facts.claimed and _form_a_gate(matmul, stop.blocker):
            gate = Region((matmul, stop.blocker), whole_rows=seed.whole_rows)
        else:
            continue
        if _Growth(gate, facts, max_operations).run().segments_meet:
            return gate
    return plain


def are_available(nodes: Iterable[Node], region: Region, facts: GraphFacts) -> bool:
    """Whether `nodes` could be computed ahead of the region."""
    growth = _Growth(region, facts, 0)
    try:
        for node in nodes:
            growth.require_available(node)
    except Waits:
        return False
    return True


class _Growth:
    def __init__(self, region: Region, facts: GraphFacts, max_operations: int) -> None:
        self.region, self.facts, self.room = region, facts, max_operations
        self.root = region.matmuls[0]
        self.available: set[Node] = set()
        self.reduced: list[Layout] = []  # of the tensors whose rows or heads the region reduces whole
        self.spans = set(SPANS)

    def run(self) -> Region:
        region, queue, seen = self.region, list(self.region.matmuls), set(self.region.matmuls)
        while queue:
            node = heapq.heappop(queue)
            try:
                region.members[node] = self._within_span(self._place(node))
            except Unsupported as stop:
                # A traceback would tie the user's own frames, and so the first step's results, into a cycle.
                region.stops[node], stop.__context__ = stop.with_traceback(None), None
                if isinstance(stop, Waits) and self.room and (source := region.members.get(first_input(node))):
                    whole = len(source.parts) == 1 and stop.blocker in region.members
                    sums = exponential_sum_from(node, source.layout, region.extents) if whole else {}
                    region.partials |= sums if self.facts.run_together(self.root, *sums) else {}
                continue
            for user in node.users:
                if user not in seen and user.op != "output":
                    seen.add(user)
                    heapq.heappush(queue, user)
        return region

    def _within_span(self, member: Member) -> Member:
        """A kernel has one span, which each whole reduction must equal, and which must hold each pair."""
        spans = {span for span in self.spans if span >= 2 * member.distance}
        spans &= {member.reduction.span} if member.reduction else spans
        if not spans:
            raise Unsupported("it groups the columns otherwise than an earlier operation does")
        self.spans = spans
        if member.reduction:
            self.reduced.append(self.region.members[member.reduction.source].layout)
        return member

    def _place(self, node: Node) -> Member:
        if not self.facts.run_together(node, self.root):
            raise Waits(node, "a side effect or a change of stream comes between it and the matmul")
        if node in self.region.matmuls:
            return self._place_matmul(node)
        if is_view(node) or node.target is aten.clone.default:
            return self._place_view(node, self.region.members[first_input(node)])
        if node in self.region.additions:
            return self._place_elementwise(node)
        if node in self.facts.claimed:
            raise Waits(node, "a sum of other matmuls adds it")
        if self.room == 0:
            raise Unsupported(_TOO_LARGE)
        place = self._place_reduction if node.target in KINDS else self._place_elementwise
        member = place_concatenation(node, self.region) if node.target is aten.cat.default else place(node)
        self.room -= 1
        return member

    def _place_reduction(self, node: Node) -> Member:
        source, extents = self.region.members[first_input(node)], self.region.extents
        reduction = reduction_at(node, source.layout, extents)
        if reduction.op.startswith("column") and ragged_axis(self.root) == "m":
            raise Unsupported("it reduces columns, whose rows lie in tiles of several groups")
        if reduction.of_everything and not scales_of(self.root):
            raise Unsupported("it reduces the whole result")
        if reduction.span and self.region.whole_rows:
            return Member(reduction.layout, source.parts, reduction=reduction)
        if reduction.by_heads:
            raise Unsupported(_TOO_LARGE)
        self.region.partials[node] = reduction
        raise Unsupported("it spans several tiles, and Inductor's kernel reads the result anyway")

    def _place_matmul(self, node: Node) -> Member:
        _, b, addend = matmul_operands(node)
        for operand in filter(None, (b, addend, offsets_of(node), *scales_of(node))):
            self.require_available(operand)
        extents, packed = self.region.extents, self.region.packed
        columns = [Piece("s", sympy.Integer(1 + packed)), Piece("n", extents["n"])]
        dimensions = [[Piece("b", extents["b"])], [Piece("m", extents["m"])], columns]
        segments = range(2) if packed else [self.region.matmuls.index(node)]
        return Member(layout_of(*dimensions[-example(node).dim() :]), tuple(frozenset({each}) for each in segments))

    def _place_view(self, node: Node, source: Member) -> Member:
        if node.target in SPLITS:
            return Member(source.layout, source.parts)  # each part is placed where it is picked
        if node.target is aten.permute.default:
            return Member(permuted(source.layout, argument(node, 1, "dims")), source.parts)
        if node.target is aten.clone.default and _strides(node) != _strides(first_input(node)):
            is_whole = not missing_columns(source.layout, self.region.extents["n"])
            if is_whole and parts_of(node, source.layout) is None:
                raise Unsupported("it copies into a memory layout that the kernel cannot store")
        if node.target in RESHAPES:
            return Member(reshaped(source.layout, shape_of(node)), source.parts)
        if node.target in (aten.clone.default, aten.expand.default, aten.slice.Tensor) and _fills(node, source.layout):
            return Member(source.layout, source.parts)
        if node.target in CUTS:
            return place_cut(node, source, self.region)
        raise Unsupported("it is a view that the epilogue cannot follow")

    def _place_elementwise(self, node: Node) -> Member:
        inputs = [each for each in node.all_input_nodes if is_tensor(each)]
        members = [self.region.members[each] for each in inputs if each in self.region.members]
        check_translatable(node, example(self.root).device)
        for each in inputs:
            if each not in self.region.members:
                self.require_available(each)
        layouts = [((),) * (example(node).dim() - len(member.layout)) + member.layout for member in members]

        def covers(layout: Layout) -> bool:
            """A row's statistic may be broadcast back along the row that it came from."""
            spread = (broadcast_from(layout, tuple(map(size_of, each))) == each for each in layouts)
            return _fills(node, layout) and all(spread)

        layout = next(filter(covers, [*layouts, *self.reduced]), None)
        if layout is None or len({len(member.parts) for member in members}) > 1:
            raise Unsupported("it broadcasts the product, or combines different elements of it")
        if missing_columns(layout, self.region.extents["n"]) and not self.region.is_half(layout):
            sides = (broadcast_from(layout, shape_of(each)) for each in inputs if each not in self.region.members)
            if any(piece.axis == "n" for side in sides for piece in pieces_of(side)):
                raise Unsupported("it combines a head's statistic with a tensor that differs from head to head")
        parts = zip(*(member.parts for member in members), strict=True)
        return Member(layout, tuple(frozenset().union(*part) for part in parts))

    def require_available(self, needed: Node) -> None:
        """`needed` must stand before the first matmul, or be free to move there with all that it depends on."""
        pending, visited = [needed], set()
        while pending:
            node = pending.pop()
            if node < self.root or node in self.available or node in visited:
                continue
            if node in self.region.members:
                raise Waits(node, "it also needs a result that depends on more than one element of the product")
            if node.target in MATMULS and example(matmul_operands(node)[0]).dtype in MATMUL_DTYPES + FP8_DTYPES:
                raise Waits(node, "it also needs the result of a later matmul")
            if not can_move(node):
                raise Waits(node, f"it also needs {target_name(node)}, which cannot run before the matmul")
            visited.add(node)
            pending += node.all_input_nodes
        self.available |= visited


def can_move(node: Node) -> bool:
    """Collectives and random numbers must keep their order, and we know nothing of other libraries' operators."""
    if node.op != "call_function":
        return node.op == "get_attr"
    if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
        return False
    is_pytorchs = getattr(node.target, "namespace", None) in ("aten", "prims") or node.target.__module__ == "_operator"
    quantizing = cast_both_ways, quantize_rows, quantize_groups, run_strips
    return is_pytorchs or node.target in (torch.sym_sum, take_rows, *quantizing)


def _can_halve(matmul: Node) -> bool:
    """No block of scales may lie across the middle."""
    unit = SCALE_BLOCK if scales_of(matmul, in_blocks=True) else 1
    return quotient(shape_of(matmul)[-1], 2 * unit) is not None


def _form_a_gate(first: Node, second: Node) -> bool:
    if second.target not in MATMULS or not first < second or not are_scaled_alike(first, second):
        return False
    if not all(map(same_value, *(scales_of(each, in_blocks=True)[:1] for each in (first, second)))):
        return False
    (a, b, _), (other_a, other_b, _) = matmul_operands(first), matmul_operands(second)
    return offsets_of(first) is offsets_of(second) and shape_of(b) == shape_of(other_b) and same_value(a, other_a)


def same_value(one: Node, other: Node) -> bool:
    """Each linear layer reshapes its input anew, and under autocast casts it anew."""
    while one is not other:
        repeatable = is_view(one) or one.target is CONVERT
        if not repeatable or (one.target, one.args[1:], one.kwargs) != (other.target, other.args[1:], other.kwargs):
            return False
        one, other = first_input(one), first_input(other)
    return True


def _fills(node: Node, layout: Layout) -> bool:
    return tuple(map(sympy.expand, shape_of(node))) == tuple(map(size_of, layout))


def _strides(node: Node) -> list[sympy.Expr]:
    return [expression_of(step) for step, size in zip(example(node).stride(), shape_of(node), strict=True) if size != 1]
