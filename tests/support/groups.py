"""Grouped products by their definition, and the specs and tensors that the kernels take."""

import itertools
from dataclasses import replace
from functools import partial

import torch

from torch_bufops.epilogue.builder import Builder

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


def rows_of(table, index):
    return torch.where(index[:, None] < 0, 0, table[index])


def grouped_mm(a, b, offs):
    """PyTorch's, and in float64 its definition."""
    return grouped_product(a, b, offs) if a.dtype == torch.float64 else torch.nn.functional.grouped_mm(a, b, offs=offs)


def as_dense(spec, operands):
    """A spec's operands and inputs with every gather done, and the function that multiplies them."""
    if not spec.ragged:
        return operands, torch.matmul
    operands, (offsets, *tables) = list(operands[: spec.offsets_position]), operands[spec.offsets_position :]
    for position, table in zip(spec.gathered, tables, strict=True):
        index = operands[position]
        is_transposed = index.dim() == 3
        operands[position] = (
            rows_of(table, index[0, 0]).T.expand_as(index) if is_transposed else rows_of(table, index[:, 0])
        )
    multiply = partial(grouped_product, offsets=offsets)
    return operands, multiply if spec.ragged == "m" else lambda a, b: multiply(a[0], b)


def spec_of(ragged, program=lambda build: [build.accumulator()], gathered=(), **segments):
    build = Builder()
    outputs = [(BF16, "mn" if ragged == "m" else "bmn", [value]) for value in program(build)]
    return replace(build.finish("test", BF16, outputs, **segments), ragged=ragged, gathered=gathered)
