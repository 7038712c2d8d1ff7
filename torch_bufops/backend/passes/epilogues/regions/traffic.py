"""End a region where the least data moves.

Fusing all that is legal can lose: a cast to fp32 before a norm doubles what we store, while Inductor would have done
it for free inside the norm's kernel.
"""

from collections.abc import Set
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from torch.fx import Node

from .....epilogue.builder import Unsupported
from .....epilogue.spec import SPANS
from .....epilogue.table import GROUP_ROWS
from .....toolchain.sizes import hint_of
from .branches import Branches
from .elementwise import is_elementwise
from .nodes import (
    CONVERT,
    MATMULS,
    base_of,
    bytes_of,
    consumers,
    example,
    first_input,
    inductor_fuses,
    is_view,
    reachable,
    take_rows,
)
from .region import Region, Waits
from .scales import scales_of

MAX_MAXIMA = (
    2  # after an FP8 matmul. The four of a gate's gradient fit only small tiles, which lose more than they save.
)
CACHED_ROW = 16384  # columns. Inductor's softmax reads each row twice, and a shorter one mostly from a cache.


class Cut(NamedTuple):
    kept: frozenset[Node]  # members that leave the graph
    with_partials: bool  # whether the reductions that need finishing are fused too


class Traffic(NamedTuple):
    inside: float  # bytes that our kernel reads and writes, the matmul's operands aside
    outside: float  # bytes that Inductor's kernels then move on the region's account


def trim(region: Region, branches: Branches, forced: bool) -> tuple[Region, int]:
    """The best part of `region`, and the bytes that fusing it takes off Inductor's kernels."""
    model = _Model(region, branches, forced)
    start = model.storable(Cut(frozenset(region.members), False))
    can_reduce = bool(region.partials) and not (scales_of(region.matmuls[0]) and len(region.partials) > MAX_MAXIMA)
    cuts = [model.descend(start._replace(with_partials=fused)) for fused in sorted({False, can_reduce})]
    best = min(cuts, key=model.total)
    saved = model.traffic(Cut(frozenset(region.matmuls), False), in_place=False).outside - model.traffic(best).outside
    saved += sum(map(bytes_of, region.summands))
    partials, computed, done = region.partials if best.with_partials else {}, model.computed(best), model.done(best)
    stops = region.stops | {
        node: Unsupported("it takes only part of the result")
        for node, member in region.members.items()
        if member.distance and is_view(node) and not start.kept.issuperset(consumers(node))
    }
    trimmed = replace(
        region,
        members={node: member for node, member in region.members.items() if node in computed},
        stored=tuple(node for node in model.work if node in best.kept and not done.issuperset(model.consumers[node])),
        partials=partials,
        destinations={node: each for node, each in region.destinations.items() if node in best.kept},
        stops={node: stop for node, stop in stops.items() if node not in done or node in region.members},
    )
    return trimmed, max(0, int(saved))


