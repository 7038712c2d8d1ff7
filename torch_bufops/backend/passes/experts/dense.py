"""A dense matmul of gathered rows goes to the grouped kernel, whose loader gathers, as one group."""

import contextlib
from collections.abc import Iterator

import torch
from torch.fx import Graph, Node

from ....kernels.hopper import BAND_ROWS
from ....runtime.views import ALIGNED_COLUMNS
from ....toolchain.sizes import depends_on_data, hint_of
from ...options import Options
from ..epilogues.regions.nodes import (
    GROUPED_MM,
    MATMULS,
    aten,
    base_of,
    bytes_of,
    example,
    inductor_fuses,
    is_view,
    matmul_operands,
    matmul_sizes,
    reachable,
)
from ..writer import Writer
from .rows import dense_gather_axis, gather_at, ragged_operands, rows_in

SMALLEST_GATHER = 2**22  # bytes. Copying fewer takes no longer than the grouped kernel's two small launches.


def gathering_matmuls(graph: Graph, options: Options) -> list[Node]:
    """The dense matmuls that could save the copy of a gather, by doing it themselves."""
    dense = (node for node in graph.nodes if node.target in (aten.mm.default, aten.addmm.default) and not node.kwargs)
    return [each for each in dense if dense_gather_axis(each) and _suits(each, options)]


@contextlib.contextmanager
def as_one_group(graph: Graph, options: Options) -> Iterator[None]:
    """Inside, they are grouped matmuls. Afterwards, those that no kernel took are dense again."""
    ends: dict[object, Node] = {}
    grouped = [_regroup(matmul, ends) for matmul in gathering_matmuls(graph, options)]
    yield
    for matmul in (node for node in grouped if node.users):
        with graph.inserting_before(matmul):
            write = Writer(matmul)
            a, b, _ = matmul_operands(matmul)
            if example(b).dim() == 3:
                matmul.replace_all_uses_with(write(aten.mm.default, a, write(aten.squeeze.dim, b, 0)))
            else:
                matmul.replace_all_uses_with(write(aten.unsqueeze.default, write(aten.mm.default, a, b), 0))
    if grouped:
        graph.eliminate_dead_code()


def _suits(matmul: Node, options: Options) -> bool:
    result, sizes = example(matmul), matmul_sizes(matmul)
    if result.dtype != torch.bfloat16 or not options.runs_kernels_on(result.device):
        return False
    fixed = sizes[1:] if dense_gather_axis(matmul) == "m" else sizes[:2]
    if not all(size.is_Integer and size % ALIGNED_COLUMNS == 0 for size in fixed):
        return False  # the grouped matmul would pad its result
    if not depends_on_data(sizes[0]) and hint_of(sizes[0]) <= BAND_ROWS and dense_gather_axis(matmul) == "m":
        return False
    return any(_saves_a_copy(each, options) for each in filter(None, ragged_operands(matmul)))


def _saves_a_copy(operand: Node, options: Options) -> bool:
    rows = rows_in(operand, scaled=False)
    if not (gather := gather_at(rows.source)) or not (options.force or bytes_of(operand) >= SMALLEST_GATHER):
        return False

    def passes_on(node: Node) -> bool:
        return is_view(node) or node in rows.chain

    readers = (node for node in reachable(rows.source, passes_on) if not passes_on(node))
    # Inductor would compute, or cast, only the rows that are picked.
    is_ready = not inductor_fuses(base_of(gather[0])) and example(gather[0]).dtype == example(operand).dtype
    return all(each.target in MATMULS for each in readers) and (is_ready or bytes_of(gather[0]) <= bytes_of(operand))


def _regroup(matmul: Node, ends: dict[object, Node]) -> Node:
    (a, b, addend), write, axis = matmul_operands(matmul), Writer(matmul), dense_gather_axis(matmul)
    with matmul.graph.inserting_before(matmul):
        ragged, placement = a if axis == "m" else b, {"dtype": torch.int32, "device": example(a).device}
        if (count := str(example(ragged).shape[0])) not in ends:
            ends[count] = write(aten.full.default, [1], write.length(ragged), **placement)
        b = write(aten.unsqueeze.default, b, 0) if axis == "m" else b
        # The node is not traced, since PyTorch's operator refuses strides that our kernel and `mm` accept.
        grouped = write(aten.mm.default, *matmul_operands(matmul)[:2])
        grouped.target, grouped.args = GROUPED_MM, (a, b, ends[count])
        if axis == "k":
            with example(a).fake_mode:  # type: ignore[attr-defined]
                grouped.meta["val"] = example(grouped).unsqueeze(0)
        result = grouped if axis == "m" else write(aten.squeeze.dim, grouped, 0)
        matmul.replace_all_uses_with(write(aten.add.Tensor, result, addend) if addend else result)
    matmul.graph.erase_node(matmul)
    return grouped
