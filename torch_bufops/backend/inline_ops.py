"""Open up our public operators, so that their matmuls grow regions like any other."""

from functools import partial
from typing import Any

from torch.fx import Graph

from ..ops.gemm import gemm, gemm_with_preactivation, through_aten
from .inductor import inline
from .regions.nodes import example, first_input


def inline_ops(graph: Graph) -> None:
    for target in (gemm, gemm_with_preactivation):
        for node in graph.find_nodes(op="call_function", target=target):
            # A wider result stays with the operator: ATen would get it from an fp32 matmul.
            dtype = example(first_input(node)).dtype
            if (node.kwargs.get("out_dtype") or dtype) == dtype:
                inline(node, partial(_decomposed, target is gemm, node.kwargs))


def _decomposed(result_only: bool, options: Any, *tensors: Any) -> Any:
    results = through_aten(*tensors, **options)
    return results[0] if result_only else results
