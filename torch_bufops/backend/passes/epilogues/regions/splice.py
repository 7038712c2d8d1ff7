"""Put the fused operator in place of a region."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import sympy
from torch.fx import Graph, Node

from .....ops.concatenation import WINDOWS, concatenate
from .....ops.fused import describe, fused_gemm
from .....ops.statistics import join_exponential_sums
from .....runtime.tuning import Policy
from .....toolchain.inductor import trace_before
from .....toolchain.origin import stream_of
from .description import Description
from .feeds import Feed, Step, steps_from_result
from .growth import same_value
from .layout import AXES, memory_order, pieces_of
from .nodes import CONVERT, add_call, argument, aten, example, shape_of
from .reductions import KINDS, Reduction
from .region import Region
from .sizes import Sizes
from .stores import own_order, with_strides_of


def needed_after(needed: Iterable[Node], root: Node) -> list[Node]:
    """Those of the `needed` nodes, and of what they read, that come after `root`."""
    late: set[Node] = set()
    pending = list(needed)
    while pending:
        if (node := pending.pop()) > root and node not in late:
            late.add(node)
            pending += node.all_input_nodes
    return sorted(late)


def hoist(needed: Iterable[Node], root: Node) -> None:
    """Move the `needed` nodes, and what they read, ahead of `root`."""
    for node in needed_after(needed, root):
        root.prepend(node)


def viewed(node: Node, steps: Iterable[Step], sizes: Sizes, origin: Node) -> Node:
    """Apply `steps`, less those that change nothing or that the next one overrides."""
    wanted = [step for step in steps if step[0] is not aten.permute.default or step[1] != sorted(step[1])]
    for (view, *arguments), following in zip(wanted, [*wanted[1:], (None,)], strict=False):
        overridden = view is following[0] is aten.reshape.default
        resizes = view in (aten.reshape.default, aten.expand.default)
        if not overridden and not (
            resizes and list(map(sympy.expand, arguments[0])) == list(map(sympy.expand, shape_of(node)))
        ):
            node = add_call(origin, view, node, *sizes.argument(arguments, origin))
    return node


class Splicer:
    """Regions are found before any is spliced, so it tracks which of their inputs have been replaced since."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._replaced: dict[Node, Node] = {}
        self._tables: dict[Any, dict[Node, Node]] = defaultdict(dict)
        self.sizes = Sizes(graph)

    def splice(self, members: Sequence[tuple[Region, Description]], policy: Policy) -> Node:
        """One region, or siblings. The operator stands where the first matmul stands."""
        self._root = members[0][0].matmuls[0]
        specs = [description.spec for _, description in members]
        feeds = [feed for _, description in members for feed in description.feeds]
        sources = [self._replaced.get(feed.node, feed.node) for feed in feeds]
        hoist(sources, self._root)
        with self.graph.inserting_before(self._root):
            operands = [self._operand(node, feed) for node, feed in zip(sources, feeds, strict=True)]
            call = self._call(fused_gemm, operands, *describe(specs, policy))
            indices = itertools.count()
            outputs = [[self._call(operator.getitem, call, next(indices)) for _ in spec.outputs] for spec in specs]
        for (region, description), own in zip(members, outputs, strict=True):
            self._replace(region, description, own)
            for index, window in description.windows(region).items():
                call.meta.setdefault(WINDOWS, {})[own[index].args[1]] = window
            for cat, window in ((each.cat, each.window) for each in region.destinations.values()):
                cat.target, cat.args, cat.kwargs = (
                    concatenate,
                    (cat.args[0], argument(cat, 1, "dim", 0), window.name),
                    {},
                )
        return call

    def _operand(self, source: Node, feed: Feed) -> Node:
        """Q and K in every layer read the same table, which is spread only once."""
        if not feed.is_spread:
            return self._viewed(source, feed.steps)
        tables = self._tables[repr(feed.steps), stream_of(self._root)]
        if not (known := next((tables[each] for each in tables if same_value(each, source)), None)):
            known = tables[source] = self._viewed(source, feed.steps)
        hoist([known], self._root)
        return known

    def _replace(self, region: Region, description: Description, outputs: list[Node]) -> None:
        self._root = root = region.matmuls[0]
        for old, indices in description.results.items():
            if old in region.partials:
                new = self._finished(old, region.partials[old], [outputs[index] for index in indices])
            else:
                with self.graph.inserting_before(root):
                    kind, layout = description.spec.outputs[indices[0]], region.members[old].layout
                    # An output by groups of columns has its rows innermost.
                    order = memory_order(pieces_of(layout), "bnm" if kind.axes.endswith("gm") else AXES)
                    steps = steps_from_result(layout, own_order(old, layout) if kind.parts else order)
                    new = self._viewed(outputs[indices[0]], steps)
                    new = with_strides_of(old, new)
            self._replaced[old] = new
            old.replace_all_uses_with(new)

    def _finished(self, old: Node, reduction: Reduction, partials: list[Node]) -> Node:
        """The rest of a reduction, over the groups. It stands where the old one stood."""
        steps = steps_from_result(reduction.layout)
        with self.graph.inserting_before(old):
            if reduction.shift:
                top, total = trace_before(old, partial(join_exponential_sums, scale=reduction.scale), partials)
                # The shift lines up with the rows before they are reduced.
                rows = steps_from_result(reduction.kept_layout)
                shift = self._replaced.get(reduction.shift, reduction.shift)
                operands = [self._viewed(top, rows), self._viewed(total, rows), shift]
                new = trace_before(
                    old, lambda top, total, shift: total * ((top - shift) * reduction.scale).exp(), operands
                )
                new = self._viewed(new, steps[-1:])
            else:
                combine = {kind: target for target, kind in reversed(KINDS.items())}[reduction.op.split("_")[1]]
                axes = list(range(example(partials[0]).dim())) if reduction.of_everything else [-2]
                new = self._viewed(self._call(combine, partials[0], axes), steps)
            if example(new).dtype != example(old).dtype:
                new = self._call(CONVERT, new, example(old).dtype)
            return with_strides_of(old, new)

    def _call(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        return add_call(self._root, target, *args, **kwargs)

    def _viewed(self, node: Node, steps: Iterable[Step]) -> Node:
        return viewed(node, steps, self.sizes, self._root)
