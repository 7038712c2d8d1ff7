"""Recognize an RMSNorm or a LayerNorm in a graph after autograd."""

import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ...epilogue.spec import MATMUL_DTYPES
from ...kernels.decode.norms import Normalization
from ...ops.few_row_gemm import few_row_gemm
from ...ops.fused import by_spec
from .epilogues.regions.nodes import (
    CONVERT,
    MATMULS,
    RESHAPES,
    argument,
    aten,
    base_of,
    bytes_of,
    consumers,
    example,
    first_input,
    is_tensor,
    reduces_last_axis,
    shape_of,
    unwidened,
)

MAX_REREAD_BYTES = 128 * 1024  # of rows that each block reads for their statistics; more cost as much as a launch
_ADDITIONS = (aten.add.Tensor, aten.add.Scalar)


class Norm(NamedTuple):
    x: Node
    vectors: tuple[Node, ...]  # the gain and the bias, as far as it has them
    normalization: Normalization
    nodes: frozenset[Node]  # that compute it from these


def norm_to_fold(rows: Node) -> Norm | None:
    """The norm behind a matmul's left operand, where the kernel for few rows is the cheaper place for it."""
    norm = _norm_behind(rows)
    if not norm or norm.normalization.is_deferred(example(rows).dtype):
        return norm
    spares_a_launch = all(_takes_it_as_rows(user, base_of(rows)) for user in consumers(base_of(rows)))
    return norm if spares_a_launch and bytes_of(rows) <= MAX_REREAD_BYTES else None


def _takes_it_as_rows(user: Node, rows: Node) -> bool:
    if user.target is not few_row_gemm:
        return user.target in MATMULS
    arguments: Any = user.args
    return all(base_of(each) is not rows for _, own in by_spec(arguments[3], arguments[0]) for each in own[1:])


def _norm_behind(result: Node) -> Norm | None:
    """The norm of which `result` is a reshaped or rounded form."""
    dtype, width = example(result).dtype, shape_of(result)[-1:]

    def before_copies(node: Node) -> Node:
        while node.target in (*RESHAPES, CONVERT) and shape_of(first_input(node))[-1:] == width:
            if example(first_input(node)).dtype not in (dtype, torch.float32):
                break
            node = first_input(node)
        return node

    node, bias, gain, offset = before_copies(result), None, None, 0.0
    if node.target is aten.add.Tensor and (split := _with_vector(node, dtype, width)) and not split[2]:
        node, bias = before_copies(split[0]), split[1]
    if node.target is aten.mul.Tensor and (split := _with_vector(node, dtype, width)):
        node, gain, offset = before_copies(split[0]), *split[1:]
    found = _normalized(node) if gain or not bias else None
    if not found or dtype not in MATMUL_DTYPES or example(x := found[0]).dtype != dtype or shape_of(x)[-1:] != width:
        return None
    vectors = tuple(filter(None, (gain, bias)))
    normalization = Normalization(*found[1:], len(vectors), offset)
    return Norm(x, vectors, normalization, frozenset(_between(result, {x, *vectors})))


def _with_vector(node: Node, dtype: torch.dtype, width: tuple[Any, ...]) -> tuple[Node, Node, float] | None:
    """The other operand of `node`, a vector among the graph's inputs, and a number that is first added to that.

    A vector that the graph computes in any other way would take a launch of its own.
    """
    if len(node.all_input_nodes) != 2 or node.kwargs:
        return None
    for other, vector in (node.all_input_nodes, node.all_input_nodes[::-1]):
        offset: Any = 0.0
        if vector.target in _ADDITIONS and type(vector.args[1]) in (int, float) and not vector.kwargs:
            vector, offset = first_input(vector), vector.args[1]
        vector = unwidened(vector)
        is_given = vector.op in ("placeholder", "get_attr") and is_tensor(vector) and shape_of(vector) == width
        if is_given and example(vector).dtype in (dtype, torch.float32) and shape_of(other) == shape_of(node):
            return other, vector, float(offset)
    return None


def _normalized(product: Node) -> tuple[Node, float, bool] | None:
    """x, epsilon and whether the mean is subtracted, where nothing else uses the scale. So backward saves nothing."""
    scales = [each for each in product.all_input_nodes if each.target is aten.rsqrt.default and len(each.users) == 1]
    if product.target is not aten.mul.Tensor or len(product.all_input_nodes) != 2 or len(scales) != 1:
        return None
    (factor,), total = set(product.all_input_nodes) - set(scales), first_input(scales[0])
    if total.target not in _ADDITIONS or total.kwargs:
        return None
    moment: Any
    moment, epsilon = total.args
    if not isinstance(epsilon, float) or not epsilon > 0:
        return None
    if _is_mean_square(moment, unwidened(factor)):
        return unwidened(factor), epsilon, False
    if factor.target is aten.sub.Tensor and not factor.kwargs and len(factor.all_input_nodes) == 2:
        x, mean = factor.all_input_nodes
        if _is_moment(moment, 0, unwidened(x)) and _is_moment(mean, 1, unwidened(x)):
            return unwidened(x), epsilon, True
    return None


def _is_mean_square(mean: Node, x: Node) -> bool:
    if mean.target is not aten.mean.dim or not (reduces_last_axis(mean) and argument(mean, 2, "keepdim")):
        return False
    squares = first_input(mean)
    base = first_input(squares) if squares.all_input_nodes else squares
    is_square = (squares.target, squares.args) in ((aten.pow.Tensor_Scalar, (base, 2)), (aten.mul.Tensor, (base, base)))
    return is_square and unwidened(base) is x


def _is_moment(node: Node, index: int, x: Node) -> bool:
    """Whether it is the variance of each row of x, for an `index` of 0, or the mean."""
    if node.target is not operator.getitem or node.args[1] != index:
        return False
    both = first_input(node)
    is_plain = both.target is aten.var_mean.correction and both.kwargs == {"correction": 0, "keepdim": True}
    return is_plain and reduces_last_axis(both) and unwidened(first_input(both)) is x


def _between(node: Node, sources: set[Node]) -> set[Node]:
    return set() if node in sources else {node}.union(*(_between(each, sources) for each in node.all_input_nodes))
