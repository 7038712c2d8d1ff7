"""Quantize the operands of the grouped matmuls that `lower_precision` has marked.

This comes late, when the passes for experts have moved the scores and named the gathers. A gathered operand is then
quantized once for each token, and the matmul's loader gathers FP8 rows.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from ....kernels.fp8.recipe import GROUP_UNIT
from ....ops.fp8_casts import quantize_groups
from ....ops.fp8_experts import fp8_offsets
from ....ops.fp8_linear import MAX_FAST_DEPTH
from ....toolchain.inductor import trace_before
from ....toolchain.origin import stream_of
from ....toolchain.sizes import hint_of
from ...options import Options
from ..epilogues.regions.nodes import (
    GROUPED_MM,
    aten,
    bytes_of,
    example,
    first_input,
    matmul_operands,
    offsets_of,
    ragged_axis,
    take_rows,
)
from ..experts.rows import replace_alike, transpose_of
from ..writer import Writer
from .quantization import by_rows, is_in_memory

Tensor = torch.Tensor


def prepare_fp8_experts(graph: Graph, options: Options) -> None:
    """In the joint graph, ahead of the passes for experts."""
    for mark in graph.find_nodes(op="call_function", target=fp8_offsets):
        mark.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE  # saved, it would reach backward as a plain input
        for matmul in (user for user in mark.users if user.target is GROUPED_MM and len(user.users) == 1):
            # The editor copies a result that is written in place, and the copy would hide that this adds a bias.
            if (copy := next(iter(matmul.users))).target is aten.clone.default:
                replace_alike(copy, matmul)
                if not copy.users:
                    graph.erase_node(copy)


def quantize_experts(graph: Graph) -> None:
    marks = graph.find_nodes(op="call_function", target=fp8_offsets)
    if not marks:
        return
    matmuls = sorted(user for mark in marks for user in mark.users if user.target is GROUPED_MM)
    for mark in marks:
        mark.replace_all_uses_with(first_input(mark))
    made: dict[tuple[Any, ...], Any] = {}
    for matmul in matmuls:
        replacement = _Replacement(matmul, made)
        with graph.inserting_before(matmul):
            new = replacement.with_ragged_rows() if ragged_axis(matmul) == "m" else replacement.with_ragged_depth()
        matmul.replace_all_uses_with(new)
    graph.eliminate_dead_code()


class _Replacement:
    """Of one matmul. Those that read one tensor share its FP8 form, through `made`, as a gate's two must."""

    def __init__(self, matmul: Node, made: dict[tuple[Any, ...], Any]) -> None:
        self._matmul, self._made, self._write = matmul, made, Writer(matmul)
        self._a, self._b, _ = matmul_operands(matmul)
        self._offsets = offsets_of(matmul)

    def with_ragged_rows(self) -> Node:
        a, of_a = self._once(self._rows, self._a)
        b, of_b = self._traced(_weights, is_in_memory(self._b), self._b)
        return self._multiply(a, b, of_a, of_b, self._offsets, fast=hint_of(example(a).shape[1]) <= MAX_FAST_DEPTH)

    def with_ragged_depth(self) -> Node:
        """A sum over tokens takes full accumulation, as in a linear layer."""
        left = transpose_of(self._a) or self._write(aten.permute.default, self._a, [1, 0])
        (a, of_a, ends), (b, of_b, _) = (self._once(self._columns, each, self._offsets) for each in (left, self._b))
        return self._multiply(a, self._write(aten.permute.default, b, [1, 0]), of_a, of_b, ends, fast=False)

    def _rows(self, matrix: Node) -> Any:
        if matrix.target is not take_rows or bytes_of(first_input(matrix)) > bytes_of(matrix):
            # Our kernel reads the rows once, so maxima from the epilogue that makes them would spare no pass.
            return self._traced(_rows, True, matrix)
        table, index = matrix.all_input_nodes[:2]
        values, scales = self._traced(_rows, is_in_memory(table), table)
        return self._write(take_rows, values, index), self._traced(_picked, scales, index)

    def _columns(self, matrix: Node, offsets: Node) -> Any:
        table, index = matrix.args[:2] if matrix.target is take_rows else (matrix, None)
        return self._traced(_columns, table, index, offsets)

    def _multiply(self, *arguments: Any, fast: bool) -> Node:
        return self._traced(partial(aten._scaled_grouped_mm.default, use_fast_accum=fast), *arguments)

    def _traced(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return trace_before(self._matmul, function, arguments)

    def _once(self, method: Callable[..., Any], *arguments: Any) -> Any:
        if (key := (method.__name__, stream_of(self._matmul), *arguments)) not in self._made:
            self._made[key] = method(*arguments)
        return self._made[key]


def _rows(is_stored: bool, matrix: Tensor) -> tuple[Tensor, Tensor]:
    values, scales = by_rows(is_stored, matrix)
    return values, scales.squeeze(1)


def _picked(scales: Tensor, index: Tensor) -> Tensor:
    return take_rows(scales[:, None], index).squeeze(1)


def _columns(table: Tensor, index: Tensor | None, offsets: Tensor) -> tuple[Tensor, ...]:
    values, scales, ends = quantize_groups(table, index, offsets)
    return values, scales.flatten(), ends


def _weights(is_stored: bool, weights: Tensor) -> tuple[Tensor, Tensor]:
    """With K innermost, and a scale for each column of each group."""
    groups, depth, columns = weights.shape
    if hint_of(weights.stride(1)) == 1:
        values, scales = _rows(is_stored, weights.mT.reshape(-1, depth))
        return values.view(groups, columns, depth).mT, scales.view(groups, columns)
    ends = torch.arange(1, groups + 1, dtype=torch.int32, device=weights.device) * depth
    values, scales, _ = quantize_groups(weights.reshape(-1, columns), None, ends)
    padded = (depth + GROUP_UNIT - 1) // GROUP_UNIT * GROUP_UNIT
    return values[:, : groups * padded].unflatten(1, (groups, padded))[..., :depth].permute(1, 2, 0), scales
