"""Cast many weights in one launch. Under autocast, Inductor launches a kernel for each weight and each bias."""

import math
import operator
from bisect import bisect, bisect_left
from collections.abc import Iterator, Sequence

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from ...toolchain.origin import stream_of
from ..options import Options
from .epilogues.regions.nodes import (
    CONVERT,
    MATMULS,
    add_call,
    aten,
    bytes_of,
    consumers,
    example,
    first_input,
    is_view,
    reachable,
)
from .headroom import Headroom

WEIGHTS_IN_A_LAUNCH = 32


def cast_weights_together(graph: Graph, options: Options) -> None:
    casts = graph.find_nodes(op="call_function", target=CONVERT)
    casts = [each for each in casts if _casts_a_weight(each) and options.runs_kernels_on(example(each).device)]
    if len(casts) < 2 or any(map(stream_of, graph.nodes)):  # a move could pass a stream's wait
        return
    headroom = Headroom(graph)
    calls = headroom.calls
    for cast in casts:
        _sink_past(calls, cast)
    for group in [each for each in _groups(calls, casts, headroom) if len(each) > 1]:
        make_together(group)
        for cast in group:
            graph.erase_node(cast)


def make_together(weights: Sequence[Node]) -> None:
    """Their users get results of one launch, at the place of the first. Inductor fuses their steps into a foreach."""
    first = min(weights)
    with first.graph.inserting_before(first):
        together = add_call(first, aten._foreach_mul.Scalar, [made_here(first, each) for each in weights], 1.0)
        for index, weight in enumerate(weights):
            item = first.graph.call_function(operator.getitem, (together, index))
            item.meta["val"] = together.meta["val"][index]
            weight.replace_all_uses_with(item)


def made_here(origin: Node, weight: Node) -> Node:
    """A copy of the steps behind it, at the graph's insertion point."""
    if weight.op == "placeholder":
        return weight
    return add_call(origin, weight.target, *map_arg(weight.args, lambda each: made_here(origin, each)))


def is_fixed_and_dense(tensor: torch.Tensor) -> bool:
    return all(isinstance(size, int) for size in tensor.shape) and tensor.is_contiguous()


def _casts_a_weight(cast: Node) -> bool:
    """Whether it narrows an input that nothing else reads or writes, for a kernel that needs the result in memory."""
    source, result = first_input(cast), example(cast)
    if source.op != "placeholder" or len(source.users) > 1 or result.dtype not in (torch.bfloat16, torch.float16):
        return False
    is_stored = any(
        each.target in MATMULS or getattr(each.target, "namespace", "") == "bufops" for each in consumers(cast)
    )
    return is_stored and is_fixed_and_dense(result) and result.numel() > 0


def _sink_past(calls: list[Node], cast: Node) -> None:
    """In inference, Inductor's reordering leaves a matmul's first argument, such as its bias, at the graph's start."""
    reader = min(consumers(cast))
    if bisect(calls, cast) < bisect_left(calls, reader):
        for node in sorted(each for each in (cast, *reachable(cast, is_view)) if each < reader):
            reader.prepend(node)


def _groups(calls: list[Node], casts: list[Node], headroom: Headroom) -> Iterator[list[Node]]:
    """Runs of casts that can all be made at the place of the first, without raising the graph's peak of memory."""
    group, room, passed = list[Node](), math.inf, 0
    for cast in sorted(casts):
        start, passed = passed, bisect(calls, cast)
        room = min([room, *(max(headroom.at(each), 0) for each in calls[start:passed] if group)])
        size = bytes_of(cast) if example(cast).dim() > 1 else 0  # a bias is too small to count
        if size > room or len(group) == WEIGHTS_IN_A_LAUNCH:
            yield group
            group, room = [], math.inf
        group.append(cast)
        room -= size
    yield group
