"""What the GEMM's trials do otherwise for FP8: the scratch values, the reference's scales, and the unfused matmul."""

from functools import partial

import torch
import torch.nn.functional as F

from ...epilogue.fp8 import BLOCK, LINE, SCALE_BLOCK, STRIP, TENSOR, Fp8, spread
from ...runtime.plan import Tensors
from ...runtime.timing import Call
from ...runtime.views import View, ceil_div, round_up
from ..gemm.problem import Problem

Tensor = torch.Tensor


def fill(flat: Tensor, magnitude: float, exact: bool, generator: torch.Generator) -> None:
    """Exact values have two bits, so even fast accumulation loses nothing. Scales, which are fp32, stay near 1."""
    values = torch.empty_like(flat, dtype=torch.bfloat16)
    values = values.random_(-2, 2, generator=generator).add_(0.5) if exact else values.normal_(generator=generator)
    flat.copy_(values.mul_(magnitude) if flat.itemsize == 1 else values)


def with_block_scales(
    problem: Problem, tensors: Tensors, b: View, left: Tensor, right: Tensor, rows: Tensor, columns: Tensor
) -> tuple[Tensor, Tensor]:
    """`left` and `right` hold the given `rows` of the problem's `a` and `columns` of `b`."""
    fp8, depth = problem.spec.fp8, left.shape[1]
    assert fp8, "only FP8 products have block scales"
    of_a, of_b = (problem.block_scales[index].tensor(tensors) for index in (0, 1 + problem.b.index(b)))
    return (
        left.float() * spread(of_a, fp8.a_scales, fp8.interval, rows, depth),
        right.float() * spread(of_b, fp8.b_scales, fp8.interval, columns, depth).T,
    )


def library_call(fp8: Fp8, a: Tensor, b: Tensor) -> Call:
    """PyTorch's matmul with scales of the same kind, which decides whether cuBLAS or CUTLASS runs it."""
    scale_a, recipe_a = _unit_scales(fp8.a_scales, a)
    scale_b, recipe_b = _unit_scales(fp8.b_scales, b.T)
    scale_b = scale_b.view(1, -1) if fp8.b_scales == LINE else scale_b
    return partial(F.scaled_mm, a, b, scale_a, recipe_a, scale_b, recipe_b, use_fast_accum=not fp8.interval)


def _unit_scales(kind: str, operand: Tensor) -> tuple[Tensor, F.ScalingType]:
    """In the layouts that PyTorch asks for. `operand` has K along its last axis."""
    ones, (lines, depth) = partial(operand.new_ones, dtype=torch.float32), operand.shape
    intervals = ceil_div(depth, SCALE_BLOCK)
    if kind == STRIP:
        return ones(intervals, lines).T, F.ScalingType.BlockWise1x128
    if kind == BLOCK:
        return ones(ceil_div(lines, SCALE_BLOCK), round_up(intervals, 4)).T, F.ScalingType.BlockWise128x128
    return (ones(()), F.ScalingType.TensorWise) if kind == TENSOR else (ones(lines, 1), F.ScalingType.RowWise)
