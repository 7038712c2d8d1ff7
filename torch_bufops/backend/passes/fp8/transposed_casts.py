"""In a model that is quantized already, run a cast and the transposing copy after it as one kernel of ours.

FP8 matmuls need K innermost, so backward transposes each operand. If the matrix is cast in its own layout too, the
same pass writes that. The factors stay the numbers that the graph computes.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from ....epilogue.fp8 import FP8_DTYPES
from ....kernels.fp8.recipe import ALIGNMENT
from ....ops.fp8_casts import cast_both_ways
from ....toolchain.inductor import trace_before
from ...options import Options
from ..epilogues.regions.nodes import (
    CONVERT,
    aten,
    consumers,
    example,
    first_input,
    inductor_fuses,
    is_tensor,
    is_view,
    shape_of,
    unwidened,
)
from ..epilogues.regions.region import GraphFacts
from ..epilogues.regions.splice import hoist
from .matrices import Matrix, matrix_behind, untransposed

Tensor = torch.Tensor


class _Cast(NamedTuple):
    """`(matrix.float() * factors).clamp(-largest, largest).to(fp8)`"""

    node: Node
    matrix: Matrix
    factors: Node

    def is_by(self, axis: int) -> bool:
        """Whether its factors change along no other axis of the matrix."""
        return (1, 1, *shape_of(self.factors))[-2:][1 - (axis ^ self.matrix.is_flipped)] == 1


def transpose_in_casts(graph: Graph, options: Options) -> None:
    converts = graph.find_nodes(op="call_function", target=CONVERT)
    casts = {node: cast for node in converts if (cast := _cast_at(node, options))}
    copies = {
        copy: cast
        for copy in graph.find_nodes(op="call_function", target=aten.clone.default)
        if casts and (cast := _transposed_by(copy, casts))
    }
    if not copies:
        return
    facts = GraphFacts(graph)
    unpaired = [cast for cast in casts.values() if cast.is_by(0) and not copies.keys() >= set(consumers(cast.node))]
    for copy, cast in copies.items():
        alike = (each for each in unpaired if each.matrix.identity == cast.matrix.identity)
        straight = next((each for each in alike if _can_pair(copy, cast, each, facts)), None)
        unpaired = [each for each in unpaired if each is not straight]
        _replace(copy, cast, straight)
    graph.eliminate_dead_code()


def _cast_at(node: Node, options: Options) -> _Cast | None:
    dtype = example(node).dtype
    if dtype not in FP8_DTYPES or not options.runs_kernels_on(example(node).device):
        return None
    product, largest = first_input(node), torch.finfo(dtype).max
    for clamp, bound in ((aten.clamp_max.default, largest), (aten.clamp_min.default, -largest)):
        if product.target is not clamp or product.args[1] != bound:
            return None
        product = first_input(product)
    operands: Any = product.args
    if product.target is not aten.mul.Tensor or not all(map(is_tensor, operands)):
        return None
    values, factors = operands
    is_plain = all(
        example(each).dtype == torch.float32 and example(each).device == example(node).device for each in operands
    )
    matrix = matrix_behind(unwidened(values)) if is_plain and shape_of(values) == shape_of(node) else None
    return _Cast(node, matrix, factors) if matrix else None


def _transposed_by(copy: Node, casts: dict[Node, _Cast]) -> _Cast | None:
    if example(copy).dim() != 2 or copy.kwargs.get("memory_format") != torch.contiguous_format:
        return None
    source, is_flipped = untransposed(first_input(copy))
    cast = casts.get(source)
    transposes = cast and is_flipped != cast.matrix.is_flipped and cast.is_by(1)
    return cast if transposes and shape_of(copy)[1] % ALIGNMENT == 0 else None


def _can_pair(copy: Node, cast: _Cast, straight: _Cast, facts: GraphFacts) -> bool:
    """Whether the factors of both can be computed ahead of both."""
    if example(straight.node).dtype != example(copy).dtype or not facts.run_together(copy, straight.node):
        return False
    place, pending = min(copy, straight.node), [cast.factors, straight.factors, cast.matrix.node]
    for node in pending:  # which grows
        if node is place or (node > place and not (is_view(node) or inductor_fuses(node))):
            return False
        pending += [each for each in node.all_input_nodes if each not in pending] if node > place else []
    return True


def _replace(copy: Node, cast: _Cast, straight: _Cast | None) -> None:
    place = min(copy, straight.node) if straight else copy
    operands = [cast.matrix.node, cast.factors, *([straight.factors] if straight else [])]
    hoist(operands, place)
    is_flipped = bool(straight and straight.matrix.is_flipped)
    results = trace_before(place, partial(_cast, example(copy).dtype, is_flipped), operands)
    copy.replace_all_uses_with(results[0])
    if straight:
        straight.node.replace_all_uses_with(results[1])


def _cast(dtype: torch.dtype, is_flipped: bool, matrix: Tensor, *factors: Tensor) -> tuple[Tensor, Tensor]:
    of_columns, *of_rows = (
        each.reshape(-1, 1).expand(size, 1) for each, size in zip(factors, matrix.shape[::-1], strict=False)
    )
    transposed, straight = cast_both_ways(matrix, of_columns, of_rows[0] if of_rows else None, dtype)
    return transposed, straight.T if is_flipped else straight
