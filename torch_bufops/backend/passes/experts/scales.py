"""Move a factor for each row, such as a router's weight, from a gathered operand to the other side of its matmul.

The operand is then a plain gather, which the loader does. With g the gathered gradient of y = h @ W, and s the weights:

    (g * s) @ W.T  =  (g @ W.T) * s         an epilogue
    (g * s).T @ h  =  g.T @ (h * s)
    sum(g * y, 1)  =  sum((g @ W.T) * h, 1)  the gradient of s, in that same epilogue; y then need not be saved
"""

from typing import Any

import torch
from torch.fx import Graph, Node

from ...options import Options
from ..epilogues.regions.nodes import (
    GROUPED_MM,
    argument,
    aten,
    example,
    is_tensor,
    matmul_operands,
    offsets_of,
    ragged_axis,
    reduces_last_axis,
    shape_of,
)
from ..writer import Writer
from .rows import Rows, bypass_aliases, gather_at, grouped_matmuls, ragged_operands, rows_in, transpose_of


def move_row_scales(graph: Graph, options: Options) -> None:
    if not (matmuls := [each for each in grouped_matmuls(graph, options) if each.target is GROUPED_MM]):
        return
    bypass_aliases(graph)
    for matmul in matmuls:
        operands = ragged_operands(matmul)
        read = [rows_in(each) for each in operands if each]
        gathered = [place for place, rows in enumerate(read) if gather_at(rows.source)]
        if all(operands) and len(gathered) == 1 and read[gathered[0]].scales:
            _move_scales(matmul, gathered[0], read[gathered[0]])
    for total in graph.find_nodes(op="call_function", target=aten.sum.dim_IntList):
        _reassociate(total)
    graph.eliminate_dead_code()


def _move_scales(matmul: Node, place: int, rows: Rows) -> None:
    write, dtype = Writer(matmul), example(matmul_operands(matmul)[0]).dtype

    def scaled(matrix: Node) -> Node:
        result = write.cast(matrix, torch.float32)
        for scale in rows.scales:  # a zeroed row stays zero, whatever its factor
            result = write(aten.mul.Tensor, result, write.masked(scale, rows.masks))
        return write.cast(result, example(matrix).dtype)

    with matmul.graph.inserting_before(matmul):
        plain = write.masked(write.cast(rows.source, dtype), rows.masks)
        if ragged_axis(matmul) == "m":
            new = scaled(write(GROUPED_MM, plain, *matmul.args[1:], **matmul.kwargs))
            if str(example(new).stride()) == str(example(matmul).stride()):  # PyTorch pads the rows of an odd width
                matmul.replace_all_uses_with(new)
        else:
            other: Any = ragged_operands(matmul)[1 - place]
            a, b = (plain, scaled(other))[:: -1 if place else 1]
            if all(shape_of(each)[1] % 8 == 0 for each in (a, b)):  # or PyTorch's own kernel would refuse their strides
                matmul.args = (write(aten.permute.default, a, [1, 0]), b, *matmul.args[2:])


def _reassociate(total: Node) -> None:
    product: Any = total.args[0]
    if product.target is not aten.mul.Tensor or example(product).dim() != 2 or not reduces_last_axis(total):
        return
    if not all(is_tensor(each) and shape_of(each) == shape_of(product) for each in product.args):
        return
    for gradient, result in (product.args, product.args[::-1]):
        g, y = rows_in(gradient, scaled=False), rows_in(result, scaled=False)
        forward, bias = _matmul_and_addend(y.source)
        masks = (*g.masks, *y.masks)
        if forward and gather_at(g.source) and (backward := _gradient_of_input(forward, g.source, masks)):
            _replace_sum(total, backward, matmul_operands(forward)[0], g.source, bias, masks)
            return


def _matmul_and_addend(node: Node) -> tuple[Node | None, Node | None]:
    adds = node.target is aten.add.Tensor and not node.kwargs and all(map(is_tensor, node.args))
    pairs: Any = (node.args, node.args[::-1]) if adds else [(node, None)]
    found = (pair for pair in pairs if pair[0].target is GROUPED_MM and ragged_axis(pair[0]) == "m")
    return next((pair for pair in found if shape_of(pair[0]) == shape_of(node)), (None, None))


def _gradient_of_input(forward: Node, gradient: Node, masks: tuple[tuple[Node, bool], ...]) -> Node | None:
    """The grouped `gradient @ W.T`, if it zeroes no other rows than `masks` do."""
    weight = matmul_operands(forward)[1]
    for transposed in filter(None, (transpose_of(weight), *(u for u in weight.users if transpose_of(u) is weight))):
        for user in transposed.users:
            if user.users and user.target is GROUPED_MM and user.args[1:] == (transposed, *forward.args[2:]):
                rows = rows_in(matmul_operands(user)[0], scaled=False)
                if offsets_of(user) and rows.source is gradient and set(rows.masks) <= set(masks):
                    return user
    return None


def _replace_sum(
    total: Node, backward: Node, hidden: Node, gradient: Node, bias: Node | None, masks: tuple[tuple[Node, bool], ...]
) -> None:
    """Autograd took the sum ahead of the matmul that now gives it, so whatever follows from it moves down too."""
    followers = {total}
    for node in total.graph.nodes:
        if total < node <= backward and not followers.isdisjoint(node.all_input_nodes):
            followers.add(node)
    if backward in followers or any(each.is_impure() for each in followers):
        return
    for node in sorted(followers, reverse=True) if total < backward else ():
        backward.append(node)
    write = Writer(total)

    def row_sums(*factors: Node) -> Node:
        product = write(aten.mul.Tensor, *(write.cast(each, torch.float32) for each in factors))
        return write(aten.sum.dim_IntList, product, [1], True)

    with total.graph.inserting_before(total):
        new = row_sums(backward, hidden)
        new = write(aten.add.Tensor, new, row_sums(gradient, bias)) if bias else new
        new = write.cast(write.masked(new, masks), example(total).dtype)
        total.replace_all_uses_with(new if argument(total, 2, "keepdim") else write(aten.squeeze.dim, new, 1))
