"""Read and write the moves of whole rows: gathers and scatters, however they are spelled."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from ....ops.fused import fused_gemm, kernel_arguments, specs_in
from ...options import Options
from ..epilogues.regions.nodes import (
    CONVERT,
    GROUPED_MM,
    RESHAPES,
    SCALED_GROUPED_MMS,
    argument,
    aten,
    base_of,
    example,
    first_input,
    is_tensor,
    is_view,
    matmul_operands,
    ragged_axis,
    shape_of,
)
from ..writer import Writer

_FILLS = {aten.full.default: 1, aten.full_like.default: 1, aten.scalar_tensor.default: 0}  # where each has its value


def grouped_matmuls(graph: Graph, options: Options) -> list[Node]:
    """Those with ragged rows or a ragged K, on a device that runs our kernels."""
    targets = GROUPED_MM, *SCALED_GROUPED_MMS
    found = sorted(node for target in targets for node in graph.find_nodes(op="call_function", target=target))
    return [each for each in found if ragged_axis(each) in ("m", "k") and options.runs_kernels_on(example(each).device)]


def has_experts(graph: Graph, options: Options) -> bool:
    """Whether the graph holds a grouped matmul, be it fused already or not."""
    calls = graph.find_nodes(op="call_function", target=fused_gemm)
    specs = (spec for call in calls for spec in specs_in(kernel_arguments(call.args)[0]))
    return any(spec.ragged for spec in specs) or bool(grouped_matmuls(graph, options))


def bypass_aliases(graph: Graph) -> None:
    """Autograd hands backward an alias of some of what it saves, which would hide that two nodes are one value."""
    for alias in graph.find_nodes(op="call_function", target=aten.alias.default):
        if alias.meta.get("recompute") not in (CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE):
            alias.replace_all_uses_with(first_input(alias), lambda user: not user.is_impure())


def ragged_operands(matmul: Node) -> list[Node | None]:
    """The operands that have the ragged axis, each as a matrix with that axis first. None if it is no transpose."""
    a, b, _ = matmul_operands(matmul)
    return [transpose_of(a), b] if (ragged_axis(matmul) or dense_gather_axis(matmul)) == "k" else [a]


def dense_gather_axis(matmul: Node) -> str:
    """For `mm` or `addmm`: "m" if its rows are gathered, and "k" if an operand is gathered along K."""
    a, b, _ = matmul_operands(matmul)
    axes = (("m", a), ("k", transpose_of(a)), ("k", transpose_of(a) and b))
    return next((axis for axis, operand in axes if operand and gather_at(rows_in(operand, scaled=False).source)), "")


def transpose_of(node: Node) -> Node | None:
    """The node whose last two axes `node` swaps."""
    rank = example(node).dim()
    swapped = [*range(rank - 2), rank - 1, rank - 2]
    is_swap = node.target is aten.permute.default and [axis % rank for axis in argument(node, 1, "dims")] == swapped
    return first_input(node) if is_swap else None


def is_zero(node: Any) -> bool:
    if not isinstance(node, Node):
        return node == 0
    base = base_of(node)
    return base.target in _FILLS and isinstance(value := base.args[_FILLS[base.target]], int | float) and value == 0


def per_row(node: Any, matrix: Node) -> bool:
    """Whether `node` is a column with a value for each row of `matrix`."""
    return is_tensor(node) and shape_of(node) == (shape_of(matrix)[0], 1)


def flatten_indices(graph: Graph) -> None:
    """Give a vector for its index to each gather of rows that a matmul takes as a matrix."""
    for node in list(graph.nodes):
        args: Any = node.args
        if node.target is aten.expand.default and example(args[0]).dtype == torch.int64 and args[0].op == "placeholder":
            if per_row(args[0], node) and any(user.target is aten.gather.default for user in node.users):
                with graph.inserting_before(node):  # a column that was saved for backward
                    write = Writer(node)
                    node.update_arg(0, write(aten.unsqueeze.default, write(aten.reshape.default, args[0], [-1]), 1))
        elif node.target in RESHAPES and (gather := _batched_gather(node)):
            with graph.inserting_before(node):
                write, (table, index) = Writer(node), gather
                flat = write(aten.reshape.default, index, [-1])
                replace_alike(node, write(args[0].target, table, flat if args[0].args[1] is index else [flat]))


def _batched_gather(matrix: Node) -> tuple[Node, Node] | None:
    """The table and the index, if `matrix` alone reshapes a gather by an index of several axes."""
    source = first_input(matrix)
    args: Any = source.args
    is_gather = source.target is aten.embedding.default or (source.target is aten.index.Tensor and len(args[1]) == 1)
    if not is_gather or example(matrix).dim() != 2 or len(source.users) > 1 or example(source).dim() < 3:
        return None
    table, index = source.all_input_nodes
    is_rows = shape_of(table)[1:] == shape_of(matrix)[1:] and example(index).dtype in (torch.int32, torch.int64)
    return (table, index) if is_rows else None


def gather_at(node: Node) -> tuple[Node, Node] | None:
    """The matrix and the vector of indices, if `node` is the one indexed by the other."""
    args: Any = node.args
    if node.target is aten.index.Tensor and len(args[1]) == 1:
        table, index = args[0], _integers(args[1][0])
    elif node.target is aten.index_select.default and args[1] in (0, -2):
        table, index = args[0], _integers(args[2])
    elif node.target is aten.embedding.default:
        table, index = args[0], _integers(args[1])
    elif node.target is aten.gather.default and args[1] in (0, -2) and shape_of(node)[1:] == shape_of(args[0])[1:]:
        table, index = args[0], _spread_over_columns(args[2])
    else:
        return None
    return (table, index) if index and example(table).dim() == 2 else None


@dataclass(frozen=True)
class Scatter:
    base: Node
    index: Node
    values: Node
    adds: bool


def scatter_at(node: Node) -> Scatter | None:
    """If `node` writes or adds whole rows into a vector or a matrix, one for each of a vector of indices."""
    args: Any = node.args
    if node.target is aten.index_put.default and len(args[1]) == 1:
        index, values, adds = _integers(args[1][0]), args[2], argument(node, 3, "accumulate", False)
    elif node.target is aten.index_add.default and args[1] == 0 and not node.kwargs:
        index, values, adds = _integers(args[2]), args[3], True
    elif node.target in (aten.scatter_add.default, aten.scatter.src) and args[1] == 0:
        index, values, adds = _spread_over_columns(args[2]), args[3], node.target is aten.scatter_add.default
        index = index if shape_of(args[2]) == shape_of(values) else None
    else:
        return None
    is_whole = index and shape_of(values) == (*shape_of(index), *shape_of(node)[1:])
    return Scatter(args[0], index, values, adds) if index and is_whole and example(node).dim() <= 2 else None


def _integers(index: Node | None) -> Node | None:
    is_vector = index and example(index).dim() == 1 and example(index).dtype in (torch.int32, torch.int64)
    return index if is_vector else None


def _spread_over_columns(index: Node) -> Node | None:
    """The vector that each column of `index` holds."""
    if example(index).dim() == 1:
        return index
    rows, column = shape_of(index)[0], first_input(index) if index.target is aten.expand.default else None
    is_column = column and shape_of(column) == (rows, 1) and is_view(column)
    return first_input(column) if column and is_column and shape_of(first_input(column)) == (rows,) else None


@dataclass(frozen=True)
class Rows:
    """A matrix that is `source`, with some rows zeroed and each row scaled. Casts between floats are not recorded."""

    source: Node
    masks: tuple[tuple[Node, bool], ...] = ()  # a column of bools, and the value at which a row is zeroed
    scales: tuple[Node, ...] = ()  # columns
    chain: tuple[Node, ...] = ()  # the nodes from the matrix back to `source`, without that


def rows_in(node: Node, scaled: bool = True) -> Rows:
    """Look through masks and casts of `node` and, with `scaled`, through factors."""
    rows = Rows(node)
    while example(rows.source).dim() == 2 and (inner := _one_step_back(rows, scaled)):
        if shape_of(inner.source) != shape_of(node) or not example(inner.source).is_floating_point():
            break
        rows = replace(inner, chain=(*rows.chain, rows.source))
    return rows


def _one_step_back(rows: Rows, scaled: bool) -> Rows | None:
    node = rows.source
    args: Any = node.args
    if node.target is CONVERT:  # a round trip through a type with less range or fewer bits is meant
        keeps = example(node).dtype in (torch.float32, torch.bfloat16)
        return replace(rows, source=args[0]) if keeps and example(args[0]).dtype.itemsize > 1 else None
    if node.target is aten.where.self and per_row(args[0], node):
        for zero, kept, at in ((args[1], args[2], True), (args[2], args[1], False)):
            if is_zero(zero):
                return replace(rows, source=kept, masks=(*rows.masks, (args[0], at)))
    if node.target is aten.mul.Tensor and scaled:
        for scale, matrix in (args, args[::-1]):
            if per_row(scale, node) and is_tensor(matrix):
                return replace(rows, source=matrix, scales=(*rows.scales, scale))
    return None


def replace_alike(old: Node, new: Node) -> None:
    """Only by a tensor of the same form, since later views were traced against the old strides."""
    if len({(shape_of(each), str(example(each).stride()), example(each).dtype) for each in (old, new)}) == 1:
        old.replace_all_uses_with(new)
