"""Grouped products by their definition, and the specs and tensors that the kernels take."""

import itertools
from dataclasses import replace
from functools import partial

import pytest
import torch

from torch_bufops.epilogue.builder import Builder
from torch_bufops.epilogue.fp8 import FP8_DTYPES
from torch_bufops.kernels.grouped.plan import configure, grouped_plan
from torch_bufops.kernels.grouped.problem import GroupedProblem
from torch_bufops.ops.indexed_mm import by_copying
from torch_bufops.runtime.launch import new_route
from torch_bufops.runtime.views import View

BF16 = torch.bfloat16


def offsets_of(sizes, device="cpu"):
    return torch.tensor(sizes).cumsum(0).to(device, torch.int32)


def spans(offsets):
    return [slice(*span) for span in itertools.pairwise([0, *offsets.tolist()])]


def grouped_product(a, b, offsets):
    """In any dtype, and differentiable. Rows past the last offset are zeros."""
    if b.dim() == 2:
        return torch.stack([a[:, span] @ b[span] for span in spans(offsets)])
    rest = a.new_zeros(len(a) - int(offsets[-1]), b.shape[-1])
    return torch.cat([*(a[span] @ each for span, each in zip(spans(offsets), b, strict=True)), rest])


def groups_of_rows(offsets, rows):
    return torch.searchsorted(offsets, torch.arange(rows, device=offsets.device), right=True).clamp(
        max=len(offsets) - 1
    )


def rows_of(table, index):
    return torch.where(index[:, None] < 0, 0, table[index])


def grouped_mm(a, b, offs):
    """PyTorch's, and in float64 its definition."""
    return grouped_product(a, b, offs) if a.dtype == torch.float64 else torch.nn.functional.grouped_mm(a, b, offs=offs)


def as_dense(spec, operands):
    """A spec, its operands and inputs with every gather done, and the function that multiplies them."""
    if not spec.ragged:
        return spec, operands, torch.matmul
    operands = [each.float() if each.dtype in FP8_DTYPES else each for each in operands]
    operands, (offsets, *tables) = operands[: spec.offsets_position], operands[spec.offsets_position :]
    for position, table in zip(spec.gathered, tables, strict=True):
        index = operands[position]
        is_transposed = index.dim() == 3
        operands[position] = (
            rows_of(table, index[0, 0]).T.expand_as(index) if is_transposed else rows_of(table, index[:, 0])
        )
    inputs = list(spec.inputs)
    for number, kind in enumerate(inputs):
        if spec.ragged != "k" and kind.axes == "bn":
            groups = offsets if spec.ragged == "i" else groups_of_rows(offsets, len(operands[0]))
            operands[spec.first_input + number] = operands[spec.first_input + number][groups]
            inputs[number] = replace(kind, axes="mn")
    spec, multiply = replace(spec, inputs=tuple(inputs)), partial(grouped_product, offsets=offsets)
    if spec.ragged == "i":
        return spec, operands, partial(by_copying, index=offsets)
    return spec, operands, multiply if spec.ragged == "m" else lambda a, b: multiply(a[0], b)


def spec_of(ragged, program=lambda build: [build.accumulator()], gathered=(), **segments):
    build = Builder()
    outputs = [(BF16, "bmn" if ragged == "k" else "mn", [value]) for value in program(build)]
    return replace(build.finish("test", BF16, outputs, **segments), ragged=ragged, gathered=gathered)


def run_grouped(spec, inputs, device, tiling, gathers=True):
    """The plan, and the outputs that it wrote over NaN. Each has a row of NaN before and after it, which must stay."""
    shapes = [spec.shape_of(each, inputs[0].shape, inputs[spec.k_segments].shape[-1]) for each in spec.outputs]
    frames = [torch.full((size + 2, *rest), torch.nan, dtype=BF16, device=device) for size, *rest in shapes]
    tensors = [*(_moved(each, device) for each in inputs), *(frame[1:-1] for frame in frames)]
    problem = GroupedProblem(spec, tuple(View.of(*pair) for pair in enumerate(tensors)), tensors[0].device)
    if (config := configure(problem, tiling, gathers)) is None:
        pytest.skip("the tiling is not offered for this problem")
    plan = grouped_plan(problem, config)
    plan.run(new_route(), tensors)
    assert all(frame[[0, -1]].isnan().all() for frame in frames)
    assert "serialized" not in plan.launches[-1].binary.assembler_log
    return (problem, plan), [frame[1:-1].cpu() for frame in frames]


def _moved(tensor, device):
    """With its strides, broadcasts included."""
    whole = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())
    return whole.to(device).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
