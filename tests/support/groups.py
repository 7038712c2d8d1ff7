"""Grouped products by their definition, and the specs and tensors that the kernels take."""

import itertools
from dataclasses import replace
from functools import partial

import torch

from torch_bufops.epilogue.builder import Builder
from torch_bufops.ops.indexed_mm import by_copying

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
    return torch.searchsorted(offsets, torch.arange(rows), right=True).clamp(max=len(offsets) - 1)


def rows_of(table, index):
    return torch.where(index[:, None] < 0, 0, table[index])


def grouped_mm(a, b, offs):
    """PyTorch's, and in float64 its definition."""
    return grouped_product(a, b, offs) if a.dtype == torch.float64 else torch.nn.functional.grouped_mm(a, b, offs=offs)


def as_dense(spec, operands):
    """A spec, its operands and inputs with every gather done, and the function that multiplies them."""
    if not spec.ragged:
        return spec, operands, torch.matmul
    operands, (offsets, *tables) = list(operands[: spec.offsets_position]), operands[spec.offsets_position :]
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
