"""Move each `cat` out of the way of the matmuls around it."""

import heapq
import itertools
import operator
from functools import partial, reduce
from typing import Any

import sympy
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from ...epilogue.spec import MATMUL_DTYPES
from ...runtime.views import ALIGNED_COLUMNS
from ...toolchain.sizes import depends_on_data, hint_of
from ..options import Options
from .epilogues.regions.cuts import cut_of
from .epilogues.regions.elementwise import is_elementwise, matmul_behind
from .epilogues.regions.nodes import (
    RESHAPES,
    SPLITS,
    add_call,
    argument,
    aten,
    bytes_of,
    consumers,
    example,
    first_input,
    is_tensor,
    matmul_operands,
    shape_of,
)
from .epilogues.regions.reductions import KINDS
from .epilogues.regions.sizes import Sizes
from .epilogues.regions.stores import in_order_of, with_strides_of
from .epilogues.regions.sums import MAX_SEGMENTS

_RESIZING = (aten.reshape.default, aten.view.default, aten._unsafe_view.default)


def move_concatenations(graph: Graph, options: Options) -> None:
    sizes = Sizes(graph)
    for cat in graph.find_nodes(op="call_function", target=aten.cat.default):
        kinds = {(each.dtype, each.dim()) for each in map(example, (cat, *_parts(cat)))}
        is_ours = example(cat).dtype in MATMUL_DTYPES and options.runs_kernels_on(example(cat).device)
        is_plain = len(kinds) == 1 and all(0 not in shape_of(each) for each in _parts(cat))
        if cat.users and is_ours and is_plain and not any(map(depends_on_data, shape_of(cat))):
            sizes.detach(cat)
            _ = _rejoin(cat) or _lengthen_depth(cat, options.force) or _postpone(cat, sizes)
    graph.eliminate_dead_code()


def _parts(cat: Node) -> list[Node]:
    return list(cat.args[0])  # type: ignore[arg-type]


def _axis(node: Node, position: int = 1) -> int:
    return argument(node, position, "dim", 0) % example(first_input(node)).dim()


def _rejoin(cat: Node) -> bool:
    """The slices of a tensor, in their order, are that tensor."""
    parts, end = _parts(cat), sympy.Integer(0)
    if any(part.target is not aten.slice.Tensor for part in parts) or len(set(map(first_input, parts))) > 1:
        return False
    for cut in map(cut_of, parts):
        if (cut.axis, cut.start, cut.step) != (_axis(cat), end, 1):
            return False
        end += cut.length
    whole = first_input(parts[0])
    if shape_of(whole) != shape_of(cat) or any(user.op == "output" for user in consumers(cat)):
        return False  # a result must not alias it
    with cat.graph.inserting_before(cat):
        cat.replace_all_uses_with(with_strides_of(cat, whole))
    return True


def _lengthen_depth(cat: Node, forced: bool) -> bool:
    """`cat(x, y) @ w` becomes `x @ w[:k] + y @ w[k:]`, which runs as one matmul of two K segments."""
    rows, parts = cat, _parts(cat)
    while len(rows.users) == 1 and (matmul := next(iter(rows.users))).target in RESHAPES:
        rows = matmul
    if len(rows.users) != 1 or matmul.target not in (aten.mm.default, aten.addmm.default) or matmul.kwargs:
        return False
    (a, b, addend), depths = matmul_operands(matmul), [shape_of(part)[-1] for part in parts]
    is_along_depth = _axis(cat) == example(cat).dim() - 1 and shape_of(a)[-1] == shape_of(cat)[-1]
    if rows is not a or rows in (b, addend) or not is_along_depth or len(parts) > MAX_SEGMENTS:
        return False
    # Should the sum lose its timing, its terms must not take more memory traffic than the `cat` did.
    pays = forced or (len(parts) - 1) * bytes_of(matmul) <= bytes_of(cat)
    if not pays or not all(depth.is_Integer and depth % ALIGNED_COLUMNS == 0 for depth in depths):
        return False
    call, products = partial(add_call, matmul), []
    with cat.graph.inserting_before(matmul):
        bounds = itertools.pairwise(itertools.accumulate(map(int, depths), initial=0))
        for part, (start, end) in zip(parts, bounds, strict=True):
            pair = call(aten.reshape.default, part, [-1, end - start]), call(aten.slice.Tensor, b, 0, start, end)
            products.append(call(aten.addmm.default, addend, *pair) if addend else call(aten.mm.default, *pair))
            addend = None
        matmul.replace_all_uses_with(reduce(partial(call, aten.add.Tensor), products))
    return True


