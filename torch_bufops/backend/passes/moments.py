"""Spell a narrow LayerNorm's `var_mean` as plain means, which an epilogue can finish."""

import torch
from torch.fx import Graph, Node

from ...epilogue.spec import SPANS
from ...toolchain.inductor import inline
from ..options import Options
from .epilogues.regions.elementwise import matmul_behind
from .epilogues.regions.nodes import aten, example, first_input, reduces_last_axis, shape_of

Tensor = torch.Tensor


def spell_moments_as_means(graph: Graph, options: Options) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.var_mean.correction):
        if _is_a_norms(node) and options.runs_kernels_on(example(first_input(node)).device):
            inline(node, _around_mean)


def _is_a_norms(node: Node) -> bool:
    x = first_input(node)
    is_plain = node.kwargs == {"correction": 0, "keepdim": True} and example(x).dtype == torch.float32
    over_rows = example(x).dim() > 0 and reduces_last_axis(node) and shape_of(x)[-1].is_Integer
    return is_plain and over_rows and shape_of(x)[-1] <= max(SPANS) and bool(matmul_behind(x))


def _around_mean(x: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    """The squares are of distances from the mean, so a large mean costs no precision."""
    mean = x.mean(-1, keepdim=True)
    return (x - mean).square().mean(-1, keepdim=True), mean
