"""Put the row programs whose kernels win in the graph."""

import operator
from collections.abc import Iterable

import torch
from torch.fx import Graph, Node

from ....epilogue.table import DTYPE_NAMES
from ....ops.strips import run_strips
from ....runtime import tuning
from ....toolchain import inductor
from ....toolchain.origin import stream_of
from ...workers import compile_in_workers
from ..epilogues.regions.feeds import steps_from_result
from ..epilogues.regions.nodes import aten, example, is_view, shape_of
from ..epilogues.regions.sizes import Sizes
from ..epilogues.regions.splice import hoist, needed_after, viewed
from ..epilogues.regions.stores import with_strides_of
from ..writer import Writer
from .regions import multiplies_matrices, readers
from .translation import Fusion, is_over_samples


def fuse(graph: Graph, found: Iterable[Fusion]) -> None:
    if inductor.setting("cpp_wrapper", {}) or any(map(stream_of, graph.nodes)):  # a move could pass a stream's wait
        return
    fusions = [each for each in found if not _waits_for_a_matmul(each)]
    templates = dict.fromkeys(each.template for each in fusions)
    compile_in_workers(launch for template in templates for launch in tuning.launches_needed(template))
    winners, sizes = set(filter(tuning.wins, templates)), Sizes(graph)
    replaced: dict[Node, Node] = {}
    for fusion in fusions:
        if fusion.template in winners:
            _splice(fusion, replaced, sizes)
    graph.eliminate_dead_code()


def _place_of(fusion: Fusion) -> Node:
    """The kernel runs before this node."""
    region, own = fusion.region, {*fusion.region.members, *fusion.outputs}
    return min([region.deadline, *(user for each in fusion.outputs for user in readers(each) if user not in own)])


def _waits_for_a_matmul(fusion: Fusion) -> bool:
    """It cannot be placed, whatever the others do, so it is not worth compiling."""
    late = needed_after((feed.node for feed in fusion.inputs), _place_of(fusion).prev)
    return any(map(multiplies_matrices, late))


def _splice(fusion: Fusion, replaced: dict[Node, Node], sizes: Sizes) -> None:
    """Does nothing if one of its results is needed before one of its inputs is there."""
    region, template, place = fusion.region, fusion.template, _place_of(fusion)
    inputs = [replaced.get(feed.node, feed.node) for feed in fusion.inputs]
    axes = {old: template.program.outputs[port].port.axes for old, port in fusion.outputs.items()}
    steps = {old: [(aten.reshape.default, list(shape_of(old)))] for old in fusion.outputs}
    steps |= {old: steps_from_result(region.layout_of(old)) for old in fusion.outputs if "m" in axes[old]}
    can_hoist = all(map(_computes_nothing, needed_after(inputs, place.prev)))
    all_steps = [*steps.values(), *(feed.steps for feed in fusion.inputs)]
    if not (can_hoist and sizes.can_compute([region.samples, all_steps])):
        return
    hoist(inputs, place)
    origin, policy = region.rows.matrix, template.policy
    with place.graph.inserting_before(place):
        operands = [viewed(node, feed.steps, sizes, origin) for node, feed in zip(inputs, fusion.inputs, strict=True)]
        dtypes, write = [DTYPE_NAMES[view.dtype] for view in template.views[len(inputs) :]], Writer(origin)
        samples = sizes.argument(region.samples, origin)
        call = write(run_strips, operands, dtypes, template.program.text, policy.forced, policy.timed, samples)
        items = [write(operator.getitem, call, port) for port in range(len(dtypes))]
        for old, port in fusion.outputs.items():
            new = items[port]
            if is_over_samples(old, axes[old], region):
                new = write.cast(write(aten.sum.dim_IntList, new, [0]), example(old).dtype)
            replaced[old] = with_strides_of(old, viewed(new, steps[old], sizes, origin))
    for old in fusion.outputs:
        old.replace_all_uses_with(replaced[old], lambda user: user >= place)


def _computes_nothing(node: Node) -> bool:
    return is_view(node) or node.target is operator.getitem or isinstance(node.meta.get("val"), torch.SymInt)