class _Model:
    def __init__(self, region: Region, branches: Branches, forced: bool) -> None:
        self.region = region
        self.work = [node for node in region.members if not is_view(node)]
        layouts = {node: region.members[node].layout for node in self.work}
        self.halves = [
            node for node, each in layouts.items() if region.is_half(each) and not region.is_every_other(each)
        ]
        self.chains = [node for each in region.partials.values() for node in each.chain]
        self.bytes = {node: bytes_of(node) for node in self.work}
        self.consumers = {node: list(consumers(node)) for node in self.work + self.chains}
        sides = {node: branches.loads_of_member(node) for node in self.work}
        # Either kernel would gather its rows from a small table, in L2.
        self.loads = {node: {side.node for side in sides[node] if side.node.target is not take_rows} for node in sides}
        loaded = set().union(*self.loads.values())
        # What was also used before the matmul, as a residual is, Inductor too must store or read the sources of.
        used_before = {node for node in loaded if min(consumers(base_of(node))) < region.matmuls[0]}
        in_memory = used_before | set(filter(branches.facts.is_in_memory, loaded))
        # One that is not in memory yet must first be written for us, but costs a kernel of Inductor's nothing.
        self.cost_to_us = {node: bytes_of(node) * (1 if node in in_memory else 2) for node in loaded}
        self.cost_to_inductor = {
            node: bytes_of(node) * (node in in_memory and not self._read_anyway(node)) for node in loaded
        }
        product = example(region.matmuls[0])
        self.product_bytes = bytes_of(region.matmuls[0]) * 2 / product.dtype.itemsize
        groups = (min(SPANS) if each.op.startswith("row") else GROUP_ROWS for each in region.partials.values())
        self.partial_bytes = sum(self.product_bytes * 2 / size for size in groups)  # one fp32 value for each group
        # A short row's softmax takes Inductor one kernel. With our statistics it would take two, and was 20% slower.
        is_one_kernel = not forced and any(map(_reaches_memory, self.chains))
        second_read = 1 if hint_of(product.shape[-1]) > CACHED_ROW else 0 if is_one_kernel else 0.25
        self.softmax_bytes = self.product_bytes * second_read * bool(self.chains)
        # What follows an FP8 matmul is quantized again. Inductor runs through it once for the maxima, and once to cast.
        maxima = {each.op for each in region.partials.values() if scales_of(region.matmuls[0])}
        # Even where a row stays in L2, its second reading took as long as the first.
        self.passes_for_maxima = len(maxima & {"column_max", "row_max"})

    def descend(self, cut: Cut) -> Cut:
        """Drop a member and all that follows from it, for as long as that helps."""
        while True:
            droppable = (node for node in reversed(self.work) if node in cut.kept and node not in self.region.required)
            smaller = [self._without(node, cut) for node in droppable]
            # A result is often widened twice, for a norm and for a residual. Only dropping both shows the gain.
            casts = [node for node in cut.kept if _widens(node) and cut.kept.isdisjoint(self.consumers[node])]
            smaller += [reduce(lambda rest, node: self._without(node, rest), casts, cut)] if len(casts) > 1 else []
            best = min(smaller, key=self.total, default=cut)
            if self.total(best) >= self.total(cut):
                return cut
            cut = best

    def storable(self, cut: Cut) -> Cut:
        """A half of a RoPE pair cannot be stored, so drop any that a node outside `cut` reads."""
        stored = (node for node in self.halves if node in cut.kept and not cut.kept.issuperset(self.consumers[node]))
        return self._without(half, cut) if (half := next(stored, None)) else cut

    def computed(self, cut: Cut) -> Set[Node]:
        """What our kernel computes. A member that only leads to a fused reduction may also stay in the graph."""
        needed = {each.source for each in self.region.partials.values() if cut.with_partials}
        for node in reversed(self.region.members):
            if node in needed:
                needed.update(node.all_input_nodes)
        return cut.kept | (needed & self.region.members.keys())

    def done(self, cut: Cut) -> set[Node]:
        """The nodes that Inductor no longer runs."""
        done = set(cut.kept)
        if cut.with_partials:
            done.update(self.region.partials)
            for node in reversed(self.work + self.chains):
                if done.issuperset(self.consumers[node]):
                    done.add(node)
        return done

    def total(self, cut: Cut) -> float:
        return sum(self.traffic(cut))

    def traffic(self, cut: Cut, in_place: bool = True) -> Traffic:
        """`in_place` says whether the matmul's kernel can store into a concatenation."""
        computed, done = self.computed(cut), self.done(cut)
        ours = set().union(*(self.loads[node] for node in self.work if node in computed))
        theirs = set().union(*(self.loads[node] for node in self.work if node not in done))
        partials = self.partial_bytes * cut.with_partials
        inside = partials + sum(self.cost_to_us[node] for node in ours)
        outside: float = sum(self.cost_to_inductor[node] for node in theirs)
        for node in self.work:
            others = [user for user in self.consumers[node] if user not in done]
            if node in self.region.destinations:
                if in_place and node in cut.kept:
                    inside += self.bytes[node]
                    continue
                outside += self.bytes[node]  # the concatenation's own store
            if node in cut.kept:
                inside += self.bytes[node] * bool(others)
                outside += self.bytes[node] * any(map(self._joins_tail, others))
            else:
                outside += self.bytes[node] * self._outlives_tail(node, others)
        passes = 1 if cut.with_partials else 1 + self.passes_for_maxima
        return Traffic(inside, (partials or self.softmax_bytes) + passes * outside)

    def _without(self, dropped: Node, cut: Cut) -> Cut:
        gone = {dropped}
        for node in self.region.members:
            if not gone.isdisjoint(node.all_input_nodes):
                gone.add(node)
        return self.storable(cut._replace(kept=cut.kept - gone))

    def _outlives_tail(self, node: Node, users: list[Node]) -> bool:
        """Whether Inductor must store `node`. Of a widened copy it stores the original, and each reader casts anew."""
        if _widens(node):
            return not all(map(inductor_fuses, users))
        through_casts = [each for user in users if _widens(user) for each in consumers(user) if inductor_fuses(each)]
        return not all(map(self._joins_tail, users + through_casts))

    def _joins_tail(self, user: Node) -> bool:
        """Whether `user` would share a kernel of Inductor's with the part of the region that we leave."""
        stop = self.region.stops.get(user)
        return inductor_fuses(user) and not (isinstance(stop, Waits) and stop.blocker.target in MATMULS)

    def _read_anyway(self, loaded: Node) -> bool:
        """Whether a later reduction's kernel reads `loaded` too, as in a norm's backward."""
        stops = self.region.stops.items()
        waiting = [node for node, stop in stops if isinstance(stop, Waits) and stop.blocker in self.region.members]
        return any(base_of(each) is base_of(loaded) for node in waiting for each in node.all_input_nodes)


def _reaches_memory(node: Node) -> bool:
    """Whether Inductor stores `node`, or an elementwise function of it."""
    readers = reachable(node, lambda user: is_view(user) or is_elementwise(user))
    return any(not inductor_fuses(user) for user in readers if not is_view(user))


def _widens(node: Node) -> bool:
    return node.target is CONVERT and example(node).dtype.itemsize > example(first_input(node)).dtype.itemsize
