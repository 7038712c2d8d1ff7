"""Open up our public operators, so that their matmuls grow regions like any other."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.fx import Graph

from ...ops import gemm, gemm_softmax, linear_cross_entropy
from ...toolchain.inductor import inline
from ..options import Options
from .epilogues.regions.nodes import example, first_input

_BODIES: dict[Any, Callable[..., Any]] = {
    gemm.gemm: lambda *tensors, **options: gemm.through_aten(*tensors, **options)[0],
    gemm.gemm_with_preactivation: gemm.through_aten,
    gemm_softmax.gemm_softmax: gemm_softmax.through_aten,
    linear_cross_entropy.linear_cross_entropy: linear_cross_entropy.loss_only,
}


def inline_ops(graph: Graph, options: Options) -> None:
    for target, body in _BODIES.items():
        for node in graph.find_nodes(op="call_function", target=target):
            # A wider result stays with the operator: ATen would get it from an fp32 matmul.
            dtype = example(first_input(node)).dtype
            if (node.kwargs.get("out_dtype") or dtype) == dtype:
                inline(node, partial(_call, body, node.kwargs))


def _call(body: Callable[..., Any], options: Any, *tensors: Any) -> Any:
    return body(*tensors, **options)
