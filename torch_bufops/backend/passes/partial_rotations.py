"""RoPE on part of each head becomes RoPE on every such part, and a choice between its result and the old values.

A tile can then treat all its columns alike. The arithmetic that is thrown away hides behind the matmul.
"""

import operator
from collections.abc import Collection
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from ...toolchain.inductor import trace_before
from ...toolchain.sizes import depends_on_data
from ..options import Options
from .epilogues.regions.cuts import cut_of
from .epilogues.regions.elementwise import is_elementwise, matmul_behind
from .epilogues.regions.growth import same_value
from .epilogues.regions.nodes import (
    RESHAPES,
    SPLITS,
    add_call,
    argument,
    aten,
    base_of,
    example,
    first_input,
    is_tensor,
    is_view,
    reachable,
    shape_of,
    unwidened,
)
from .epilogues.regions.sizes import Sizes
from .epilogues.regions.stores import with_strides_of
from .rotations import assigned_places, assigned_value

# Where each operator takes the axis that it works along.
_AXIS_POSITIONS: dict[Any, int] = {aten.slice.Tensor: 1, aten.select.int: 1, aten.unbind.int: 1, aten.cat.default: 1}
_AXIS_POSITIONS |= {aten.split.Tensor: 2, aten.split_with_sizes.default: 2}


class _Rotation(NamedTuple):
    heads: Node
    columns: range  # of each head, that are rotated
    rotated: Node


def widen_partial_rotations(graph: Graph, options: Options) -> None:
    sizes = Sizes(graph)
    for target, find in ((aten.cat.default, _concatenated), (aten.slice_scatter.default, _assigned)):
        for node in graph.find_nodes(op="call_function", target=target):
            if not (node.users and options.runs_kernels_on(example(node).device) and shape_of(node)):
                continue
            is_known = not any(map(depends_on_data, shape_of(node))) and sizes.can_compute(shape_of(node))
            if is_known and shape_of(node)[-1].is_Integer and (rotation := find(node)) and _fits(rotation, node):
                _widen(node, rotation, sizes)
    graph.eliminate_dead_code()


def _concatenated(cat: Node) -> _Rotation | None:
    """`cat((rotated, heads[..., size:]), -1)`, or with the rotated columns last."""
    parts: Any = cat.args[0]
    width, first = shape_of(cat)[-1], shape_of(parts[0])[-1]
    if len(parts) != 2 or not _is_along_columns(cat, argument(cat, 1, "dim", 0)) or not first.is_Integer:
        return None
    places = range(first), range(first, width)
    for kept, rotated in ((0, 1), (1, 0)):
        if (found := _columns_of(unwidened(parts[kept]))) and found[1] == places[kept]:
            return _Rotation(found[0], places[rotated], parts[rotated])
    return None


def _assigned(scatter: Node) -> _Rotation | None:
    """`heads[..., :size] = rotated`."""
    columns = assigned_places(scatter, shape_of(scatter)[-1])
    if columns is not None and _is_along_columns(scatter, argument(scatter, 2, "dim", 0)):
        return _Rotation(first_input(scatter), columns, assigned_value(scatter))
    return None


def _is_along_columns(node: Node, axis: int) -> bool:
    return axis in (-1, example(node).dim() - 1)


def _columns_of(part: Node) -> tuple[Node, range] | None:
    """The tensor that `part` is a run of columns of, and those columns."""
    is_split = part.target is operator.getitem and first_input(part).target in set(SPLITS) - {aten.unbind.int}
    if not (is_split or part.target is aten.slice.Tensor):
        return None
    cut, whole = cut_of(part), first_input(first_input(part) if is_split else part)
    is_fixed = cut.step == 1 and cut.start.is_Integer and cut.length.is_Integer and cut.length > 0
    return (whole, range(cut.start, cut.start + cut.length)) if is_fixed and _is_along_columns(part, cut.axis) else None


def _fits(rotation: _Rotation, result: Node) -> bool:
    heads, columns, rotated = rotation
    *leading, width = shape_of(result)
    if not 1 < len(columns) < width or columns.step != 1 or width % len(columns) or columns.start % len(columns):
        return False
    has_shapes = (shape_of(heads), shape_of(rotated)) == (shape_of(result), (*leading, len(columns)))
    return has_shapes and matmul_behind(heads) is not None


