"""Turn each region with several column sums into a row program, and put its kernel in the graph if that wins."""

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

from ....epilogue.builder import Unsupported, Value
from ....epilogue.rows import RowBuilder
from ....epilogue.table import DTYPE_NAMES
from ....kernels.column_sums.template import MAX_COLUMNS, ColumnSumTemplate
from ....ops.column_sums import column_sums
from ....runtime import tuning
from ....runtime.views import View
from ....toolchain import inductor
from ....toolchain.origin import stream_of
from ....toolchain.sizes import depends_on_data, hint_of
from ...options import Options
from ...report.sites import phase_of
from ...workers import compile_in_workers
from ..epilogues.fuse_epilogues import REDUCTION_SLOWNESS
from ..epilogues.regions.elementwise import translate_node
from ..epilogues.regions.nodes import CONVERT, aten, base_of, bytes_of, example, first_input, is_view, shape_of
from ..epilogues.regions.sizes import Sizes
from ..epilogues.regions.splice import hoist, needed_after
from ..writer import Writer
from .regions import COPIES, FLOATS, ROW_SUMS, Growth, Region, is_column_sum, readers

LARGE = 2**21  # elements, below which a kernel takes less time than its launch


@dataclass(frozen=True)
class Fusion:
    region: Region
    template: ColumnSumTemplate
    inputs: list[Node]
    outputs: dict[Node, int]  # the port that stands for each node


def fuse_column_sums(graph: Graph, options: Options) -> None:
    """Inductor takes a norm's backward and one sum in a single pass too, so those stay with it."""
    sums = graph.find_nodes(op="call_function", target=aten.sum.dim_IntList)
    seeds = [each for each in sums if is_column_sum(each) and _suits(first_input(each), options)]
    if len(seeds) < 2 or phase_of(graph) != "backward":
        return
    if inductor.setting("cpp_wrapper", {}) or any(map(stream_of, graph.nodes)):  # a move could pass a stream's wait
        return
    fusions = list(_fusions(seeds, options))
    templates = dict.fromkeys(each.template for each in fusions)
    compile_in_workers(launch for template in templates for launch in tuning.launches_needed(template))
    winners, sizes = set(filter(tuning.wins, templates)), Sizes(graph)
    replaced: dict[Node, Node] = {}
    for fusion in fusions:
        if fusion.template in winners:
            _splice(fusion, replaced, sizes)
    graph.eliminate_dead_code()


def _suits(terms: Node, options: Options) -> bool:
    matrix, columns = example(terms), shape_of(terms)[-1]
    if not options.runs_kernels_on(matrix.device) or any(map(depends_on_data, shape_of(terms))):
        return False
    has_rows = columns.is_Integer and 1 < columns <= MAX_COLUMNS and hint_of(matrix.numel()) > columns
    return has_rows and (options.force or hint_of(matrix.numel()) >= LARGE)


def _fusions(seeds: list[Node], options: Options) -> Iterator[Fusion]:
    stored: set[Node] = set()
    for seed in seeds:
        growth = None if seed in stored else Growth(seed, stored)
        region = growth.region() if growth and len(growth.sums) > 1 else None
        if region and (fusion := _translated(region, options)):
            stored.update(region.sums, fusion.outputs)
            yield fusion


def _translated(region: Region, options: Options) -> Fusion | None:
    *leading, columns = map(hint_of, example(first_input(region.sums[0])).shape)
    build, leaves = RowBuilder(), list(region.leaves)
    values: dict[Node, Value] = {
        leaf: build.read(str(index), region.leaves[leaf] or "n", example(leaf).dtype)
        for index, leaf in enumerate(leaves)
    }
    try:
        for node in region.members:
            values[node] = _value_of(node, build, values, region, columns)
    except Unsupported:
        return None
    # A reshape shares its source's memory. Other results do not, even where their values are equal.
    matrices = list(dict.fromkeys(map(_before_reshapes, region.results)))
    sums = {_after_cast(each): each for each in region.sums}
    for index, node in enumerate([*matrices, *sums]):
        build.write(f"out{index}", "n" if node in sums else "mn", values[sums.get(node, node)])
    program = build.program("column_sums")
    inputs = [leaves[int(port.name)] for port in program.inputs]
    if not inputs or program.inputs[0].axes != "mn":
        return None
    sizes = {"m": math.prod(leading), "n": columns}
    views = tuple(
        View.dense(source, example(node).dtype, [sizes[axis] for axis in port.axes])
        for source, (port, node) in enumerate(zip(program.ports, [*inputs, *matrices, *sums], strict=True))
    )
    unfused_bytes = int(REDUCTION_SLOWNESS * sum(map(bytes_of, [*inputs, *matrices, *region.reread])))
    template = ColumnSumTemplate(program, views, example(inputs[0]).device, options.policy, unfused_bytes)
    outputs = {each: matrices.index(_before_reshapes(each)) for each in region.results}
    return Fusion(region, template, inputs, outputs | {each: port for port, each in enumerate(sums, len(matrices))})


def _value_of(node: Node, build: RowBuilder, values: dict[Node, Value], region: Region, columns: int) -> Value:
    if node.target in COPIES:
        return values[first_input(node)]
    if node.target not in ROW_SUMS:
        return translate_node(build, node, values.__getitem__)
    if not build.is_wide(terms := values[first_input(node)]):
        raise Unsupported("it sums a broadcast value")
    total = build.reduce("column_sum" if node in region.sums else "row_sum", terms)
    return build("div", total, columns) if node.target is aten.mean.dim else total


def _before_reshapes(node: Node) -> Node:
    return base_of(node) if math.prod(shape_of(base_of(node))) == math.prod(shape_of(node)) else node


def _after_cast(total: Node) -> Node:
    user, *others = total.users
    return user if not others and user.target is CONVERT and example(user).dtype in FLOATS else total


def _splice(fusion: Fusion, replaced: dict[Node, Node], sizes: Sizes) -> None:
    """Does nothing if one of its results is needed before one of its inputs is there."""
    region, template, own = fusion.region, fusion.template, {*fusion.region.members, *fusion.outputs}
    place = min([region.next_matmul, *(user for each in fusion.outputs for user in readers(each) if user not in own)])
    inputs = {replaced.get(each, each): region.leaves[each] for each in fusion.inputs}
    can_hoist = all(map(_computes_nothing, needed_after(inputs, place.prev)))
    if not (can_hoist and sizes.can_compute(list(map(shape_of, fusion.outputs)))):
        return
    hoist(inputs, place)
    write, policy = Writer(region.sums[0]), template.policy
    with place.graph.inserting_before(place):
        flat = [_flattened(write, *each, template.extent.columns) for each in inputs.items()]
        dtypes = [DTYPE_NAMES[view.dtype] for view in template.views[len(inputs) :]]
        call = write(column_sums, flat, dtypes, template.program.text, policy.forced, policy.timed)
        items = [write(operator.getitem, call, port) for port in range(len(dtypes))]
        for old, port in fusion.outputs.items():
            replaced[old] = write(aten.reshape.default, items[port], sizes.argument(list(shape_of(old)), call))
    for old in fusion.outputs:
        old.replace_all_uses_with(replaced[old], lambda user: user >= place)


def _computes_nothing(node: Node) -> bool:
    return is_view(node) or node.target is operator.getitem or isinstance(node.meta.get("val"), torch.SymInt)


def _flattened(write: Writer, node: Node, axes: str, columns: int) -> Node:
    flat = write(aten.reshape.default, node, [-1, columns] if axes == "mn" else [-1])
    return flat if axes else write(aten.expand.default, flat, [columns])
