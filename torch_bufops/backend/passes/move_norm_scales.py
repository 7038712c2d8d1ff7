"""Move an RMSNorm's row scale past the matmuls that read the norm: (x * r * gain) @ w = ((x * gain) @ w) * r.

The epilogue that makes x can then store x * gain and the squares' sums, and the norm needs no pass of its own. A
bfloat16 x * gain rounds as finely as the normalized row would; a float16 one could overflow, so it is left alone.
"""

from typing import Any

import torch
from torch.fx import Graph, Node

from ...toolchain.sizes import hint_of
from ..options import Options
from .epilogues.few_rows import norms_to_fold
from .epilogues.padding import may_be_padded
from .epilogues.regions.elementwise import follows_a_matmul
from .epilogues.regions.nodes import (
    RESHAPES,
    add_call,
    aten,
    example,
    is_tensor,
    matmul_operands,
    shape_of,
)
from .norms import CONVERT, normalized_by

SMALLEST_ELEMENTS = 2**22  # of x. Below this, the kernel that joins the sums takes about as long as the norm did.
WIDEST_READER = 16  # times x's width. A wider matmul that fell 1% behind cuBLAS would lose more than the norm took.


def rewrite(graph: Graph, options: Options) -> None:
    folded = norms_to_fold(graph, options)
    for scale in graph.find_nodes(op="call_function", target=aten.rsqrt.default):
        if scale in folded or not options.runs_kernels_on(example(scale).device) or not (x := normalized_by(scale)):
            continue
        (product,) = scale.users
        readers = _readers(product, shape_of(x)[-1])
        if readers and follows_a_matmul(x) and (options.force or _pays(x, readers)):
            for matmul in readers:
                _scale_result(matmul, scale)
            with graph.inserting_before(product):
                product.replace_all_uses_with(_converted(product, x, example(product).dtype))
            graph.erase_node(product)


def _readers(product: Node, width: Any) -> list[Node] | None:
    """The matmuls whose left operand is `product`, times gains. None if anything else depends on it."""
    matmuls, scaled = [], [product]
    for node in scaled:  # which grows
        if example(node).dtype not in (torch.float32, torch.bfloat16) or shape_of(node)[-1:] != (width,):
            return None
        for user in node.users:
            if user.target in (aten.mm.default, aten.addmm.default):
                is_left = matmul_operands(user)[0] is node and user.args.count(node) == 1
                if not is_left or user.kwargs or example(user).dtype != torch.bfloat16 or may_be_padded(user):
                    return None
                matmuls.append(user)
            elif user.target in (*RESHAPES, CONVERT) or _applies_gain(user, node):
                scaled.append(user)
            else:
                return None
    return matmuls


def _applies_gain(user: Node, node: Node) -> bool:
    if user.target is not aten.mul.Tensor or user.args.count(node) != 1 or shape_of(user) != shape_of(node):
        return False
    return all(each is node or not is_tensor(each) or example(each).dim() <= 1 for each in user.all_input_nodes)


def _pays(x: Node, readers: list[Node]) -> bool:
    """Sizes that change from call to call may turn out small."""
    narrow = all(hint_of(shape_of(each)[-1]) <= WIDEST_READER * hint_of(shape_of(x)[-1]) for each in readers)
    return narrow and all(size.is_Integer for size in shape_of(x)) and example(x).numel() >= SMALLEST_ELEMENTS


def _scale_result(matmul: Node, scale: Node) -> None:
    a, b, addend = matmul_operands(matmul)
    with matmul.graph.inserting_before(matmul):
        by_row = add_call(matmul, aten.reshape.default, scale, [-1, 1])
        result = add_call(matmul, aten.mul.Tensor, add_call(matmul, aten.mm.default, a, b), by_row)
        result = add_call(matmul, aten.add.Tensor, result, addend) if addend else result
        matmul.replace_all_uses_with(_converted(matmul, result, torch.bfloat16))
    matmul.graph.erase_node(matmul)


def _converted(origin: Node, node: Node, dtype: torch.dtype) -> Node:
    if example(node).dtype != dtype:
        node = add_call(origin, CONVERT, node, dtype)
        node.meta["original_aten"] = aten.mm.default  # the user wrote no cast here, so the epilogue need not round
    return node
