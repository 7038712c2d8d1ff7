"""Spell a small matmul over a depth of 1, such as RoPE's angles, as the multiplication that it is.

Inductor would store both operands and call cuBLAS: three launches at the head of every decoding step.
"""

import torch
from torch.fx import Graph

from ....ops.few_row_gemm import few_row_gemm
from ....toolchain.inductor import inline
from ...options import Options
from ..epilogues.regions.nodes import aten, bytes_of, example, matmul_sizes

SMALL_BYTES = 1 << 20


def multiply_outer_products(graph: Graph, options: Options) -> None:
    if not graph.find_nodes(op="call_function", target=few_row_gemm):
        return
    for target in (aten.mm.default, aten.bmm.default):
        for node in graph.find_nodes(op="call_function", target=target):
            is_small = matmul_sizes(node)[-1] == 1 and bytes_of(node) <= SMALL_BYTES
            if is_small and example(node).dtype == torch.float32:
                inline(node, lambda a, b: (a * b).contiguous())
