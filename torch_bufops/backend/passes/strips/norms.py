"""Find the norms that Inductor runs in several passes.

Those are a wide LayerNorm, the backward pass of a modulated one, and any norm beside RoPE, forward or backward. A
residual's sum and the sums for the parameters' gradients join them.
"""

import heapq
from collections.abc import Iterator
from functools import cache

from torch.fx import Graph, Node

from ....epilogue.aten import operator_name
from ....epilogue.builder import Unsupported
from ....epilogue.table import OPERATIONS
from ....kernels.strips.template import MAX_COLUMNS, MAX_SAMPLES, MAX_SUMMED_COLUMNS
from ....toolchain.sizes import expression_of, hint_of
from ...options import Options
from ..epilogues.regions.branches import COSTLY, Side
from ..epilogues.regions.elementwise import is_elementwise
from ..epilogues.regions.layout import Layout, before_permuting, pieces_of, reshaped, strides_of_pieces
from ..epilogues.regions.nodes import (
    base_of,
    consumers,
    example,
    first_input,
    inductor_fuses,
    is_tensor,
    is_view,
    reachable,
    shape_of,
    unwidened,
)
from ..epilogues.regions.stores import axes_in_memory
from ..moments import is_layer_norms
from .regions import (
    FLOATS,
    MAX_MEMBERS,
    Region,
    Rows,
    is_column_sum,
    is_row_reduction,
    producer_of,
    readers,
    samples_of,
)
from .rewrite import fuse
from .steps import JOINS, Step, is_moment, sides_behind
from .translation import Fusion, translated

LARGE = 2**20  # elements, below which any kernel takes about as long as its launch
HELD_COLUMNS = 1024  # Inductor holds a row of so many in registers, and loops over a longer one


def fuse_norms(graph: Graph, options: Options) -> None:
    if seeds := [each for each in graph.nodes if _is_statistic(each) and _suits(first_input(each), options)]:
        fuse(graph, _fusions(seeds, options))


def _is_statistic(node: Node) -> bool:
    return is_row_reduction(node) or is_layer_norms(node)


def _suits(terms: Node, options: Options) -> bool:
    if not (options.runs_kernels_on(example(terms).device) and Rows(terms).have_width(16, MAX_COLUMNS)):
        return False
    return _elements(terms) >= (1 if options.force else LARGE)


def _fusions(seeds: list[Node], options: Options) -> Iterator[Fusion]:
    stored: set[Node] = set()
    tried: set[Node] = set()
    for seed in seeds:
        growth = _Growth(seed, stored, tried)
        region = growth.region() if tried.isdisjoint(growth.matrices) else None
        tried.update(growth.matrices)
        if region and (fusion := translated(region, options)):
            stored.update(fusion.outputs, region.sums)
            yield fusion


