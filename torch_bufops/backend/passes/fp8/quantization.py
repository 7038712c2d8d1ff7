"""Spell each `_quantize` so that its work joins the kernels around it.

Maxima become plain reductions, which the epilogue that makes the matrix can gather. A cast that keeps the layout is
plain too, and Inductor does it in the kernel that makes the matrix, such as a norm's. A transposing cast is ours, and
writes the other layout in the same pass.
"""

from functools import partial
from typing import Any

import torch
from torch.fx import Graph

from ....kernels.fp8.cast_templates import ALIGNMENT
from ....ops.fp8_casts import cast_both_ways
from ....ops.fp8_linear import E4M3, factors_and_scales, quantize, quantized
from ....toolchain.inductor import inline
from ....toolchain.sizes import hint_of
from ...options import Options
from ..epilogues.regions.nodes import example, first_input, shape_of

Tensor = torch.Tensor


def open_quantization(graph: Graph, options: Options) -> None:
    nodes = graph.find_nodes(op="call_function", target=quantize)
    for node in nodes:
        used: set[Any] = {item.args[1] for item in node.users if item.users}
        matrix = first_input(node)
        flips = hint_of(example(matrix).stride(0)) == 1 and shape_of(matrix)[0] % ALIGNMENT == 0
        inline(node, partial(_quantize, bool(used & {0, 1}), bool(used & {2, 3}), flips))
    if nodes:
        graph.eliminate_dead_code()


def _quantize(straight: bool, transposed: bool, flips: bool, matrix: Tensor) -> tuple[Any, ...]:
    """The operator's results, with None for a layout that is not wanted. A matrix that `flips` is column-major."""
    if flips:
        results = _quantize(transposed, straight, False, matrix.T)
        return *results[2:], *results[:2]
    matrix = matrix.contiguous()
    if not transposed:
        return *quantized(matrix), None, None
    magnitudes = matrix.abs()
    column_factors, column_scales = factors_and_scales(magnitudes.amax(0).unsqueeze(1))
    row_factors, row_scales = factors_and_scales(magnitudes.amax(1, keepdim=True)) if straight else (None, None)
    by_columns, by_rows = cast_both_ways(matrix, column_factors, row_factors, E4M3)
    return by_rows if straight else None, row_scales, by_columns, column_scales
