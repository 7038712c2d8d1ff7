"""Read `weight[expert_ids]` in place, where `bmm` multiplies each chosen weight by one row, as in decoding.

With more rows than experts, some weights would be read several times. The rows are then sorted for a grouped matmul.
"""

import operator
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node

from ....epilogue.spec import MATMUL_DTYPES
from ....ops.indexed_mm import indexed_mm
from ....ops.routing import counting_sort
from ....runtime.views import ALIGNED_COLUMNS
from ....toolchain.sizes import expression_of, hint_of
from ...options import Options
from ..epilogues.regions.nodes import GROUPED_MM, RESHAPES, aten, base_of, consumers, example, first_input, shape_of
from ..writer import Writer
from .choices import bound_of
from .sorting import ENDS, INVERSE, ORDER, can_count


@dataclass(frozen=True)
class Chosen:
    """A `bmm` of chosen weights. Each batch is one row, times `repeats` weights that lie side by side."""

    bmm: Node
    rows: Node
    table: Node  # [groups, N, K] if `transposed`, and otherwise [groups, K, N]
    index: Node
    transposed: bool
    repeats: int


def chosen_weights(graph: Graph, options: Options) -> list[Chosen]:
    bmms = graph.find_nodes(op="call_function", target=aten.bmm.default)
    served = (each for each in bmms if options.runs_kernels_on(example(each).device))
    return [found for bmm in served if (found := _chosen(bmm, 0) or _chosen(bmm, 1))]


def multiply_in_place(graph: Graph, options: Options) -> None:
    """Leaves calls of `indexed_mm`. Matmuls with one index share its nodes, as the two of a gate must."""
    made: dict[tuple[Any, ...], Node] = {}
    for chosen in chosen_weights(graph, options):
        with graph.inserting_before(chosen.bmm):
            product = _Product(chosen, made).write(options)
            shape = [size if isinstance(size, int) else -1 for size in example(chosen.bmm).shape]
            chosen.bmm.replace_all_uses_with(Writer(chosen.bmm)(aten.reshape.default, product, shape))
    if made:
        graph.eliminate_dead_code()


def _chosen(bmm: Node, side: int) -> Chosen | None:
    """If the operand on that side is the weights. The strides of its view say how it cuts them."""
    operands: Any = bmm.args
    weights, rows, gather = operands[side], operands[1 - side], base_of(operands[side])
    if gather.target is not aten.index.Tensor or len(gather.args[1]) != 1 or list(consumers(gather)) != [bmm]:  # type: ignore[arg-type]
        return None
    table, index = gather.all_input_nodes
    if example(table).dim() != 3 or example(table).dtype not in MATMUL_DTYPES or shape_of(bmm)[2 - side] != 1:
        return None
    _, height, width = sizes = shape_of(table)
    is_plain = example(index).dtype in (torch.int32, torch.int64) and example(gather).is_contiguous()
    if not is_plain or not all(size.is_Integer and size > 1 for size in sizes) or 0 in shape_of(bmm):
        return None
    view = example(weights) if side == 0 else example(weights).mT  # as [batch, N, K]
    (batches, columns, depth), (step, *strides) = (
        list(map(expression_of, each)) for each in (view.shape, view.stride())
    )
    transposed = (depth, strides) == (width, [width, 1])
    repeats = columns / height if transposed else sympy.Integer(1)
    is_whole = transposed or (depth, columns, strides) == (height, width, [1, width])
    takes_all = sympy.expand(batches * repeats - expression_of(example(index).numel())) == 0
    if is_whole and takes_all and repeats.is_Integer and (batches == 1 or step == columns * depth):
        return Chosen(bmm, rows, table, index, transposed, int(repeats))
    return None


class _Product:
    def __init__(self, chosen: Chosen, made: dict[tuple[Any, ...], Node]) -> None:
        self.chosen, self.made, self.writer = chosen, made, Writer(chosen.bmm)
        self.groups = int(shape_of(chosen.table)[0])

    def write(self, options: Options) -> Node:
        chosen, write = self.chosen, self.writer
        table = write(aten.permute.default, chosen.table, [0, 2, 1]) if chosen.transposed else chosen.table
        rows, index = self._rows(int(shape_of(table)[1])), self._index()
        is_shared = hint_of(example(index).shape[0]) > self.groups
        if not (is_shared and _suits_grouped_mm(chosen.table) and can_count(index, self.groups, options)):
            return write(indexed_mm, rows, table, index)
        sort = self._once(counting_sort, index, self.groups)
        order, inverse, ends = (self._once(operator.getitem, sort, each) for each in (ORDER, INVERSE, ENDS))
        product = write(GROUPED_MM, self._once(aten.index.Tensor, rows, [order]), table, ends)
        return write(aten.index.Tensor, product, [inverse])

    def _rows(self, depth: int) -> Node:
        """A row for each index. One token that is repeated needs no copy."""
        rows, once, count = self.chosen.rows, self._once, example(self.chosen.index).numel()
        if (token := _repeated_token(rows, depth)) and isinstance(count, int):
            return once(aten.expand.default, once(aten.reshape.default, token, [1, depth]), [count, depth])
        if (repeats := self.chosen.repeats) > 1:
            column = once(aten.reshape.default, _unreshaped(rows), [-1, 1, depth])
            rows = once(aten.clone.default, once(aten.expand.default, column, [-1, repeats, -1]))
        return once(aten.reshape.default, _unreshaped(rows), [-1, depth])

    def _index(self) -> Node:
        """In range. Indexing wraps what is negative and asserts the bounds, as the gather itself would have."""
        index = self.chosen.index
        index = index if example(index).dim() == 1 else self._once(aten.reshape.default, index, [-1])
        if (bound := bound_of(index)) and bound <= self.groups:
            return index
        if (key := (index, self.groups)) not in self.made:
            numbers = self.writer.row_numbers(self.chosen.table, torch.int32)
            self.made[key] = self.writer(aten.index.Tensor, numbers, [index])
        return self.made[key]

    def _once(self, target: Any, *args: Any) -> Node:
        if (key := (target, str(args))) not in self.made:
            self.made[key] = self.writer(target, *args)
        return self.made[key]


def _unreshaped(node: Node) -> Node:
    """The earliest node with the same elements in the same order."""
    while node.target in (*RESHAPES, aten.expand.default, aten.permute.default):
        if node.target not in RESHAPES and not all(example(each).is_contiguous() for each in (node, first_input(node))):
            break
        node = first_input(node)
    return node


def _repeated_token(rows: Node, depth: int) -> Node | None:
    """The tensor of `depth` elements that each of `rows` holds, if there is one."""
    source = _unreshaped(rows)
    if source.target is aten.clone.default:
        source = first_input(source)
    if source.target is aten.expand.default and shape_of(source)[-1] == shape_of(first_input(source))[-1] == depth:
        source = _unreshaped(first_input(source))
    return source if expression_of(example(source).numel()) == depth else None


def _suits_grouped_mm(table: Node) -> bool:
    """PyTorch's own, which runs if our kernel loses its timing."""
    is_aligned = all(size % ALIGNED_COLUMNS == 0 for size in shape_of(table)[1:]) and example(table).is_contiguous()
    return is_aligned and example(table).dtype == torch.bfloat16
