"""End a region where the least data moves.

Fusing all that is legal can lose: a cast to fp32 before a norm doubles what we store, while Inductor would have done
it for free inside the norm's kernel.
"""

from collections.abc import Set
from dataclasses import replace
from typing import NamedTuple

from torch.fx import Node

from .branches import Branches
from .growth import Region, Waits
from .nodes import MATMULS, base_of, bytes_of, consumers, inductor_fuses, is_in_memory, is_view


class Traffic(NamedTuple):
    inside: int  # bytes that our kernel reads and writes, the matmul's operands aside
    outside: int  # bytes that Inductor's kernels then move on the region's account


def stored_members(region: Region, kept: Set[Node]) -> list[Node]:
    """The members whose results are needed outside. Views of them stay in the graph."""
    candidates = (node for node in region.members if node in kept and not is_view(node))
    return [node for node in candidates if any(user not in kept for user in consumers(node))]


def trim(region: Region, branches: Branches) -> tuple[Region, int]:
    """The best part of `region`, and the bytes that fusing it takes off Inductor's kernels."""
    model = _Model(region, branches)
    kept = frozenset(region.members)
    while True:
        options = [model.without(node, kept) for node in region.members if node in kept and model.can_drop(node)]
        best = min(reversed(options), key=lambda option: sum(model.traffic(option)), default=kept)
        if sum(model.traffic(best)) >= sum(model.traffic(kept)):
            break
        kept = best
    saved = model.traffic(frozenset(region.matmuls)).outside - model.traffic(kept).outside
    return replace(region, members={node: each for node, each in region.members.items() if node in kept}), max(0, saved)


class _Model:
    def __init__(self, region: Region, branches: Branches) -> None:
        self.region = region
        self.work = [node for node in region.members if not is_view(node)]
        self.bytes = {node: bytes_of(node) for node in self.work}
        self.consumers = {node: list(consumers(node)) for node in self.work}
        self.loads = {node: {side.node for side in branches.loads_of_member(node)} for node in self.work}
        loaded = set().union(*self.loads.values())
        # One that is not in memory yet must first be written for us, but costs a kernel of Inductor's nothing.
        self.cost_to_us = {node: bytes_of(node) * (1 if is_in_memory(node) else 2) for node in loaded}
        self.cost_to_inductor = {
            node: bytes_of(node) * (is_in_memory(node) and not self._read_anyway(node)) for node in loaded
        }

    def can_drop(self, node: Node) -> bool:
        return node not in self.region.matmuls and not is_view(node)

    def without(self, dropped: Node, kept: frozenset[Node]) -> frozenset[Node]:
        gone = {dropped}
        for node in self.region.members:
            if not gone.isdisjoint(node.all_input_nodes):
                gone.add(node)
        return kept - gone

    def traffic(self, kept: Set[Node]) -> Traffic:
        ours = set().union(*(self.loads[node] for node in self.work if node in kept))
        theirs = set().union(*(self.loads[node] for node in self.work if node not in kept))
        inside = sum(self.cost_to_us[node] for node in ours)
        outside = sum(self.cost_to_inductor[node] for node in theirs)
        for node in self.work:
            others = [user for user in self.consumers[node] if user not in kept]
            if node in kept:
                inside += self.bytes[node] * bool(others)
                outside += self.bytes[node] * any(map(self._joins_tail, others))
            else:
                outside += self.bytes[node] * (not all(map(self._joins_tail, others)))
        return Traffic(inside, outside)

    def _joins_tail(self, user: Node) -> bool:
        """Whether `user` would share a kernel of Inductor's with the part of the region that we leave."""
        stop = self.region.stops.get(user)
        return inductor_fuses(user) and not (isinstance(stop, Waits) and stop.blocker.target in MATMULS)

    def _read_anyway(self, loaded: Node) -> bool:
        """Whether a later reduction's kernel reads `loaded` too, as in a norm's backward."""
        waiting = [
            node
            for node, stop in self.region.stops.items()
            if isinstance(stop, Waits) and stop.blocker in self.region.members
        ]
        return any(base_of(each) is base_of(loaded) for node in waiting for each in node.all_input_nodes)
