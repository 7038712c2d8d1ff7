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
        x = first_input(node)
        is_narrow = example(x).dim() > 0 and shape_of(x)[-1].is_Integer and shape_of(x)[-1] <= max(SPANS)
        if is_narrow and options.runs_kernels_on(example(x).device) and matmul_behind(x):
            spell_as_means(node)


def spell_as_means(node: Node) -> None:
    """Does nothing unless the `var_mean` is a LayerNorm's."""
    if is_layer_norms(node):
        inline(node, _around_mean)


def is_layer_norms(node: Node) -> bool:
    """Whether it is the `var_mean` of a LayerNorm."""
    if node.target is not aten.var_mean.correction or node.kwargs != {"correction": 0, "keepdim": True}:
        return False
    x = example(first_input(node))
    return x.dtype == torch.float32 and x.dim() > 0 and reduces_last_axis(node)


def _around_mean(x: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    """The squares are of distances from the mean, so a large mean costs no precision."""
    mean = x.mean(-1, keepdim=True)
    return (x - mean).square().mean(-1, keepdim=True), mean
