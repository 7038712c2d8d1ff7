"""Show `fuse_epilogues` each gather that a matmul could do itself as one node, masks included."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph, Node

from ....epilogue.fp8 import as_movable
from ....ops.indexed_mm import by_copying, indexed_mm
from ....toolchain.inductor import inline
from ...options import Options
from ..epilogues.regions.elementwise import is_elementwise
from ..epilogues.regions.growth import are_available
from ..epilogues.regions.nodes import (
    aten,
    consumers,
    example,
    matmul_operands,
    offsets_of,
    ragged_axis,
    shape_of,
    take_rows,
)
from ..epilogues.regions.region import GraphFacts, Region
from ..epilogues.regions.splice import hoist
from ..writer import Writer
from .chosen_weights import multiply_in_place
from .dense import as_one_group
from .rows import Rows, flatten_indices, gather_at, grouped_matmuls, ragged_operands, rows_in
from .sorting import ENDS, result_of, sorted_by


@contextlib.contextmanager
def gathers_as_nodes(graph: Graph, options: Options) -> Iterator[None]:
    """Inside, they are calls of `take_rows` or `indexed_mm`. Afterwards, those that no kernel took are ATen's again."""
    if "read_chosen_weights" not in options.skip:
        multiply_in_place(graph, options)
    with contextlib.ExitStack() as stack:
        if "fuse_gathers" not in options.skip:
            flatten_indices(graph)
            stack.enter_context(as_one_group(graph, options))
            _mark_all(graph, grouped_matmuls(graph, options))
        _input_gradients_first(graph, grouped_matmuls(graph, options))
        yield
    for target, definition in ((indexed_mm, by_copying), (take_rows, _copied_rows)):
        if graph.find_nodes(op="call_function", target=target):
            graph.eliminate_dead_code()
        for node in graph.find_nodes(op="call_function", target=target):
            inline(node, definition)


def _copied_rows(table: torch.Tensor, *rest: Any) -> torch.Tensor:
    rows = take_rows(as_movable(table), *rest)
    return rows if rows.dtype == table.dtype else rows.view(table.dtype)


def _mark_all(graph: Graph, matmuls: list[Node]) -> None:
    made: dict[tuple[object, ...], Node] = {}
    for matmul in matmuls:
        for operand in filter(None, ragged_operands(matmul)):
            _mark(operand, rows_in(operand, scaled=False), made)
    by_rows = [each for each in matmuls if ragged_axis(each) == "m"]
    results = set(map(shape_of, by_rows + graph.find_nodes(op="call_function", target=indexed_mm)))
    for node in list(graph.nodes) if results else ():  # side inputs, such as each expert's bias
        if gather_at(node) and node.users and shape_of(node) in results and all(map(is_elementwise, consumers(node))):
            _mark(node, Rows(node), made)
    if made:
        graph.eliminate_dead_code()


def _input_gradients_first(graph: Graph, matmuls: list[Node]) -> None:
    """Autograd takes the weight's gradient first. Its other operand can be a byproduct of the input's gradient."""
    for by_depth, by_rows in itertools.combinations(matmuls, 2):
        if (ragged_axis(by_depth), ragged_axis(by_rows)) != ("k", "m"):
            continue
        operands, (gradient, weight, _) = ragged_operands(by_depth), matmul_operands(by_rows)
        if gradient not in operands or offsets_of(by_depth) is not offsets_of(by_rows) or not all(operands):
            continue
        other: Any = operands[operands[0] is gradient]
        first, facts = min(other.users), GraphFacts(graph)
        needed = filter(None, (gradient, weight, offsets_of(by_rows)))
        can_move = facts.run_together(first, by_rows) and are_available(needed, Region((first,)), facts)
        if can_move and is_elementwise(other):
            hoist([by_rows], first)


def _groups_named_by(index: Node, table: Node) -> list[Node]:
    """The offsets, or the index, of the matmuls for which `index` says which group a row is in."""
    if (sort := sorted_by(index)) and sort.args[1] == shape_of(table)[0]:
        return [result_of(sort, ENDS)]
    readers = (user for user in index.users if user.target is indexed_mm)
    return [index] * any(shape_of(matmul_operands(user)[1])[0] == shape_of(table)[0] for user in readers)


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
            offsets = [] if masks else _groups_named_by(index, table)
            made[key] = write(take_rows, write.cast(table, dtype), write.masked(picks, masks, fill=-1), *offsets)
    matrix.replace_all_uses_with(made[key])
