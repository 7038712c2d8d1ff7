"""The operands of a grouped matmul, in the form that its spec takes: offsets, indices and tables."""

import operator
from dataclasses import replace
from typing import Any

import sympy
from torch.fx import Node

from .....epilogue.spec import Spec
from .....ops.indexed_mm import indexed_mm
from .....toolchain.origin import stream_of
from .branches import Side
from .feeds import Feed, feed_for
from .layout import Piece
from .nodes import (
    aten,
    base_of,
    example,
    first_input,
    is_settled,
    offsets_of,
    ragged_axis,
    reachable,
    shape_of,
    take_rows,
)
from .region import Region
from .scales import groups_of


def as_grouped(spec: Spec, feeds: list[Feed], side_tables: dict[int, Feed], matmul: Node) -> tuple[Spec, list[Feed]]:
    """From the spec and feeds that a dense matmul would have. `side_tables` go by the number of their input."""
    ragged, feeds, tables = ragged_axis(matmul), list(feeds), {}
    a, b = feeds[0].node, feeds[spec.k_segments].node
    if ragged == "k":
        if a.target is aten.permute.default and a.args[1] == [1, 0] and first_input(a).target is take_rows:
            tables[0], a = Feed(first_input(first_input(a))), _index_of(first_input(a))
        feeds[0] = Feed(a, ((aten.expand.default, [*shape_of(matmul)[:2], -1]),))
        if b.target is take_rows and spec.n_segments == 1:
            tables[1], feeds[1] = Feed(first_input(b)), _spread_index(b, shape_of(b)[1])
    elif matmul.target is indexed_mm:
        ragged, spec = "i", replace(spec, early=_may_load_early(matmul, feeds[1 : spec.first_input]))
    elif a.target is take_rows:
        tables[0], feeds[0] = Feed(first_input(a)), _spread_index(a, shape_of(a)[1])
    tables |= {spec.first_input + number: table for number, table in side_tables.items()}
    offsets: Any = offsets_of(matmul)
    return replace(spec, ragged=ragged, gathered=tuple(tables)), [*feeds, Feed(offsets), *tables.values()]


def extents_with_groups(region: Region) -> dict[str, sympy.Expr]:
    """With ragged rows the result has no b axis, but a side input may."""
    return region.extents | ({"b": groups_of(region.matmuls[0])} if ragged_axis(region.matmuls[0]) == "m" else {})


def gathered_side(side: Side, part: int, region: Region) -> tuple[Feed, str, Feed | None] | None:
    """A side input that the epilogue can gather: its feed and axes, and its table if that feed is an index."""
    node, extents = side.node, region.extents
    if node.target is not take_rows or ragged_axis(region.matmuls[0]) != "m":
        return None
    if side.layout[0] != (Piece("m", extents["m"]),):
        return None
    table, rows = first_input(node), shape_of(first_input(node))[0]
    feed, axes = feed_for(Side(table, ((Piece("m", rows),), side.layout[1])), part, extents | {"m": rows})
    if axes != "mn":
        return None
    is_by_groups = node.args[2:] == (offsets_of(region.matmuls[0]),)
    return (feed, "bn", None) if is_by_groups else (_spread_index(node, extents["n"]), "mn", feed)


def _may_load_early(matmul: Node, weights: list[Feed]) -> bool:
    """Whether an earlier matmul, which this one must follow, has waited for the same index already."""
    index: Any = offsets_of(matmul)
    is_stored = base_of(index).target is operator.getitem and example(base_of(index)).is_contiguous()
    earlier = (user for user in index.users if user.target is indexed_mm and stream_of(user) == stream_of(matmul))
    follows = any(matmul in reachable(each, lambda _: True) for each in earlier)
    return follows and is_stored and example(index).is_contiguous() and all(is_settled(each.node) for each in weights)


def _index_of(gather: Node) -> Node:
    return gather.all_input_nodes[1]


def _spread_index(gather: Node, columns: Any) -> Feed:
    return Feed(_index_of(gather), ((aten.unsqueeze.default, 1), (aten.expand.default, [-1, columns])))