def _postpone(cat: Node, sizes: Sizes) -> bool:
    """`f(cat(x, y))` becomes `cat(f(x), f(y))`, so that the matmuls of x and of y can each take f as an epilogue."""
    matmuls = set(map(matmul_behind, _parts(cat)))
    if None in matmuls or len(matmuls) < len(_parts(cat)) or not (axes := _steps_along(cat, sizes)):
        return False
    *_, last = axes
    extents = [shape_of(part)[axes[cat]] for part in _parts(cat)]
    if not sizes.can_compute(extents):
        return False
    with cat.graph.inserting_before(last):
        lengths = sizes.argument(extents, cat)
        copies = [{cat: part} for part in _parts(cat)]
        for node in list(axes)[1:]:
            sides = {each: _split_side(each, node, axes, lengths) for each in node.all_input_nodes if each not in axes}
            for index, own in enumerate(copies):
                args: list[Any] = list(
                    map_arg(node.args, (own | {each: sides[each][index] for each in sides}).__getitem__)
                )
                if node.target in _RESIZING:
                    args[1] = [lengths[index] if at == axes[node] else size for at, size in enumerate(args[1])]
                own[node] = add_call(node if is_tensor(node) else last, node.target, *args, **node.kwargs)

        def join(parts: list[Node], order: list[int]) -> Node:
            return add_call(cat, aten.cat.default, parts, order.index(axes[last]))

        last.replace_all_uses_with(in_order_of(last, join, [own[last] for own in copies]))
    return True


def _steps_along(cat: Node, sizes: Sizes) -> dict[Node, int]:
    """`cat`, and the most steps after it that treat its parts apart and end in one tensor, with its axis in each."""
    axes, best, pending = {cat: _axis(cat)}, {}, sorted(cat.users)
    while pending and (axis := _axis_after(node := heapq.heappop(pending), axes)) is not None:
        axes[node] = axis
        if not pending and is_tensor(node) and is_elementwise(node) and bytes_of(node) <= bytes_of(cat):
            best = dict(axes)
        sizes.detach(node)
        pending = sorted({*pending, *node.users})
    return best


def _axis_after(node: Node, axes: dict[Node, int]) -> int | None:
    """None if `node` mixes elements along the axis."""
    sources = [each for each in node.all_input_nodes if each in axes]
    source, axis = sources[0], axes[sources[0]]
    if node.target is operator.getitem:
        return axis
    if node.op == "output" or any(isinstance(each, Node) for each in node.kwargs.values()):
        return None
    if (is_elementwise(node) or node.target is aten.clone.default) and is_tensor(node):
        aligned = {axes[each] + example(node).dim() - example(each).dim() for each in sources}
        return aligned.pop() if len(aligned) == 1 else None
    if node.target is aten.permute.default:
        return [each % example(node).dim() for each in argument(node, 1, "dims")].index(axis)
    if node.target in (*_RESIZING, aten.unsqueeze.default):
        old, new = (list(itertools.accumulate(shape_of(each), operator.mul, initial=1)) for each in (source, node))
        spans = list(itertools.pairwise(new))
        return spans.index((old[axis], old[axis + 1])) if (old[axis], old[axis + 1]) in spans else None
    if node.target is aten.cat.default:
        are_alike = all(axes.get(each) == axis for each in _parts(node))
        return axis if are_alike and _axis(node) != axis else None
    if node.target in KINDS and argument(node, 2, "keepdim") and (reduced := argument(node, 1, "dim")):
        return None if axis in [each % example(node).dim() for each in reduced] else axis
    if node.target in (aten.select.int, aten.unbind.int):
        return None if _axis(node) == axis else axis - (_axis(node) < axis)
    if node.target in (aten.slice.Tensor, *SPLITS):
        return None if _axis(node, 1 if node.target is aten.slice.Tensor else 2) == axis else axis
    return None


def _split_side(side: Node, user: Node, axes: dict[Node, int], lengths: list[Any]) -> list[Node]:
    """What each part of `user` takes of an input that does not come from the `cat`."""
    axis = axes[user] - example(user).dim() + example(side).dim() if is_tensor(side) else -1
    if axis < 0 or hint_of(shape_of(side)[axis]) == 1:
        return [side] * len(lengths)
    split = add_call(user, aten.split_with_sizes.default, side, lengths, axis)
    return [add_call(user, operator.getitem, split, index) for index in range(len(lengths))]