def _cuts_of(rotation: _Rotation) -> dict[Node, range]:
    """Those within the rotated columns. Around an assignment, the graph takes the same view of the heads twice."""
    views = filter(is_view, reachable(base_of(rotation.heads), is_view))
    found = ((view, *each) for view in views if view < rotation.rotated and (each := _columns_of(view)))
    return {
        cut: own for cut, whole, own in found if same_value(whole, rotation.heads) and {*own} <= {*rotation.columns}
    }


def _steps_after(cuts: Collection[Node], rotated: Node, place: int) -> list[Node]:
    """From the cuts to `rotated`. Empty unless all can take one more axis at `place`, and serve nothing else."""
    steps = sorted({step for cut in cuts for step in reachable(cut, rotated.__gt__) if step <= rotated} - {*cuts})
    own = {*cuts, *steps}
    is_private = all(own.issuperset(reachable(step, lambda _: False)) for step in steps[:-1])
    is_batched = all(_takes_another_axis(step, own, place) for step in steps)
    return steps if steps[-1:] == [rotated] and is_private and is_batched else []


def _takes_another_axis(node: Node, own: set[Node], place: int) -> bool:
    if node.target is operator.getitem:
        return True
    if node.target in _AXIS_POSITIONS:
        return own.issuperset(filter(is_tensor, node.all_input_nodes)) and not node.kwargs and _axis(node) >= place
    if node.target is aten.permute.default:
        return sorted(argument(node, 1, "dims")[:place]) == list(range(place))
    if node.target in RESHAPES:
        return shape_of(node)[:place] == shape_of(first_input(node))[:place]
    is_copy = node.target is aten.clone.default and node.kwargs.get("memory_format") in (None, torch.contiguous_format)
    is_mapped = is_tensor(node) and (is_elementwise(node) or is_copy)
    return is_mapped and all(example(each).dim() == example(node).dim() for each in own & {*node.all_input_nodes})


def _axis(node: Node) -> int:
    return argument(node, _AXIS_POSITIONS[node.target], "dim", 0) % example(first_input(node)).dim()


def _widen(result: Node, rotation: _Rotation, sizes: Sizes) -> None:
    """Repeats the rotation's steps on tensors that have an axis for the parts of a head, ahead of its columns."""
    (heads, columns, rotated), cuts = rotation, _cuts_of(rotation)
    place, parts = example(heads).dim() - 1, shape_of(heads)[-1] // len(columns)
    if not (steps := _steps_after(cuts, rotated, place)):
        return
    call = partial(add_call, result)

    def with_parts(node: Node, shape: tuple[Any, ...]) -> Node:
        return call(aten.reshape.default, node, sizes.argument([*shape[:place], parts, *shape[place:]], result))

    def operand(node: Node, user: Node) -> Node:
        if node in copies or not is_tensor(node):
            return copies.get(node, node)
        axis = place - example(user).dim() + example(node).dim()
        return call(aten.unsqueeze.default, node, axis) if axis > 0 else node

    def repeat(step: Node) -> Node:
        if step.target in RESHAPES:
            return with_parts(copies[first_input(step)], shape_of(step))
        mapped: Any = map_arg((step.args, step.kwargs), partial(operand, user=step))
        args, kwargs = mapped
        if step.target is aten.permute.default:
            order = [axis % example(step).dim() for axis in args[1]]
            return call(step.target, args[0], [*order[:place], place, *(axis + 1 for axis in order[place:])])
        if at := _AXIS_POSITIONS.get(step.target):
            return call(step.target, *args[:at], _axis(step) + 1, *args[at + 1 :])
        return call(step.target, *args, **kwargs)

    for node in (*cuts, *steps):
        sizes.detach(node)
    with result.graph.inserting_before(result):
        old, start = with_parts(heads, shape_of(rotated)), columns.start
        copies = {cut: call(aten.slice.Tensor, old, -1, own[0] - start, own.stop - start) for cut, own in cuts.items()}
        for step in steps:
            copies[step] = repeat(step)
        chosen = trace_before(result, _choose, [copies[rotated], old, start // len(columns), example(result).dtype])
        result.replace_all_uses_with(with_strides_of(result, chosen))


def _choose(new: torch.Tensor, old: torch.Tensor, part: int, dtype: torch.dtype) -> torch.Tensor:
    is_rotated = torch.arange(old.shape[-2], device=old.device)[:, None] == part
    return torch.where(is_rotated, new.to(dtype), old.to(dtype)).flatten(-2)
