"""Arrange the thin matmuls of adapters, such as LoRA's, so that no tensor of an activation's size is made for them.

Each then either joins its base layer's matmul as one more segment of K, or only reads what exists anyway.
"""

import itertools
from collections import defaultdict
from typing import Any

import torch
from torch.fx import Graph, Node

from ...toolchain.sizes import expression_of
from ...toolchain.tracing import writes_an_argument
from .epilogues.regions.nodes import CONVERT, RESHAPES, add_call, aten, example, first_input, is_view, shape_of
from .epilogues.regions.sums import is_summand, thin_axis
from .weight_casts import WEIGHTS_IN_A_LAUNCH, is_fixed_and_dense, made_here, make_together

ALIGNED = 8  # columns, at which a part of a joint result must start for TMA to read it


def arrange_adapters(graph: Graph) -> None:
    if any(thin_axis(each) == "k" for each in graph.find_nodes(op="call_function", target=aten.mm.default)):
        _drop_idle_casts(graph)
        _scale_summands_first(graph)
        _scale_small_tensors(graph)
        _join_projections(graph)
        graph.eliminate_dead_code(lambda node: node.target not in (CONVERT, aten.permute.default, *RESHAPES))
        _prepare_weights_together(graph)


def _drop_idle_casts(graph: Graph) -> None:
    """An adapter in float32 widens its input, and autocast narrows it again. That would hide the sums in backward."""
    for cast in graph.find_nodes(op="call_function", target=CONVERT):
        source, dtype = first_input(cast), example(cast).dtype
        is_round_trip = source.target is CONVERT and example(source).dtype == torch.float32 and dtype.is_floating_point
        source = first_input(source) if is_round_trip else source
        is_alike = example(source).dtype == dtype and _strides(source) == _strides(cast)
        if is_alike and source.op == "call_function" and not _is_returned(cast):
            cast.replace_all_uses_with(source)
    graph.eliminate_dead_code(lambda node: node.target is not CONVERT)


def _scale_summands_first(graph: Graph) -> None:
    """`y + (h @ b) * c` becomes `y + h @ (b * c)` where K is short. That product can then join y's sum."""
    for scaled in graph.find_nodes(op="call_function", target=aten.mul.Tensor):
        factor, product = scaled.args[1], first_input(scaled)
        while product.target in RESHAPES and len(product.users) == 1:
            product = first_input(product)
        if thin_axis(product) != "k" or not _is_mild(factor) or not len(product.users) == len(scaled.users) == 1:
            continue
        if is_summand(next(iter(scaled.users)), product):
            if not _scale_weight(product, factor):
                with graph.inserting_before(product):
                    product.update_arg(0, add_call(product, aten.mul.Tensor, first_input(product), factor))
            scaled.replace_all_uses_with(first_input(scaled))
            graph.erase_node(scaled)


def _scale_small_tensors(graph: Graph) -> None:
    """`(g * c) @ b` becomes `g @ (b * c)` or `(g @ b) * c`, where only matmuls with few columns read `g * c`."""
    for scaled in graph.find_nodes(op="call_function", target=aten.mul.Tensor):
        factor, readers = scaled.args[1], _readers(scaled)
        if not (_is_mild(factor) and readers and _strides(scaled) == _strides(first_input(scaled))):
            continue
        if not all(thin_axis(each) == "n" and each.args[1] is not view for view, each in readers):
            continue
        for _, product in readers:
            if not _scale_weight(product, factor):
                users = list(product.users)
                with graph.inserting_after(product):
                    result = add_call(product, aten.mul.Tensor, product, factor)
                for user in users:
                    user.replace_input_with(product, result)
        scaled.replace_all_uses_with(first_input(scaled))
        graph.erase_node(scaled)


def _is_mild(factor: Any) -> bool:
    return isinstance(factor, int | float) and 2**-16 < abs(factor) < 2**16


def _scale_weight(product: Node, factor: Any) -> bool:
    """Scales the right operand, if it is a weight. Returns whether it is."""
    weight, is_transposed = _right_weight(product)
    if not weight:
        return False
    with product.graph.inserting_before(product):
        scaled = add_call(product, aten.mul.Tensor, weight, factor)
        product.update_arg(1, add_call(product, aten.permute.default, scaled, [1, 0]) if is_transposed else scaled)
    return True