class _Growth:
    """From a norm's first statistic to what Inductor would store, and back from there to what lies in memory.

    Earlier regions have `stored` their results, and `tried` holds the matrices that follow earlier statistics.
    """

    def __init__(self, seed: Node, stored: set[Node], tried: set[Node]) -> None:
        self._seed, self._stored, self._tried, self._rows = seed, stored, tried, Rows(first_input(seed))
        self._after = _generated_after(seed)
        self.matrices = sorted(filter(self._is_matrix, self._after))
        self._steps: dict[Side, Step | None] = {}
        self._layouts: dict[Node, Layout] = {}  # of the results, and of the sums' terms
        self._computes, self._is_light = cache(self._can_compute), cache(self._has_only_light_steps)
        self._is_modulated = False

    def region(self) -> Region | None:
        near = self._neighbourhood()
        sums = self._sums_among(near)
        self._is_modulated = len(sums) > 1 and not all(map(is_column_sum, sums))
        is_wide = is_layer_norms(self._seed) and self._rows.columns > HELD_COLUMNS
        if not (is_wide or self._is_modulated or any(each.target in JOINS for each in near)):
            return None
        results = [
            each for each in self.matrices if _is_read_by_a_kernel(each) and self._take(each, self._own_layout(each))
        ]
        sums = [each for each in sums if results and self._take_terms(each)]
        members = {side.node for side, step in self._steps.items() if step}
        gains = is_wide or (self._is_modulated and len(sums) > 1) or any(each.target in JOINS for each in members)
        others = self._also_needed({*members, *sums}, [*results, *sums]) if results and gains else None
        if others is None or len(members) > MAX_MEMBERS:
            return None
        # The statistics must be those of the sum that is stored, which is what backward reads.
        rounded, deadline = frozenset(others) - self._after, max(results + sums).next
        parts = sorted({*members, *sums}), sorted(results + others), deadline, sums
        return Region("norm", self._rows, *parts, rounded=rounded, layouts=self._layouts)

    def _neighbourhood(self) -> set[Node]:
        """What the region could take in, whatever its layout. This quick look spares most norms further work."""
        found, pending = set(self._after), list(self._after)
        while pending:
            new = set(pending.pop().all_input_nodes) - found
            found |= new
            pending += filter(self._computes, new)
        return found

    def _sums_among(self, near: set[Node]) -> list[Node]:
        """Those down the columns. Any that go by samples agree on their number."""
        sources, last = [each for each in near if is_tensor(each) and self._is_large(each)], max(self._after)

        def leads_on(node: Node) -> bool:
            return is_view(node) or (is_elementwise(node) and node <= last)

        # The kernel runs before its first result is read, so no sum may come before one of its inputs.
        start = max((producer_of(each) for each in sources if not self._computes(base_of(each))), default=self._seed)
        found = {each for node in sources for each in reachable(node, leads_on) if each > start} - self._stored
        samples = {each: count for each in sorted(found) if (count := samples_of(each))}
        samples = {each: count for each, count in samples.items() if self._rows.axes(first_input(each)) == "mn"}
        first = next((count for count in samples.values() if count != 1), 1)
        fits = self._rows.columns <= MAX_SUMMED_COLUMNS and hint_of(first) <= MAX_SAMPLES
        return [each for each, count in samples.items() if fits and count in (1, first)]

    def _can_compute(self, node: Node) -> bool:
        if node in self._after or is_view(node):
            return True
        if not (is_tensor(node) and _is_generated(node)) or is_moment(node):
            return False
        if is_row_reduction(node):
            return node > self._seed
        if node in self._stored or node in self._tried:
            return False
        if any(not _is_generated(each) and each < self._seed for each in consumers(node)):
            return False
        return self._is_large(node) or self._rows.axes(node) == "m" or self._is_light(node)

    def _has_only_light_steps(self, node: Node) -> bool:
        """A table of cosines is made once, and not again for each head."""
        operation = OPERATIONS.get(operator_name(node.target))
        is_light = is_view(node) or (is_elementwise(node) and not (operation and operation.instructions >= COSTLY))
        return self._is_in_memory(node) or (is_light and all(map(self._is_light, node.all_input_nodes)))

    def _take(self, node: Node, layout: Layout | None, more_loads: int = MAX_MEMBERS) -> bool:
        """Adds all that it is computed from, if the kernel can load the rest, and no large tensor in two orders."""
        if layout is None or self._layouts.get(node, layout) != layout:
            return False
        steps = self._steps | sides_behind([Side(node, layout)], self._rows, self._computes)
        large = self._large_loads(steps)
        is_once = len({each.node for each in large}) == len(large)
        are_few = len(large) <= len(self._large_loads(self._steps)) + more_loads
        if not (is_once and are_few and all(self._can_load(side) for side, step in steps.items() if not step)):
            return False
        self._steps, self._layouts[node] = steps, layout
        return True

    def _take_terms(self, total: Node) -> bool:
        """A gate's gradient also reads what the gate multiplied. Only a sum over all rows takes them in any order."""
        terms, is_whole = first_input(total), samples_of(total) == 1
        layouts = [self._rows.layout_of(terms), *[self._own_layout(terms)] * is_whole]
        return any(self._take(terms, each, more_loads=int(terms in self._after)) for each in layouts)

    def _large_loads(self, steps: dict[Side, Step | None]) -> set[Side]:
        return {side for side, step in steps.items() if not step and self._is_large(side.node)}

    def _can_load(self, side: Side) -> bool:
        """Inductor stores a small tensor for us if it has to. Several sums repay a large one too."""
        node, layout = side
        if node in self._after or self._rows.is_foreign(node):
            return False
        strides = strides_of_pieces(layout, list(map(expression_of, example(node).stride())))
        are_runs = ("n", 1) in zip((each.axis for each in pieces_of(layout)), strides, strict=True)
        return not self._is_large(node) or (are_runs and (self._is_modulated or self._is_in_memory(node)))

    def _also_needed(self, members: set[Node], outputs: list[Node]) -> list[Node] | None:
        """The statistics and residual sums that others read. Inductor computes any other member again."""
        layouts, others, repeated = {side.node: side.layout for side in self._steps}, [], set()
        members = members | {first_input(each) for each in members if _is_part(each)}
        for node in sorted(members - {*outputs}, reverse=True):
            if all(each in members and each not in repeated for each in readers(node)):
                continue
            if node in layouts and self._is_worth_storing(Side(node, layouts[node])):
                self._layouts[node] = layouts[node]
                others.append(node)
            elif _is_statistic(node):
                return None
            else:
                repeated.add(node)
        return others

    def _is_worth_storing(self, side: Side) -> bool:
        node = side.node
        if not self._is_matrix(node):
            is_by_rows = self._rows.axes(node) == "m" and all(each.axis == "m" for each in pieces_of(side.layout))
            is_statistic = node in self._after or is_row_reduction(node)
            return is_by_rows and is_statistic and not is_view(node) and example(node).dtype in FLOATS
        terms = self._large_loads(sides_behind([side], self._rows, self._computes))
        is_a_sum = len(terms) > 1 and unwidened(node) is node
        return side.layout == self._own_layout(node) and (_is_read_by_a_kernel(node) or is_a_sum)

    def _own_layout(self, node: Node) -> Layout | None:
        """The one with which the kernel's dense result has the node's strides."""
        order = axes_in_memory(node)
        try:
            layout = reshaped(self._rows.layout_of(self._rows.matrix), [shape_of(node)[axis] for axis in order])
        except Unsupported:
            return None
        return before_permuting(layout, order)

    def _is_matrix(self, node: Node) -> bool:
        is_result = is_tensor(node) and not is_view(node) and example(node).dtype in FLOATS
        return is_result and expression_of(example(node).numel()) == self._rows.count * self._rows.columns

    def _is_large(self, node: Node) -> bool:
        """Half of each head counts."""
        return 2 * _elements(node) >= _elements(self._rows.matrix)

    def _is_in_memory(self, node: Node) -> bool:
        base = base_of(node)
        return base in self._stored or not _is_generated(base) or _is_read_by_a_kernel(base)


def _generated_after(seed: Node) -> set[Node]:
    """What depends on `seed`, up to the first matmul or other kernel that does."""
    found, queue = set(), [seed]
    while queue and _is_generated(node := heapq.heappop(queue)):
        if node not in found:
            found.add(node)
            for each in readers(node):
                heapq.heappush(queue, each)
    return found


def _is_generated(node: Node) -> bool:
    """Whether Inductor would write its code, together with its neighbours'."""
    return inductor_fuses(node) or is_elementwise(node) or is_view(node) or is_moment(node) or node.target in JOINS


def _is_part(node: Node) -> bool:
    """Whether it is one result of an operator with several, which has no layout of its own."""
    return (is_view(node) or is_moment(node)) and not is_tensor(first_input(node))


def _is_read_by_a_kernel(node: Node) -> bool:
    return not all(map(_is_generated, consumers(node)))


def _elements(node: Node) -> int:
    return hint_of(example(node).numel())
