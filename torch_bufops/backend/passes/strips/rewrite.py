"""Turn regions into row programs, and put the kernels that win in the graph."""

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

from ....epilogue.builder import Unsupported, Value
from ....epilogue.rows import RowBuilder
from ....epilogue.table import DTYPE_NAMES
from ....kernels.strips.template import StripTemplate
from ....ops.strips import run_strips
from ....runtime import tuning
from ....runtime.views import View
from ....toolchain import inductor
from ....toolchain.origin import stream_of
from ....toolchain.sizes import hint_of
from ...options import Options
from ...workers import compile_in_workers
from ..epilogues.fuse_epilogues import REDUCTION_SLOWNESS
from ..epilogues.regions.elementwise import translate_node
from ..epilogues.regions.nodes import CONVERT, aten, base_of, bytes_of, example, first_input, is_view, shape_of
from ..epilogues.regions.sizes import Sizes
from ..epilogues.regions.splice import hoist, needed_after
from ..writer import Writer
from .regions import COPIES, FLOATS, ROW_REDUCTIONS, Region, readers


@dataclass(frozen=True)
class Fusion:
    region: Region
    template: StripTemplate
    inputs: list[Node]
    outputs: dict[Node, int]  # the port that stands for each node


def fuse(graph: Graph, found: Iterable[Fusion]) -> None:
    if inductor.setting("cpp_wrapper", {}) or any(map(stream_of, graph.nodes)):  # a move could pass a stream's wait
        return
    fusions = list(found)
    templates = dict.fromkeys(each.template for each in fusions)
    compile_in_workers(launch for template in templates for launch in tuning.launches_needed(template))
    winners, sizes = set(filter(tuning.wins, templates)), Sizes(graph)
    replaced: dict[Node, Node] = {}
    for fusion in fusions:
        if fusion.template in winners:
            _splice(fusion, replaced, sizes)
    graph.eliminate_dead_code()


def translated(region: Region, options: Options) -> Fusion | None:
    *leading, columns = map(hint_of, example(region.rows.matrix).shape)
    build, leaves = RowBuilder(), region.rows.leaves_of(region.members)
    values: dict[Node, Value] = {
        leaf: build.read(str(index), axes or "n", example(leaf).dtype)
        for index, (leaf, axes) in enumerate(leaves.items())
    }
    try:
        for node in region.members:
            values[node] = _value_of(node, build, values, region)
    except Unsupported:
        return None
    # A reshape shares its source's memory. Other results do not, even where their values are equal.
    results = list(dict.fromkeys(map(_before_reshapes, region.results)))
    sums = {_after_cast(each): each for each in region.sums}
    for index, node in enumerate([*results, *sums]):
        value, dtype = values[sums.get(node, node)], example(node).dtype
        value = build.cast(value, dtype) if dtype.itemsize == 1 else value  # FP8 is not widened for its store
        build.write(f"out{index}", "n" if node in sums else region.rows.axes(node) or "", value)
    program = build.program(region.name)
    inputs = [list(leaves)[int(port.name)] for port in program.inputs]
    if not inputs or program.inputs[0].axes != "mn":
        return None
    sizes = {"m": math.prod(leading), "n": columns}
    views = tuple(
        View.dense(source, example(node).dtype, [sizes[axis] for axis in port.axes])
        for source, (port, node) in enumerate(zip(program.ports, [*inputs, *results, *sums], strict=True))
    )
    # With no sums, Inductor's kernel moves the same bytes and goes over each row several times, so nothing is timed.
    unfused_bytes = int(REDUCTION_SLOWNESS * sum(map(bytes_of, [*inputs, *results, *region.reread]))) if sums else 0
    template = StripTemplate(program, views, example(inputs[0]).device, options.policy, unfused_bytes)
    outputs = {each: results.index(_before_reshapes(each)) for each in region.results}
    return Fusion(region, template, inputs, outputs | {each: port for port, each in enumerate(sums, len(results))})


def _value_of(node: Node, build: RowBuilder, values: dict[Node, Value], region: Region) -> Value:
    if node.target in COPIES:
        return values[first_input(node)]
    if node.target not in ROW_REDUCTIONS:
        value = translate_node(build, node, values.__getitem__)
    elif build.is_wide(terms := values[first_input(node)]):
        value = build.reduce("column_sum" if node in region.sums else ROW_REDUCTIONS[node.target], terms)
        value = build("div", value, int(region.rows.columns)) if node.target is aten.mean.dim else value
    else:
        raise Unsupported("it reduces a broadcast value")
    # A scale is rounded where eager rounds it, so that the one that is stored is the one that was applied.
    is_scale = region.rows.axes(node) == "m" and not region.sums
    return build.rounded(value, example(node).dtype) if is_scale else value


def _before_reshapes(node: Node) -> Node:
    return base_of(node) if math.prod(shape_of(base_of(node))) == math.prod(shape_of(node)) else node


def _after_cast(total: Node) -> Node:
    user, *others = total.users
    return user if not others and user.target is CONVERT and example(user).dtype in FLOATS else total


def _splice(fusion: Fusion, replaced: dict[Node, Node], sizes: Sizes) -> None:
    """Does nothing if one of its results is needed before one of its inputs is there."""
    region, template, own = fusion.region, fusion.template, {*fusion.region.members, *fusion.outputs}
    place = min([region.deadline, *(user for each in fusion.outputs for user in readers(each) if user not in own)])
    inputs = {replaced.get(each, each): region.rows.axes(each) or "" for each in fusion.inputs}
    can_hoist = all(map(_computes_nothing, needed_after(inputs, place.prev)))
    if not (can_hoist and sizes.can_compute(list(map(shape_of, fusion.outputs)))):
        return
    hoist(inputs, place)
    write, policy = Writer(region.rows.matrix), template.policy
    with place.graph.inserting_before(place):
        flat = [_flattened(write, *each, template.extent.columns) for each in inputs.items()]
        dtypes = [DTYPE_NAMES[view.dtype] for view in template.views[len(inputs) :]]
        call = write(run_strips, flat, dtypes, template.program.text, policy.forced, policy.timed)
        items = [write(operator.getitem, call, port) for port in range(len(dtypes))]
        for old, port in fusion.outputs.items():
            replaced[old] = write(aten.reshape.default, items[port], sizes.argument(list(shape_of(old)), old))
    for old in fusion.outputs:
        old.replace_all_uses_with(replaced[old], lambda user: user >= place)


def _computes_nothing(node: Node) -> bool:
    return is_view(node) or node.target is operator.getitem or isinstance(node.meta.get("val"), torch.SymInt)


def _flattened(write: Writer, node: Node, axes: str, columns: int) -> Node:
    flat = write(aten.reshape.default, node, [-1, columns] if axes == "mn" else [-1])
    return flat if axes else write(aten.expand.default, flat, [columns])
