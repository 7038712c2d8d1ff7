"""FP8 operands with scales, and their product by its definition."""

import contextlib
from unittest import mock

import torch

from torch_bufops.epilogue.fp8 import spread
from torch_bufops.kernels.fp8.cast_templates import TILE
from torch_bufops.kernels.fp8.recipe import GROUP_UNIT, quantized, quantized_groups, scaled_cast, transposed_and_padded
from torch_bufops.ops.fp8_casts import cast_both_ways, quantize_groups, quantize_rows, tile_maxima
from torch_bufops.toolchain.sizes import as_meta

from .groups import grouped_product, groups_of_rows

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def operand(lines, depth, dtype=E4M3):
    """With K along the last axis."""
    return (torch.randn(lines, depth) * 16).to(dtype)


def scales(*shape):
    """They differ enough for a wrong one to show, and bring the product of a few hundred terms to about 1."""
    return 2 ** (3 * torch.rand(shape) - 7.5)


def dequantized(matrix, scale, lines_per_scale, depth_per_scale):
    """In float64. Both tensors have K along the last axis."""
    scale = scale.double().repeat_interleave(lines_per_scale, 0).repeat_interleave(depth_per_scale, 1)
    return matrix.double() * scale[: matrix.shape[0], : matrix.shape[1]]


def scaled_grouped_product(a, b, of_a, of_b, offsets=None):
    """In float64, from the arguments of `torch._scaled_grouped_mm`. Rows past the last offset are zeros."""
    a, b = a.double(), b.double()
    if offsets is None:
        return a @ b * of_a[:, :, None] * of_b[:, None]
    if b.dim() == 2:
        return grouped_product(a, b, offsets) * of_a.view(len(offsets), -1, 1) * of_b.view(len(offsets), 1, -1)
    return grouped_product(a, b, offsets) * of_a[:, None] * of_b[groups_of_rows(offsets, len(a))]


@contextlib.contextmanager
def scaled_grouped_mm_on_the_cpu():
    """Inside, PyTorch's operator has a kernel there, which refuses what Hopper's does. Yields its mock."""

    def checked(a, b, of_a, of_b, offsets=None, *rest, **options):
        tensors = (each if each is None else as_meta(each) for each in (a, b, of_a, of_b, offsets))
        torch._scaled_grouped_mm(*tensors, *rest, **options)
        assert not any(size % 16 for size in b.shape[-2:]) and (b.dim() == 3 or not (offsets % 16).any())
        result = scaled_grouped_product(a, b, of_a, of_b, offsets).bfloat16()
        if a.dim() < b.dim():
            result[int(offsets[-1]) :] = torch.nan
        return result

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_scaled_grouped_mm", kernel := mock.Mock(wraps=checked), "CPU")
        yield kernel


def rounded_by_rows(matrix):
    """The option's recipe, written apart from the product's: each row's largest magnitude becomes 448."""
    scale = (matrix.float().abs().amax(-1, keepdim=True).clamp(min=1e-30) / 448).bfloat16().float()
    return (matrix.float() * (1 / scale)).to(E4M3).double() * scale


def distance(got, wanted):
    return float((got.detach().double() - wanted.detach()).norm() / wanted.detach().norm())


def block_scaled(spec, operands):
    """A spec's operands and inputs, with its block scales multiplied in."""
    if not spec.block_scale_positions:
        return operands
    (a, *weights), (of_a, *of_weights) = operands[: spec.first_input], operands[spec.offsets_position :]

    def scaled(matrix, scale, kind):
        return matrix.float() * spread(scale, kind, spec.fp8.interval, torch.arange(len(matrix)), matrix.shape[1])

    weights = [scaled(b.T, scale.T, spec.fp8.b_scales).T for b, scale in zip(weights, of_weights, strict=True)]
    return [scaled(a, of_a, spec.fp8.a_scales), *weights, *operands[spec.first_input : spec.offsets_position]]


def _tile_maxima(matrix):
    return [torch.stack([part.amax(axis) for part in matrix.abs().float().split(TILE, axis)]) for axis in (1, 0)]


def _cast_both_ways(matrix, column_factors, row_factors, dtype):
    straight = matrix[:0].to(dtype) if row_factors is None else scaled_cast(matrix, row_factors, dtype)
    return scaled_cast(transposed_and_padded(matrix), column_factors, dtype).contiguous(), straight.contiguous()


def _quantize_groups(matrix, index, offsets):
    """The room that the groups leave holds NaN."""
    values, *rest = quantized_groups(matrix, index, offsets)
    room = (len(matrix if index is None else index) // GROUP_UNIT + len(offsets)) * GROUP_UNIT - values.shape[1]
    return torch.nn.functional.pad(values.float(), (0, room), value=torch.nan).to(E4M3), *rest


CASTS_BY_DEFINITION = {tile_maxima: _tile_maxima, cast_both_ways: _cast_both_ways, quantize_rows: quantized}
CASTS_BY_DEFINITION[quantize_groups] = _quantize_groups
