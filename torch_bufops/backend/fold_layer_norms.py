"""Split a LayerNorm between the matmuls around it, so that it needs no pass over the activations.

    ((x - mean) * r * gain + bias) @ w = (x @ v - mean * sum(v)) * r + bias @ w,  where v = gain * w

The epilogue that makes x gathers its statistics, and each reader pays with a pass over its weights. The gain goes into
w and not into x, as RMSNorm's does, because rounding x again would lose what a large mean leaves of its precision.
"""

import operator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from ..epilogue.spec import SPANS
from .inductor import hint_of, trace_before
from .move_norm_scales import SMALLEST_ELEMENTS, converted, follows_a_matmul, is_plain_reader
from .options import Options
from .regions.nodes import (
    RESHAPES,
    add_call,
    argument,
    aten,
    example,
    first_input,
    is_tensor,
    matmul_operands,
    shape_of,
    unwidened,
)

GROUP = min(SPANS)
ROWS_PER_COLUMN = 4  # of all readers. With fewer, the pass over the weights costs what the norm did.
CONSTANT_ROW = 2.0**-40  # a variance this far below the squared mean is rounding: no two bfloat16 values are so close


class _Norm(NamedTuple):
    x: Node
    variance: Node
    mean: Node
    scale: Node
    gain: Node | None
    bias: Node | None
    result: Node


def rewrite(graph: Graph, options: Options) -> None:
    for moments in graph.find_nodes(op="call_function", target=aten.var_mean.correction):
        norm = _norm_at(moments)
        if not norm or not options.runs_kernels_on(example(norm.x).device) or not follows_a_matmul(norm.x):
            continue
        readers = _readers(norm.result, shape_of(norm.x)[-1])
        if readers and (options.force or _pays(norm.x, readers)):
            variance, mean = trace_before(moments, _moments, [norm.x])
            next(iter(norm.mean.users)).update_arg(0, norm.x)  # as it is stored, and not a wider copy
            norm.variance.replace_all_uses_with(variance)
            norm.mean.replace_all_uses_with(mean)
            rows = trace_before(norm.scale.next, _row_terms, [variance, mean, norm.scale])
            for matmul in readers:
                _fold_into(matmul, norm, *rows)
            graph.eliminate_dead_code()


def _norm_at(moments: Node) -> _Norm | None:
    """None unless each step has one user. So nothing is saved for backward."""
    x = unwidened(first_input(moments))
    over_rows = list(argument(moments, 1, "dim") or ()) in ([-1], [example(x).dim() - 1])
    items = {user.args[1]: user for user in moments.users if user.target is operator.getitem}
    if not over_rows or moments.kwargs != {"correction": 0, "keepdim": True} or len(moments.users) != 2:
        return None
    width = shape_of(x)[-1]
    if example(x).dtype != torch.bfloat16 or not width.is_Integer or width % GROUP or width <= max(SPANS):
        return None
    total, centered = _sole_user(items.get(0), aten.add.Tensor), _sole_user(items.get(1), aten.sub.Tensor)
    scale = _sole_user(total, aten.rsqrt.default)
    node = _sole_user(scale, aten.mul.Tensor)
    if not (total and centered and scale and node and node is _sole_user(centered, aten.mul.Tensor)):
        return None
    if not isinstance(total.args[1], float) or not total.args[1] > 0 or unwidened(first_input(centered)) is not x:
        return None
    vectors: list[Node | None] = []
    for target in (aten.mul.Tensor, aten.add.Tensor):
        user = _sole_user(node, target)
        vector: Any = user and user.args[user.args[0] is node]
        if user and is_tensor(vector) and shape_of(vector) == (width,):
            node = user
        vectors.append(vector if node is user else None)
    result = _sole_user(node, torch.ops.prims.convert_element_type.default)
    if not result or example(result).dtype != torch.bfloat16:
        return None
    return _Norm(x, items[0], items[1], scale, vectors[0], vectors[1], result)


def _sole_user(node: Node | None, target: Any) -> Node | None:
    users = list(node.users) if node else []
    return users[0] if len(users) == 1 and users[0].target is target and not users[0].kwargs else None


def _readers(node: Node, width: Any) -> list[Node] | None:
    """The matmuls whose left operand is `node`. None if anything else needs it, bar a residual addition.

    That addition's epilogue works the norm out again, from x.
    """
    matmuls = []
    for user in node.users:
        if is_plain_reader(user, node):
            matmuls.append(user)
        elif user.target in RESHAPES and shape_of(user)[-1:] == (width,) and (more := _readers(user, width)):
            matmuls += more
        elif user.target is not aten.add.Tensor or not any(
            each is not node and is_tensor(each) and follows_a_matmul(each) for each in user.all_input_nodes
        ):
            return None
    return matmuls


def _pays(x: Node, readers: list[Node]) -> bool:
    """Sizes that change from call to call may turn out small."""
    if not all(size.is_Integer for size in shape_of(x)) or example(x).numel() < SMALLEST_ELEMENTS:
        return False
    return ROWS_PER_COLUMN * sum(hint_of(shape_of(each)[-1]) for each in readers) <= hint_of(shape_of(readers[0])[0])


def _as_stored(tensor: torch.Tensor) -> torch.Tensor:
    """In fp32, by its bits. Past a plain cast Inductor would use unrounded values, whose mean would not cancel."""
    return (tensor.view(torch.int16).int() << 16).view(torch.float32)


def _moments(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """By groups of columns that a tile can finish. Each is centred on its own mean, so nothing cancels."""
    groups = _as_stored(x).unflatten(-1, (-1, GROUP))
    means = groups.mean(-1, keepdim=True)
    variances = (groups - means).square().mean(-1, keepdim=True)
    mean = means.mean(-2)
    return (variances + (means - mean[..., None]).square()).mean(-2), mean


def _row_terms(variance: torch.Tensor, mean: torch.Tensor, scale: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A constant row normalizes to zeros. Its scale is huge, and would blow up the product's rounding."""
    scale = torch.where(variance <= CONSTANT_ROW * mean * mean, 0, scale).reshape(-1, 1)
    return scale, -mean.reshape(-1, 1) * scale


def _weight_terms(w: torch.Tensor, gain: Any, bias: Any, addend: Any) -> tuple[torch.Tensor, ...]:
    """v, its columns' sums, and what is added to the result."""
    scaled = w if gain is None else (w.float() * gain[:, None]).to(w.dtype)
    offsets = [] if bias is None else [(w.float() * bias[:, None]).sum(0)]
    offsets += [] if addend is None else [addend.float()]
    return scaled, _as_stored(scaled).sum(0), *([sum(offsets[1:], offsets[0])] if offsets else [])


def _fold_into(matmul: Node, norm: _Norm, scale: Node, shift: Node) -> None:
    _, w, addend = matmul_operands(matmul)
    scaled, sums, *offset = trace_before(matmul, _weight_terms, [w, norm.gain, norm.bias, addend])
    call = partial(add_call, matmul)
    with matmul.graph.inserting_before(matmul):
        product = call(aten.mm.default, call(aten.reshape.default, norm.x, [-1, example(norm.x).shape[-1]]), scaled)
        result = call(aten.add.Tensor, call(aten.mul.Tensor, product, scale), call(aten.mul.Tensor, shift, sums))
        for each in offset:
            result = call(aten.add.Tensor, result, each)
        matmul.replace_all_uses_with(converted(matmul, result, torch.bfloat16))
    matmul.graph.erase_node(matmul)