def _join_projections(graph: Graph) -> None:
    """Adapters on one input, as those of Q, K and V, read it once."""
    groups: dict[Any, list[tuple[Node, Node]]] = defaultdict(list)
    for product in graph.find_nodes(op="call_function", target=aten.mm.default):
        weight, is_transposed = _right_weight(product)
        if (
            weight
            and is_transposed
            and thin_axis(product) == "n"
            and example(weight).shape[0] % ALIGNED == 0
            and all(each.target is aten.mm.default for _, each in _readers(product))
        ):
            rows = first_input(product)
            while rows.target in RESHAPES:
                rows = first_input(rows)
            groups[rows, shape_of(first_input(product))].append((product, weight))
    for group in (each for each in groups.values() if len(each) > 1):
        first = min(product for product, _ in group)
        with graph.inserting_before(first):
            weights = add_call(first, aten.cat.default, [made_here(first, weight) for _, weight in group])
            joint = add_call(
                first, aten.mm.default, first.args[0], add_call(first, aten.permute.default, weights, [1, 0])
            )
            ends = itertools.accumulate((example(weight).shape[0] for _, weight in group), initial=0)
            parts = [add_call(first, aten.slice.Tensor, joint, 1, *limits) for limits in itertools.pairwise(ends)]
        for (product, _), part in zip(group, parts, strict=True):
            product.replace_all_uses_with(part)
            graph.erase_node(product)


def _prepare_weights_together(graph: Graph) -> None:
    """The casts, factors and concatenations of many small weights take one launch."""
    products = sorted(each for each in graph.find_nodes(op="call_function", target=aten.mm.default) if thin_axis(each))
    weights = dict.fromkeys(_right_weight(each)[0] for each in products)
    computed = [each for each in weights if each and each.op == "call_function"]
    for start in range(0, len(computed) - 1, WEIGHTS_IN_A_LAUNCH):
        make_together(computed[start : start + WEIGHTS_IN_A_LAUNCH])
    graph.eliminate_dead_code(lambda node: not _is_weight(node) or node.op == "placeholder")


def _is_weight(node: Node) -> bool:
    """Whether it is a contiguous matrix of fixed sizes that cheap steps make from inputs that nothing writes to."""
    if node.op == "placeholder":
        is_written = any(writes_an_argument(user.target) for user in node.users)
        return _is_fixed_matrix(node) and not is_written
    is_scaling = node.target is aten.mul.Tensor and isinstance(node.args[1], int | float)
    is_cheap = is_scaling or node.target in (CONVERT, aten.cat.default)
    return is_cheap and _is_fixed_matrix(node) and all(map(_is_weight, node.all_input_nodes))


def _right_weight(product: Node) -> tuple[Node | None, bool]:
    """The weight that is its right operand, if there is one, and whether it is transposed."""
    weight, is_transposed = product.all_input_nodes[-1], False
    while weight.target is aten.permute.default and weight.args[1] == [1, 0]:
        weight, is_transposed = first_input(weight), not is_transposed
    return weight if _is_weight(weight) else None, is_transposed


def _is_fixed_matrix(node: Node) -> bool:
    tensor = node.meta.get("val")
    is_matrix = isinstance(tensor, torch.Tensor) and tensor.dim() == 2 and tensor.dtype.is_floating_point
    return is_matrix and is_fixed_and_dense(example(node))


def _readers(node: Node) -> list[tuple[Node, Node]]:
    """What reads it through reshapes and transpositions, each with the view that it reads."""
    views = (*RESHAPES, aten.permute.default)
    return [pair for user in node.users for pair in (_readers(user) if user.target in views else [(node, user)])]


def _is_returned(node: Node) -> bool:
    return any(user.op == "output" or (is_view(user) and _is_returned(user)) for user in node.users)


def _strides(node: Node) -> list[Any]:
    return list(map(expression_of, example(node).stride()))
