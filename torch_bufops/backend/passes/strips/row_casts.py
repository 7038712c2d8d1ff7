"""Find the casts to FP8 that scale each row by its own maximum, and the norms in front of them.

Inductor goes over a long row once for each reduction and once more to cast it. While tokens are generated, its kernel
also keeps the next matmul from loading weights early.
"""

import operator
from collections.abc import Iterator

from torch.fx import Graph, Node

from ....epilogue.fp8 import FP8_DTYPES
from ....epilogue.spec import SPANS
from ....kernels.strips.template import MAX_COLUMNS
from ....toolchain.sizes import hint_of
from ...options import Options
from ..epilogues.regions.elementwise import is_elementwise
from ..epilogues.regions.nodes import (
    CONVERT,
    aten,
    base_of,
    consumers,
    example,
    is_matmul_or_attention,
    is_view,
    reachable,
    unwidened,
)
from ..epilogues.regions.sizes import Sizes
from ..moments import spell_as_means
from .regions import COPIES, FLOATS, Region, Rows, has_one_row_stride, producer_of, readers, tensor_inputs
from .rewrite import fuse
from .translation import Fusion, translated


def fuse_row_casts(graph: Graph, options: Options) -> None:
    casts = [each for each in graph.find_nodes(op="call_function", target=CONVERT) if _suits(each, options)]
    if not casts:
        return
    for moments in graph.find_nodes(op="call_function", target=aten.var_mean.correction):
        if not set(casts).isdisjoint(reachable(moments, _keeps_to_its_rows)):
            spell_as_means(moments)
    Sizes(graph).detach_all(graph)
    fuse(graph, _fusions(casts, options))


def _suits(cast: Node, options: Options) -> bool:
    """Shorter rows fit in a tile, so an epilogue can quantize them."""
    result = example(cast)
    if result.dtype not in FP8_DTYPES or not (result.dim() and options.runs_kernels_on(result.device)):
        return False
    return Rows(cast).have_width(max(SPANS) + 1, MAX_COLUMNS) and result.is_contiguous() and hint_of(result.numel()) > 0


def _keeps_to_its_rows(node: Node) -> bool:
    return is_elementwise(node) or is_view(node) or node.target is operator.getitem


def _fusions(casts: list[Node], options: Options) -> Iterator[Fusion]:
    taken: set[Node] = set()
    for cast in casts:
        region = _region_behind(cast, taken)
        if region and (fusion := translated(region, options)):
            taken.update(region.members)
            yield fusion


def _region_behind(cast: Node, taken: set[Node]) -> Region | None:
    rows, members, pending = Rows(cast), set[Node](), {cast}
    while pending:
        pending.remove(node := max(pending))  # each comes after all its readers
        if node not in taken and _can_compute(node, rows) and (node is cast or _belongs(node, members, rows)):
            members.add(node)
            pending.update(tensor_inputs(node))
    ordered, reduced = sorted(members), rows.after_reductions(members)
    results = [each for each in sorted(reduced) if not members.issuperset(readers(each))]
    matrices = [each for each, axes in rows.leaves_of(ordered).items() if axes == "mn"]
    has_maxima = any(each.target is aten.amax.default for each in members)
    are_plain = all(each is cast or example(each).dtype in FLOATS for each in results)
    are_plain &= all(has_one_row_stride(each) and _costs_no_copy(each, members) for each in matrices)
    # A scale is rounded where eager rounds it, so that the one that is stored is the one that was applied.
    scales = frozenset(each for each in members if rows.axes(each) == "m")
    return Region("row_cast", rows, ordered, results, cast.next, rounded=scales) if has_maxima and are_plain else None


def _can_compute(node: Node, rows: Rows) -> bool:
    return rows.can_compute(node) or rows.is_modulation(node)


def _belongs(node: Node, members: set[Node], rows: Rows) -> bool:
    """Full-size work from before the first reduction is left for an epilogue, or for whatever makes the rows."""
    if rows.axes(node) != "mn":
        return True
    if not members.issuperset(readers(node)):
        return False
    is_free = node.target in COPIES or unwidened(node) is not node
    return is_free or all(map(rows.is_reduction, readers(node))) or _is_scaled_by_rows(node, rows)


def _is_scaled_by_rows(node: Node, rows: Rows) -> bool:
    while _can_compute(node, rows):
        inputs = tensor_inputs(node)
        if any(rows.axes(each) == "m" for each in inputs):
            return True
        # With a single row, a norm's weight counts as full-size too.
        matrices = [each for each in inputs if rows.axes(each) == "mn" and example(each).dim() > 1]
        if len(matrices) != 1:
            break
        (node,) = matrices
    return False


def _costs_no_copy(leaf: Node, members: set[Node]) -> bool:
    """Inductor would do a gather or a transposition on its way, and store nothing."""
    base = base_of(leaf)
    is_computed = base.op != "call_function" or is_elementwise(base) or is_matmul_or_attention(producer_of(leaf))
    return is_computed or not members.issuperset(consumers(base))
