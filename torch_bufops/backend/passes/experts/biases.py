"""The gradient of `bias[expert_ids]` adds up each expert's rows. As a grouped matmul with ones, it needs no scatter."""

import torch
from torch.fx import Graph

from ....runtime.views import ALIGNED_COLUMNS
from ...options import Options
from ..epilogues.regions.nodes import GROUPED_MM, aten, example, shape_of
from ..writer import Writer
from .rows import grouped_matmuls, is_zero, replace_alike, scatter_at
from .sorting import ENDS, result_of, sorted_by


def sum_groups_by_matmul(graph: Graph, options: Options) -> None:
    if not grouped_matmuls(graph, options):
        return
    for node in list(graph.nodes):
        scatter = scatter_at(node)
        if not (scatter and scatter.adds and is_zero(scatter.base) and (sort := sorted_by(scatter.index))):
            continue
        values, (groups, *columns) = example(scatter.values), shape_of(node)
        is_operand = values.dim() == 2 and values.dtype == torch.bfloat16 and values.is_contiguous()
        if is_operand and groups == sort.args[1] and columns[0] % ALIGNED_COLUMNS == 0:
            ends, write = result_of(sort, ENDS), Writer(node)
            with graph.inserting_before(node):
                shape = [write.length(scatter.values), ALIGNED_COLUMNS]
                ones = write(aten.full.default, shape, 1, dtype=values.dtype, device=values.device)
                # Inductor would lay out transposed ones with the ragged axis innermost, which PyTorch's kernel refuses.
                sums = write(GROUPED_MM, write(aten.permute.default, scatter.values, [1, 0]), ones, ends)
                first = write(aten.select.int, sums, 2, 0)
                replace_alike(node, write(aten.clone.default, first, memory_format=torch.contiguous_format))
    graph.eliminate_dead_code()
