"""Where no epilogue took them, find the maxima of a matrix's rows and columns in one pass. Inductor would make two."""

from collections import defaultdict
from functools import partial

import torch
from torch.fx import Graph, Node

from ....ops.fp8_casts import cast_both_ways, tile_maxima
from ....toolchain.inductor import trace_before
from ...options import Options
from ..epilogues.regions.nodes import argument, aten, example, first_input
from ..epilogues.regions.region import GraphFacts
from .matrices import Matrix, matrix_behind


def find_maxima_by_tiles(graph: Graph, options: Options) -> None:
    casts = graph.find_nodes(op="call_function", target=cast_both_ways)
    in_memory = {matrix.identity for node in casts if (matrix := matrix_behind(first_input(node)))}
    if not in_memory:
        return
    facts, found = GraphFacts(graph), defaultdict(list)
    for node in graph.find_nodes(op="call_function", target=aten.amax.default):
        axes, magnitudes = argument(node, 1, "dim", ()), first_input(node)
        matrix = matrix_behind(first_input(magnitudes)) if magnitudes.target is aten.abs.default else None
        if matrix and len(axes) == 1 and matrix.identity in in_memory:
            found[matrix.identity].append((node, matrix, (axes[0] + matrix.is_flipped) % 2))
    for maxima in found.values():
        if any(axis == 0 for *_, axis in maxima) and facts.run_together(*(node for node, *_ in maxima)):
            _replace(maxima)
    graph.eliminate_dead_code()


def _replace(maxima: list[tuple[Node, Matrix, int]]) -> None:
    """Each is a node, and the axis of the matrix that it reduces."""
    of_rows, of_columns = trace_before(maxima[0][0], tile_maxima, [maxima[0][1].node])
    for node, matrix, axis in maxima:
        kept_axis = (axis + matrix.is_flipped) % 2 if argument(node, 2, "keepdim") else None
        finish = partial(_finish, kept_axis, example(node).dtype)
        node.replace_all_uses_with(trace_before(node, finish, [of_rows if axis else of_columns]))


def _finish(kept_axis: int | None, dtype: torch.dtype, of_tiles: torch.Tensor) -> torch.Tensor:
    maxima = of_tiles.amax(0).to(dtype)
    return maxima if kept_axis is None else maxima.unsqueeze(kept_axis)
