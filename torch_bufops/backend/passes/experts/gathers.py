"""Show `fuse_epilogues` each gather that a grouped matmul could do itself as one node, masks included."""

import contextlib
from collections.abc import Iterator

import torch
from torch.fx import Graph, Node

from ....toolchain.inductor import inline
from ...options import Options
from ..epilogues.regions.elementwise import is_elementwise
from ..epilogues.regions.nodes import aten, consumers, example, ragged_axis, shape_of, take_rows
from .rows import Rows, Writer, gather_at, grouped_matmuls, ragged_operands, rows_in


@contextlib.contextmanager
def gathers_as_nodes(graph: Graph, options: Options) -> Iterator[None]:
    """Inside, such gathers are calls of `take_rows`. Afterwards, those that no kernel took are ATen's again."""
    matmuls = [] if "fuse_gathers" in options.skip else grouped_matmuls(graph, options)
    made: dict[tuple[object, ...], Node] = {}
    for matmul in matmuls:
        for operand in filter(None, ragged_operands(matmul)):
            _mark(operand, rows_in(operand, scaled=False), made)
    results = {shape_of(each) for each in matmuls if ragged_axis(each) == "m"}
    for node in list(graph.nodes) if matmuls else ():  # side inputs, such as each expert's bias
        if gather_at(node) and node.users and shape_of(node) in results and all(map(is_elementwise, consumers(node))):
            _mark(node, Rows(node), made)
    if made:
        graph.eliminate_dead_code()
    yield
    if made:
        graph.eliminate_dead_code()
        for node in graph.find_nodes(op="call_function", target=take_rows):
            inline(node, take_rows)


def _mark(matrix: Node, rows: Rows, made: dict[tuple[object, ...], Node]) -> None:
    """Equal gathers share their nodes, which is how a gate's two matmuls know that they read one operand."""
    gather = gather_at(rows.source)
    if gather is None or 0 in shape_of(gather[0]) or not example(matrix).is_contiguous():
        return
    (table, index), dtype, write = gather, example(matrix).dtype, Writer(matrix)
    key = table, index, rows.masks, dtype
    if key not in made or matrix < made[key]:
        with matrix.graph.inserting_before(matrix):
            # Indexing wraps what is negative and asserts the bounds, as the gather itself would have.
            picks = write(aten.index.Tensor, write.row_numbers(table, torch.int32), [index])
            masks = tuple((write(aten.reshape.default, mask, [-1]), at) for mask, at in rows.masks)
            made[key] = write(take_rows, write.cast(table, dtype), write.masked(picks, masks, fill=-1))
    matrix.replace_all_uses_with(made[key])
