"""What the GEMM's trials do otherwise for FP8: the scratch values, the reference's scales, and the unfused matmul."""

from collections.abc import Callable
from functools import cache, partial

import torch
import torch.nn.functional as F

from ...epilogue.fp8 import BLOCK, LINE, RECIPES, SCALE_BLOCK, STRIP, Fp8, lines_per_scale, spread
from ...runtime.plan import Tensors
from ...runtime.timing import Call
from ...runtime.views import View, round_up
from ..gemm.problem import Problem

Tensor = torch.Tensor

LIBRARY_MULTIPLE = 16  # of N and K, for PyTorch's FP8 matmuls


def fill(flat: Tensor, magnitude: float, exact: bool, generator: torch.Generator) -> None:
    """Exact values have two bits, so even fast accumulation loses nothing.

    Scales, which are fp32, stay near 1. A negative one would flip the sign of a zero, which shows in packed outputs.
    """
    values = torch.empty_like(flat, dtype=torch.bfloat16)
    values = values.random_(-2, 2, generator=generator).add_(0.5) if exact else values.normal_(generator=generator)
    flat.copy_(values.mul_(magnitude) if flat.itemsize == 1 else values.abs_())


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
    if a.dim() == 3:
        return partial(grouped_library_matmul(fp8), a, with_padded_columns(b), None)
    depth = SCALE_BLOCK if fp8.has_blocks else LIBRARY_MULTIPLE
    a = _padded(a, lines_per_scale(fp8.a_scales), depth)
    weight = _padded(b.T, max(LIBRARY_MULTIPLE, lines_per_scale(fp8.b_scales)), depth)
    of_a, of_weight = _unit_scales(fp8.a_scales, a), _unit_scales(fp8.b_scales, weight)
    if fp8.has_blocks:
        return partial(F.scaled_mm, a, weight.T, of_a, RECIPES[fp8.a_scales], of_weight, RECIPES[fp8.b_scales])
    options = {"out_dtype": torch.bfloat16, "use_fast_accum": not fp8.interval}
    return partial(torch.ops.aten._scaled_mm, a, weight.T, of_a, of_weight.t(), **options)


def grouped_library_matmul(fp8: Fp8) -> Callable[[Tensor, Tensor, Tensor | None], Tensor]:
    """PyTorch's, with scales of 1 that its first call makes."""
    ones = cache(lambda shape, device: torch.ones(shape, dtype=torch.float32, device=device))

    def multiply(a: Tensor, b: Tensor, offsets: Tensor | None) -> Tensor:
        repeats = len(offsets) if offsets is not None and b.dim() == 2 else 1
        scales = (ones((*each.shape[:-2], repeats * each.shape[-2]), a.device) for each in (a, b.mT))
        return torch.ops.aten._scaled_grouped_mm(a, b, *scales, offsets, use_fast_accum=not fp8.interval)

    return multiply


def with_padded_columns(b: Tensor) -> Tensor:
    return _padded(b.mT, LIBRARY_MULTIPLE, 1).mT


def _padded(operand: Tensor, *multiples: int) -> Tensor:
    """Half of a packed gate, for one, can have sizes that PyTorch refuses."""
    rows, columns = (-size % multiple for size, multiple in zip(operand.shape[-2:], multiples, strict=True))
    return F.pad(operand.view(torch.uint8), (0, columns, 0, rows)).view(operand.dtype) if rows or columns else operand


def _unit_scales(kind: str, operand: Tensor) -> Tensor:
    """In the layouts that PyTorch asks for. `operand` has K along its last axis."""
    ones, (lines, depth) = partial(operand.new_ones, dtype=torch.float32), operand.shape
    if kind == STRIP:
        return ones(depth // SCALE_BLOCK, lines).T
    if kind == BLOCK:
        return ones(lines // SCALE_BLOCK, round_up(depth // SCALE_BLOCK, 4)).T
    return ones(lines, 1) if kind == LINE else ones(())
