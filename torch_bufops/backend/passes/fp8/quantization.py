"""Spell each `_quantize` so that its work joins the kernels around it.

Maxima become plain reductions, which the epilogue that makes the matrix can gather. A cast that keeps the layout is
plain too, for `fuse_row_casts` to join with its norm; a matrix that is in memory already goes straight to a kernel for
its rows. A transposing cast is ours, and writes the other layout in the same pass.
"""

from functools import partial
from typing import Any

import torch
from torch.fx import Graph, Node

from ....kernels.fp8.cast_templates import MAX_ROW
from ....kernels.fp8.recipe import ALIGNMENT, E4M3, factors_and_scales, quantized
from ....ops.fp8_casts import cast_both_ways, quantize_rows
from ....ops.fp8_linear import quantize
from ....toolchain.inductor import inline, stored_with_strides
from ....toolchain.sizes import hint_of
from ...options import Options
from ..epilogues.regions.growth import same_value
from ..epilogues.regions.nodes import aten, base_of, example, first_input, inductor_fuses, shape_of
from ..epilogues.regions.region import GraphFacts

Tensor = torch.Tensor


def open_quantization(graph: Graph, options: Options) -> None:
    nodes = graph.find_nodes(op="call_function", target=quantize)
    if not nodes:
        return
    for node in _distinct(nodes, GraphFacts(graph)):
        used: set[Any] = {item.args[1] for item in node.users if item.users}
        matrix = first_input(node)
        flips = hint_of(example(matrix).stride(0)) == 1 and shape_of(matrix)[0] % ALIGNMENT == 0
        inline(node, partial(_quantize, bool(used & {0, 1}), bool(used & {2, 3}), flips, is_in_memory(matrix)))
    graph.eliminate_dead_code()


def is_in_memory(matrix: Node) -> bool:
    """Whether no kernel of Inductor's makes it, which could quantize it too."""
    return not inductor_fuses(base := base_of(matrix)) or base.target is aten.cat.default


def by_rows(is_stored: bool, matrix: Tensor) -> tuple[Tensor, Tensor]:
    """`quantized(matrix)`, on our kernel or as plain steps."""
    fits = isinstance(columns := matrix.shape[1], int) and columns <= MAX_ROW
    if is_stored and fits and matrix.is_contiguous():
        return quantize_rows(matrix)
    values, scales = quantized(matrix)
    return stored_with_strides(values, values.stride()), scales  # or each matmul may get its own copy


def _distinct(nodes: list[Node], facts: GraphFacts) -> list[Node]:
    """Layers that read one tensor come to share its FP8 form."""
    kept: list[Node] = []
    for node in nodes:
        alike = (each for each in kept if same_value(first_input(each), first_input(node)))
        if earlier := next((each for each in alike if facts.run_together(each, node)), None):
            node.replace_all_uses_with(earlier)
            node.graph.erase_node(node)
        else:
            kept.append(node)
    return kept


def _quantize(straight: bool, transposed: bool, flips: bool, is_stored: bool, matrix: Tensor) -> tuple[Any, ...]:
    """The operator's results, with None for a layout that is not wanted. A matrix that `flips` is column-major."""
    if flips:
        results = _quantize(transposed, straight, False, is_stored, matrix.T)
        return *results[2:], *results[:2]
    if not transposed:
        return *by_rows(is_stored, matrix), None, None
    matrix = matrix.contiguous()
    magnitudes = matrix.abs()
    column_factors, column_scales = factors_and_scales(magnitudes.amax(0).unsqueeze(1))
    row_factors, row_scales = factors_and_scales(magnitudes.amax(1, keepdim=True)) if straight else (None, None)
    of_columns, of_rows = cast_both_ways(matrix, column_factors, row_factors, E4M3)
    return of_rows if straight else None, row_scales, of_columns, column_scales
