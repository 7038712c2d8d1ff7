"""A region: a matmul and the nodes that our kernel computes with it."""

from dataclasses import dataclass, field

import sympy
from torch.fx import Graph, Node

from .....epilogue.builder import Unsupported
from .....ops.concatenation import Window
from .....toolchain.origin import source_line, stream_of
from .elementwise import is_elementwise
from .layout import Layout, Piece, missing_columns, quotient
from .nodes import base_of, consumers, inductor_fuses, is_matmul_or_attention, is_view, shape_of, target_name
from .reductions import Reduction


class Waits(Unsupported):
    """A user needs something that cannot be computed before the matmul."""

    def __init__(self, blocker: Node, reason: str) -> None:
        super().__init__(reason)
        self.blocker = blocker


class Halves(Unsupported):
    """A user takes part of the columns, which needs the matmul to run as two N segments."""


@dataclass(frozen=True)
class Member:
    layout: Layout
    parts: tuple[frozenset[int], ...]  # for each index along s, the N segments that it depends on
    part: int | None = None  # for a cut: which part of its input it is
    reduction: Reduction | None = None  # for a reduction of whole rows or heads
    distance: int = 0  # for a cut or a concatenation within pairs of columns: how far apart a pair lies


@dataclass(frozen=True)
class Destination:
    """The concatenation that alone reads a member, and the member's place in it."""

    cat: Node
    window: Window


class GraphFacts:
    """What all regions of one graph share."""

    def __init__(self, graph: Graph) -> None:
        self.claimed: set[Node] = set()
        self.stored: set[Node] = set()  # by the regions found so far
        self._epochs: dict[Node, tuple[int, int | None]] = {}
        count = 0
        for node in graph.nodes:
            self._epochs[node] = count, stream_of(node)
            has_effects = node.op == "call_function" and node.is_impure(impure_random=False)
            # Newer releases wrap a stream's wait in `control_deps`, which passes for pure.
            count += (has_effects and "assert" not in str(node.target)) or node.name.startswith("control_deps")

    def run_together(self, *nodes: Node) -> bool:
        """Whether `nodes` are on one stream, with no side effect between them."""
        return len({self._epochs[node] for node in nodes}) == 1

    def is_in_memory(self, node: Node) -> bool:
        """Whether the data of `node` is stored whatever the next region fuses."""
        base = base_of(node)
        return base in self.stored or not inductor_fuses(base) or not all(map(inductor_fuses, consumers(base)))


@dataclass
class Region:
    """The fused operator will stand where the first matmul stands."""

    matmuls: tuple[Node, ...]  # one, or the two of a gate
    packed: bool = False  # one matmul whose halves are the two N segments
    summands: tuple[Node, ...] = ()  # earlier matmuls, whose products the accumulator holds too
    additions: frozenset[Node] = frozenset()  # the nodes that add those up in the graph
    whole_rows: bool = True  # whether a row that fits a tile is reduced there, which takes many registers
    members: dict[Node, Member] = field(default_factory=dict)  # in graph order
    stops: dict[Node, Unsupported] = field(default_factory=dict)
    partials: dict[Node, Reduction] = field(default_factory=dict)  # reductions that span several tiles
    destinations: dict[Node, Destination] = field(default_factory=dict)
    stored: tuple[Node, ...] = ()  # once trimmed: the members that the fused operator replaces

    @property
    def all_matmuls(self) -> tuple[Node, ...]:
        return *self.summands, *self.matmuls

    @property
    def required(self) -> frozenset[Node]:
        return self.additions | set(self.matmuls)

    @property
    def extents(self) -> dict[str, sympy.Expr]:
        *batch, rows, columns = shape_of(self.matmuls[0])
        return {"b": sympy.Mul(*batch), "m": rows, "n": quotient(columns, 2) if self.packed else columns}

    @property
    def operations(self) -> int:
        """How much there is that could be left out."""
        return len(self.partials) + sum(not is_view(node) for node in self.members.keys() - self.required)

    @property
    def is_gate(self) -> bool:
        return self.packed or len(self.matmuls) > 1

    def is_half(self, layout: Layout) -> bool:
        """Whether a tensor with `layout` holds one of each pair of columns."""
        columns = self.extents["n"]
        return columns != 2 and any(piece.size == 2 for piece in missing_columns(layout, columns))

    def is_every_other(self, layout: Layout) -> bool:
        """Whether it holds one of each two neighbouring columns, as an interleaved gate does. That can be stored."""
        return self.is_half(layout) and missing_columns(layout, self.extents["n"]) == [Piece("n", sympy.Integer(2))]

    def ending(self, elementwise_only: bool = False) -> str:
        """What stopped the growth. Every region ends at the next matmul, which is not worth a mention."""
        stops = [(node, stop) for node, stop in self.stops.items() if not is_matmul_or_attention(node)]
        filled = {each.cat for each in self.destinations.values()}
        stops = [(node, stop) for node, stop in stops if node not in filled]
        # What only waits for another stop adds nothing to it.
        stops = [(node, stop) for node, stop in stops if not (isinstance(stop, Waits) and stop.blocker in self.members)]
        if elementwise_only:
            stops = [(node, stop) for node, stop in stops if is_elementwise(node) and not isinstance(stop, Waits)]
        reasons = (f"stopped at {target_name(node)}{source_line(node)}: {stop}" for node, stop in stops)
        return "; ".join(dict.fromkeys(reasons))

    @property
    def segments_meet(self) -> bool:
        return any(len(part) > 1 for member in self.members.values() for part in member.parts)
