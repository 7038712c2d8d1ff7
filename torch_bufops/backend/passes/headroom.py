"""Estimate how much more memory a call in a graph may take before the graph's peak rises."""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import NamedTuple

import numpy
import torch
from torch.fx import Graph, Node

from ...epilogue.aten import operator_name
from ...toolchain.inductor import donated_inputs
from ..report.sites import phase_of
from .epilogues.regions.nodes import bytes_of, consumers, first_input, is_matmul_or_attention, is_tensor, is_view


class _Buffer(NamedTuple):
    size: int
    maker: Node | None  # None for a saved tensor
    readers: set[Node]


class Headroom:
    """Counts bytes at the sizes of the call that is being compiled. The first question reads the graph as it is then.

    Memory is counted at the graph's start, and at each call whose code Inductor does not generate.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    @property
    def calls(self) -> list[Node]:
        """Those at which memory is counted, in order."""
        return list(self._profile[0])

    def at(self, call: Node) -> int:
        moments, peak, held = self._profile
        return peak - int(held[moments[call]])

    def is_exceeded(self, call: Node, extra_bytes: int) -> bool:
        """Whether that much more during `call` would lift the peak by over a hundredth."""
        return extra_bytes > max(self.at(call), 0) + self._profile[1] // 100

    @cached_property
    def _profile(self) -> tuple[dict[Node, int], int, numpy.ndarray]:
        nodes = list(self._graph.nodes)
        moments = {node: moment for moment, node in enumerate(filter(_is_call, nodes), 1)}
        before = _linked(nodes, moments, lambda node: node.all_input_nodes)
        after = _linked(nodes[::-1], moments, lambda node: node.users)
        needed = numpy.zeros(len(moments) + 1, numpy.int64)
        by_size: dict[int, numpy.ndarray] = defaultdict(lambda: numpy.zeros_like(needed))
        for size, maker, readers in _buffers(self._graph):
            made = after[maker] if maker else numpy.ones_like(needed, bool)
            unread = numpy.logical_or.reduce([before[each] for each in readers])
            unread[0] = True
            # Inductor may reorder the calls. Only a buffer that is alive in every order counts towards the peak.
            needed += size * (made & unread)
            first, last = made.argmax(), max(after[each].argmax() for each in readers)
            by_size[size][first : last + 1] += size
        # It also keeps a free buffer for the next tensor of that size.
        highest = numpy.maximum.accumulate
        held = sum((numpy.minimum(highest(each), highest(each[::-1])[::-1]) for each in by_size.values()), 0 * needed)
        return moments, int(needed.max()), held


def _linked(
    nodes: list[Node], moments: dict[Node, int], neighbours: Callable[[Node], Iterable[Node]]
) -> dict[Node, numpy.ndarray]:
    """For each node, the calls that it is or that `neighbours` lead to. Those must come earlier in `nodes`."""
    linked: dict[Node, numpy.ndarray] = {}
    for node in nodes:
        own = numpy.arange(len(moments) + 1) == moments.get(node, -1)
        linked[node] = numpy.logical_or.reduce([own, *(linked[each] for each in neighbours(node))])
    return linked


def _buffers(graph: Graph) -> Iterable[_Buffer]:
    """The tensors whose memory the graph frees or allocates."""
    donated, readers = donated_inputs(graph) if phase_of(graph) == "backward" else (), dict[Node, set[Node]]()
    for node in reversed(graph.nodes):
        if not is_tensor(node) or is_view(node):
            continue
        # A tensor that is never stored is computed where it is used, so its operands must last until then.
        users = ({user} if _is_stored(user) else readers.get(user, {user}) for user in consumers(node))
        readers[node] = set[Node]().union(*users) or {node}
        if node in donated:
            yield _Buffer(bytes_of(node), None, readers[node])
        elif node.op == "call_function" and _is_stored(node):
            yield _Buffer(bytes_of(node), first_input(node) if node.target is operator.getitem else node, readers[node])


def _is_call(node: Node) -> bool:
    """Whether its operands and its results are all in memory while it runs. Generated code may work in place."""
    if node.target is operator.getitem:
        return _is_call(first_input(node))
    is_library = is_matmul_or_attention(node) or operator_name(node.target).startswith("convolution")
    return node.op == "output" or is_library or getattr(node.target, "namespace", "aten") not in ("aten", "prims")


def _is_stored(node: Node) -> bool:
    is_reduction = torch.Tag.reduction in getattr(node.target, "tags", ())
    return _is_call(node) or is_reduction or any(map(_is_call, consumers(node)))
