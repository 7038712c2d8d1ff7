"""The backward pass of a gate whose two inputs alternate along the columns, as gpt-oss's do.

It reads every other column of the saved input, and writes every other column of that input's gradient. TMA can do
neither. But two neighbouring bfloat16 values are one int32, and a matrix of those is an ordinary input or output of an
epilogue, which takes them apart and puts them together with shifts.
"""

from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from ...options import Options
from ...report.sites import phase_of
from ..epilogues.regions.nodes import GROUPED_MM, argument, aten, example, first_input, is_tensor, shape_of
from ..writer import Writer
from .rows import grouped_matmuls, is_zero, rows_in


def save_interleaved_whole(graph: Graph, options: Options) -> None:
    """In the joint graph. Backward would otherwise get the two slices, and not know that they are one matrix."""
    results = {shape_of(each) for each in grouped_matmuls(graph, options)}
    for cut in graph.find_nodes(op="call_function", target=aten.slice.Tensor) if results else ():
        if _parity(cut, 1) is not None and shape_of(first_input(cut)) in results:
            cut.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)


def pack_interleaved(graph: Graph, options: Options) -> None:
    if phase_of(graph) != "backward" or not grouped_matmuls(graph, options):
        return
    words: dict[Node, Node] = {}
    for cut in graph.find_nodes(op="call_function", target=aten.slice.Tensor):
        matrix = first_input(cut)
        # What forward saved starts on an even element. What the caller passes need not.
        is_saved = matrix.op == "placeholder" and not matrix.name.startswith(("primals", "tangents"))
        if is_saved and (parity := _parity(cut, 1)) is not None and example(matrix).storage_offset() == 0:
            with graph.inserting_before(cut):
                write = Writer(cut)
                if matrix not in words:
                    words[matrix] = write(aten.view.dtype, matrix, torch.int32)
                cut.replace_all_uses_with(_unpacked(write, words[matrix], parity))
    for matmul in graph.find_nodes(op="call_function", target=GROUPED_MM):
        for operand in matmul.all_input_nodes[:2]:
            _pack(first_input(operand) if operand.target is aten.permute.default else operand)
    graph.eliminate_dead_code()


def _parity(node: Node, first: int) -> int | None:
    """0 or 1, if `node` takes or fills the even or the odd columns of a matrix. Its axis is argument `first`."""
    whole = example(first_input(node))
    if whole.dim() != 2 or whole.dtype != torch.bfloat16 or not whole.is_contiguous():
        return None
    defaults = {"dim": 0, "start": 0, "end": None, "step": 1}
    axis, start, end, step = (argument(node, first + place, *pair) for place, pair in enumerate(defaults.items()))
    columns = whole.shape[1]
    if not all(isinstance(each, int | None) for each in (start, end, step, columns)) or columns % 2:
        return None
    takes_all = (axis % 2, step) == (1, 2) and (end is None or end >= columns)
    return start or 0 if takes_all and start in (None, 0, 1) else None


def _unpacked(write: Writer, words: Node, parity: int) -> Node:
    """A bfloat16 is the upper half of its float32."""
    bits = write(aten.bitwise_and.Scalar, words, -(2**16)) if parity else write(aten.__lshift__.Scalar, words, 16)
    return write.cast(write(aten.view.dtype, bits, torch.float32), torch.bfloat16)


def _pack(matrix: Node) -> None:
    """If `matrix` is the sum of two scatters into zeros, one to the even and one to the odd columns."""
    rows = rows_in(matrix, scaled=False)
    total: Any = rows.source
    if total.target is not aten.add.Tensor or total.kwargs or not all(map(is_tensor, total.args)):
        return
    scatters = [each for each in total.args if each.target is aten.slice_scatter.default and is_zero(each.args[0])]
    halves = {_parity(each, 2): each.args[1] for each in scatters if shape_of(each) == shape_of(matrix)}
    if halves.keys() != {0, 1} or example(matrix).dtype != torch.bfloat16 or not example(matrix).is_contiguous():
        return
    with matrix.graph.inserting_before(matrix):
        write = Writer(matrix)
        low, high = (write.cast(write(aten.view.dtype, halves[parity], torch.int16), torch.int32) for parity in (0, 1))
        low, high = write(aten.bitwise_and.Scalar, low, 2**16 - 1), write(aten.__lshift__.Scalar, high, 16)
        words = write.masked(write(aten.bitwise_or.Tensor, low, high), rows.masks)
        if example(words).is_contiguous():
            matrix.replace_all_uses_with(write(aten.view.dtype, words, torch.bfloat16))
