"""Write a region down as a row program, with the operands that it takes from the graph."""

import math
from dataclasses import dataclass

import torch
from torch.fx import Node

from ....epilogue.builder import Unsupported, Value
from ....epilogue.rows import RowBuilder
from ....kernels.strips.template import StripTemplate
from ....runtime.views import View
from ....toolchain.sizes import hint_of
from ....toolchain.torch_private import real_tensors
from ...options import Options
from ..epilogues.fuse_epilogues import REDUCTION_SLOWNESS
from ..epilogues.regions.branches import Side
from ..epilogues.regions.feeds import Feed
from ..epilogues.regions.layout import pieces_of
from ..epilogues.regions.nodes import CONVERT, base_of, bytes_of, example, first_input, shape_of
from .regions import FLOATS, Region
from .steps import feed_of, sides_behind


@dataclass(frozen=True)
class Fusion:
    region: Region
    template: StripTemplate
    inputs: list[Feed]
    outputs: dict[Node, int]  # the port that stands for each node


def translated(region: Region, options: Options) -> Fusion | None:
    # A reshape shares its source's memory. Other results do not, even where their values are equal.
    results = list(dict.fromkeys(map(_before_reshapes, region.results)))
    sums = {_after_cast(each): first_input(each) for each in region.sums}
    writer = _Writer(region)
    try:
        writer.write(results, sums)
    except Unsupported:
        return None
    program, device = writer.build.program(region.name), example(region.rows.matrix).device
    inputs = [writer.feeds[int(port.name)] for port in program.inputs]
    if not any(port.is_matrix for port in program.inputs) or len(program.pair_distances - {1}) > 1:
        return None
    with real_tensors(device):
        views = [View.of(source, feed.at_hinted_sizes()) for source, feed in enumerate(inputs)]
    sizes = dict(zip("bmn", map(hint_of, (region.samples, region.rows.count, region.rows.columns)), strict=True))
    for (port, *_), node in zip(program.outputs, [*results, *sums], strict=True):
        dtype = torch.float32 if is_over_samples(node, port.axes, region) else example(node).dtype
        views.append(View.dense(len(views), dtype, [sizes[axis] for axis in port.axes]))
    # With no sums, Inductor's kernel moves the same bytes and goes over each row several times, so nothing is timed.
    moved = [*(each.node for each in inputs), *results, *region.reread]
    unfused_bytes = int(REDUCTION_SLOWNESS * sum(map(bytes_of, moved))) if sums else 0
    template = StripTemplate(program, tuple(views), device, options.policy, unfused_bytes)
    outputs = {each: results.index(_before_reshapes(each)) for each in region.results}
    return Fusion(region, template, inputs, outputs | {each: port for port, each in enumerate(sums, len(results))})


def is_over_samples(result: Node, axes: str, region: Region) -> bool:
    """Whether the kernel leaves a sum for each sample, where the graph wants their total."""
    return axes == "bn" and region.rows.axes(result) == "n"


class _Writer:
    def __init__(self, region: Region) -> None:
        self.region, self.build = region, RowBuilder()
        self.feeds: list[Feed] = []
        self._values: dict[Side, Value] = {}

    def write(self, results: list[Node], sums: dict[Node, Node]) -> None:
        """`sums` has the terms of each."""
        region, build = self.region, self.build
        sides = [Side(each, region.layout_of(each)) for each in (*results, *sums.values())]
        steps = sides_behind(sides, region.rows, set(region.members).__contains__)
        for side in sorted(steps, key=lambda each: each.node):
            if step := steps[side]:
                value = step.write(build, *map(self._value, step.operands))
                is_rounded = side.node in region.rounded
                self._values[side] = build.rounded(value, example(side.node).dtype) if is_rounded else value
        for index, (node, side) in enumerate(zip([*results, *sums], sides, strict=True)):
            value, dtype = self._value(side), example(node).dtype
            if node not in sums:
                axes = "mn" if any(each.axis == "n" for each in pieces_of(side.layout)) else "m"
            elif build.is_wide(value):
                value, axes = build.reduce("column_sum", value), "n" if region.samples == 1 else "bn"
            else:
                raise Unsupported("it reduces a broadcast value")
            # FP8 is not widened for its store.
            build.write(f"out{index}", axes, build.cast(value, dtype) if dtype.itemsize == 1 else value)

    def _value(self, side: Side) -> Value:
        if side not in self._values:
            feed, axes = feed_of(side, self.region.rows)
            self._values[side] = self.build.read(str(len(self.feeds)), axes, example(side.node).dtype)
            self.feeds.append(feed)
        return self._values[side]


def _before_reshapes(node: Node) -> Node:
    return base_of(node) if math.prod(shape_of(base_of(node))) == math.prod(shape_of(node)) else node


def _after_cast(total: Node) -> Node:
    user, *others = total.users
    return user if not others and user.target is CONVERT and example(user).dtype in FLOATS else total
