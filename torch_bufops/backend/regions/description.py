"""Write a region down as a spec, with the operands that it takes from the graph."""

from dataclasses import dataclass
from functools import partial

from torch.fx import Node

from ...epilogue.builder import Builder, Value
from ...epilogue.spec import Spec
from .branches import Branches, Side
from .elementwise import translate_node
from .feeds import Feed, feed_for
from .growth import Region
from .layout import Layout, pieces_of
from .nodes import aten, example, first_input, is_view, matmul_operands, source_name
from .traffic import stored_members

MAX_NAME_PARTS = 6


@dataclass(frozen=True)
class Description:
    spec: Spec
    feeds: tuple[Feed, ...]
    results: tuple[Node, ...]  # the node that each output replaces
    operations: tuple[str, ...]  # as the user's code named them


def describe_region(region: Region, branches: Branches) -> Description:
    return _Writer(region, branches).write()


class _Writer:
    def __init__(self, region: Region, branches: Branches) -> None:
        self.region, self.branches, self.build = region, branches, Builder()
        self.values: dict[Node, list[Value]] = {}
        self.side_values: dict[tuple[Side, int], Value] = {}
        self.inputs: list[Feed] = []
        self.operations: dict[str, None] = {}

    def write(self) -> Description:
        region = self.region
        for node in region.members:
            self.values[node] = self._member(node)
        a = matmul_operands(region.matmuls[0])[0]
        weights = [Feed(matmul_operands(matmul)[1]) for matmul in region.matmuls]
        if region.packed:
            half = region.extents["n"]
            weights = [Feed(weights[0].node, ((aten.slice.Tensor, -1, start, start + half),)) for start in (0, half)]
        results = stored_members(region, region.members.keys())
        outputs = [(example(node).dtype, "bmn"[-example(a).dim() :], self.values[node]) for node in results]
        name = "_".join(list(self.operations)[:MAX_NAME_PARTS])
        spec = self.build.finish(name, example(a).dtype, outputs, n_segments=len(weights))
        return Description(spec, (Feed(a), *weights, *self.inputs), tuple(results), tuple(self.operations))

    def _member(self, node: Node) -> list[Value]:
        member = self.region.members[node]
        if is_view(node) or node.target is aten.clone.default:
            values = self.values[first_input(node)]
            return values if member.part is None else [values[member.part]]
        if node in self.region.matmuls:
            self.operations[node.target.overloadpacket.__name__] = None  # type: ignore[union-attr]
            return [self._product(node, min(segments), part) for part, segments in enumerate(member.parts)]
        self._note(node)
        if node.target is aten.cat.default:
            return [self.values[each][0] for each in node.args[0]]  # type: ignore[union-attr,index]
        readers = (partial(self._input, member.layout, part) for part in range(len(member.parts)))
        return [translate_node(self.build, node, reader) for reader in readers]

    def _product(self, matmul: Node, segment: int, part: int) -> Value:
        build, addend = self.build, matmul_operands(matmul)[2]
        alpha, beta = (float(matmul.kwargs.get(name, 1)) for name in ("alpha", "beta"))  # type: ignore[arg-type]
        product = build("mul", build.accumulator(segment), alpha)
        if addend is None or beta == 0:  # with beta = 0 the addend is not read, even if it holds NaN
            return product
        term = self._side(self.branches.side(addend, self.region.members[matmul].layout), part)
        return build("add", product, build("mul", build.cast(term, product.dtype), beta))

    def _input(self, layout: Layout, part: int, node: Node) -> Value:
        return self.values[node][part] if node in self.values else self._side(self.branches.side(node, layout), part)

    def _side(self, side: Side, part: int) -> Value:
        part = part if any(piece.axis == "s" for piece in pieces_of(side.layout)) else 0
        if (side, part) not in self.side_values:
            if self.branches.is_loaded(side):
                feed, axes = feed_for(side, part, self.region.extents)
                self.inputs.append(feed)
                value = self.build.input(example(side.node).dtype, axes)
            else:
                value = translate_node(self.build, side.node, partial(self._input, side.layout, part))
                if side.node.all_input_nodes:
                    self._note(side.node)
            self.side_values[side, part] = value
        return self.side_values[side, part]

    def _note(self, node: Node) -> None:
        name = source_name(node).strip("_")
        self.operations["cast" if name in ("to_copy", "convert_element_type") else name] = None
