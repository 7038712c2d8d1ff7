"""For few rows, `x @ (w * scales)` becomes `(x @ w) * scales` where `w` has 8 bits, which are then read as they are."""

from functools import partial
from typing import Any

import torch
from torch.fx import Graph, Node

from ....toolchain.inductor import trace_before
from ...options import Options
from ..epilogues.few_rows import has_few_rows
from ..epilogues.padding import unpadded
from ..epilogues.regions.nodes import CONVERT, aten, example, first_input, is_tensor, matmul_operands, shape_of
from .matrices import untransposed
from .stored_weights import STORED_DTYPES, before_widening

Tensor = torch.Tensor


def scale_after_matmuls(graph: Graph, options: Options) -> None:
    if not any(is_tensor(node) and example(node).dtype in STORED_DTYPES for node in graph.find_nodes(op="placeholder")):
        return
    with unpadded(graph):  # or the scales would come between a padded matmul and its slice, and hide the padding
        for matmul in [node for node in graph.nodes if node.target in (aten.mm.default, aten.addmm.default)]:
            x, weight, bias = matmul_operands(matmul)
            product, is_flipped = untransposed(weight)
            # In float16 the sums could overflow before they are scaled.
            suits = not matmul.kwargs and example(x).dtype == torch.bfloat16 and has_few_rows(matmul, options)
            if suits and (found := _factors(product, is_flipped)):
                matmul.replace_all_uses_with(trace_before(matmul, partial(_scaled, is_flipped), [x, *found, bias]))
    graph.eliminate_dead_code()


def _factors(product: Node, is_flipped: bool) -> tuple[Node, Node] | None:
    """The 8-bit matrix and its scales, if these do not change along K."""
    product = first_input(product) if product.target is CONVERT else product
    operands: Any = product.args
    if product.target is not aten.mul.Tensor or not all(map(is_tensor, operands)):
        return None
    for values, scales in (operands, operands[::-1]):
        stored = values if example(values).dtype in STORED_DTYPES else before_widening(values)
        is_by_columns = (1, 1, *shape_of(scales))[-2:][is_flipped] == 1 and example(scales).is_floating_point()
        if stored and shape_of(stored) == shape_of(product) and is_by_columns:
            return stored, scales
    return None


def _scaled(is_flipped: bool, x: Tensor, stored: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    result = (x @ (stored.T if is_flipped else stored).to(x.dtype)).float() * scales.reshape(1, -1)
    return (result if bias is None else result + bias).to(x.dtype)
