"""`bufops::scaled_gemm`: activation((a * scale_a) @ (b * scale_b) + bias) + residual, for FP8 operands."""

from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch

from ..epilogue.builder import Builder
from ..epilogue.fp8 import BLOCK, INTERVALS, LINE, SCALE_BLOCK, STRIP, Fp8, full_interval, spread
from ..epilogue.spec import Operand
from ..runtime.native import operators
from ..runtime.tuning import Policy
from ..runtime.views import ceil_div
from ..toolchain.autograd import Derivative, redispatch
from .activations import ACTIVATIONS
from .fused import describe, fused_gemm
from .gemm import build_finish, finish_product
from .products import Product, policy, runs_kernels
from .registration import register
from .sharding import choose, on_shards, product_splits

Tensor = torch.Tensor
scaled_gemm = operators.scaled_gemm.default


def _read_scales(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, out_dtype: torch.dtype) -> tuple[Any, ...]:
    """What the scales' shapes say, and the two scales as matrices that suit it."""
    scale_a, scale_b = (each if each.dim() == 2 else each.reshape(1, 1) for each in (scale_a, scale_b))
    sides, depth = ((len(a), scale_a), (b.shape[1], scale_b.T)), len(b)
    if all(scale.shape in ((1, 1), (lines, 1)) for lines, scale in sides):
        return Fp8(b.dtype, full_interval(out_dtype), LINE, LINE), scale_a, scale_b
    most = max(scale.shape[1] for _, scale in sides)
    fitting = (each for each in INTERVALS if most == ceil_div(depth, each))
    interval = next(fitting, full_interval(out_dtype))
    kinds, matrices, count = [], [], ceil_div(depth, interval)
    for lines, scale in sides:
        kinds.append(STRIP if len(scale) == lines else BLOCK)
        if scale.shape[1] not in (1, count):  # it has one for each 256 of K, and the other for each 128
            scale = scale.repeat_interleave(2, 1)[:, :count]
        matrices.append(scale.expand(lines if kinds[-1] == STRIP else ceil_div(lines, SCALE_BLOCK), count))
    return Fp8(b.dtype, interval, *kinds), matrices[0], matrices[1].T


def _product_through_aten(a: Tensor, b: Tensor, fp8: Fp8, scale_a: Tensor, scale_b: Tensor) -> Tensor:
    if not fp8.has_blocks:
        return a.float() @ b.float() * scale_a * scale_b
    rows, columns = (torch.arange(size, device=a.device) for size in (len(a), b.shape[1]))
    left = a.float() * spread(scale_a, fp8.a_scales, fp8.interval, rows, len(b))
    return left @ (b.float() * spread(scale_b.T, fp8.b_scales, fp8.interval, columns, len(b)).T)


def _run(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str = "none",
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    out_dtype = out_dtype or torch.bfloat16
    fp8, *scales = _read_scales(a, b, scale_a, scale_b, out_dtype)
    if not (runs_kernels("scaled_gemm", a) and a.numel() and b.numel()):
        return finish_product(_product_through_aten(a, b, fp8, *scales), bias, residual, activation, 1, out_dtype)[0]
    factors, block_scales = ([], scales) if fp8.has_blocks else (scales, [])
    product = Product(a, b, *factors, bias, residual)
    form = a.dtype, fp8, tuple(product.addends), activation, out_dtype, policy()
    return fused_gemm([*product.operands, *block_scales], *_describe(*form))[0]


@lru_cache(maxsize=1024)
def _describe(
    dtype: torch.dtype,
    fp8: Fp8,
    inputs: tuple[Operand | None, ...],
    activation: str,
    out_dtype: torch.dtype,
    policy: Policy,
) -> tuple[Any, ...]:
    build, (*factors, bias, residual) = Builder(), inputs
    product = build.accumulator()
    for factor in filter(None, factors):
        product = build("mul", product, build.input(factor.dtype, factor.axes))
    name, result, _ = build_finish(build, product, bias, residual, activation)
    return describe([build.finish(f"scaled_{name}", dtype, [(out_dtype, "mn", [result])], fp8=fp8)], policy)


class _ScaledGemm(Derivative):
    @staticmethod
    def forward(ctx: Any, options: Any, *tensors: Any) -> Tensor:
        ctx.activation = options.get("activation", "none")
        ctx.shapes = [None if each is None else each.shape for each in tensors[4:]]
        if ctx.activation != "none" and ctx.needs_input_grad[5]:
            ctx.save_for_backward(*tensors[:5])
        return redispatch(scaled_gemm, *tensors, **options)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        *of_product, wants_bias, wants_residual = ctx.needs_input_grad
        if any(of_product):
            raise RuntimeError(
                "bufops.scaled_gemm has no gradient for FP8 operands or their scales; "
                "detach them, or call it from an autograd.Function that defines one"
            )
        of_residual = gradient.sum_to_size(ctx.shapes[1]) if wants_residual else None
        if wants_bias and ctx.activation != "none":
            before = scaled_gemm(*ctx.saved_tensors, out_dtype=gradient.dtype)
            gradient = ACTIVATIONS[ctx.activation].backward(gradient, before)
        return *[None] * len(of_product), gradient.sum_to_size(ctx.shapes[0]) if wants_bias else None, of_residual


def _differentiate(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Any = None, residual: Any = None, **options: Any
) -> Tensor:
    return _ScaledGemm.apply(options, a, b, scale_a, scale_b, bias, residual)


def _sharded(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, *addends: Any, **options: Any) -> Tensor:
    """Rows or columns are shared out where each has its own scale or all have one, so that no block is cut."""
    tensors, splits = (a, b, scale_a, scale_b, *addends), []
    for axis, (split, scale) in enumerate(zip(product_splits(a, b, *addends), (scale_a, scale_b), strict=True)):
        count = scale.shape[axis] if scale.dim() == 2 else 1
        if count in (1, tensors[axis].shape[axis]):
            cuts = [axis if side == axis and count > 1 else None for side in range(2)]
            splits.append(replace(split, axes=(*split.axes[:2], *cuts, *split.axes[2:])))
    return on_shards(scaled_gemm, tensors, choose("scaled_gemm", tensors, splits), **options)


register(
    "scaled_gemm",
    operators._check_scaled_gemm.default,
    _run,
    differentiate=_differentiate,
    batched=lambda op, batch, **options: batch.one_by_one(op, **options),
    sharded=_sharded,
    autocast=lambda dtype, *tensors, **options: (tensors, options),
)
