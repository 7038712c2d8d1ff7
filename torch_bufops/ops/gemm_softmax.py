"""`bufops::gemm_softmax`: softmax(scale * (a @ b) + bias) over each row, or its logarithm."""

from functools import lru_cache, partial
from typing import Any

import torch

from ..epilogue.builder import Builder
from ..epilogue.spec import SPANS, Operand, Spec, span_for
from ..runtime.native import operators
from ..runtime.tuning import TooLarge
from ..toolchain.autograd import Derivative, redispatch
from ..toolchain.torch_private import reshaped
from .batching import batched_product
from .fused import describe, fused_gemm, run_epilogue
from .gemm import product_gradients, save_product
from .products import Product, policy, runs_kernels
from .registration import register
from .sharding import choose, on_shards, product_splits

Tensor = torch.Tensor
aten = torch.ops.aten
gemm_softmax = operators.gemm_softmax.default


def through_aten(a: Tensor, b: Tensor, bias: Tensor | None = None, *, scale: float = 1.0, log: bool = False) -> Tensor:
    scores = a @ b if scale == 1 else (a @ b) * scale
    return (torch.log_softmax if log else torch.softmax)(scores if bias is None else scores + bias, -1)


def _run(a: Tensor, b: Tensor, bias: Tensor | None = None, *, scale: float = 1.0, log: bool = False) -> Tensor:
    if not runs_kernels("gemm_softmax", a) or not (a.numel() and b.numel()):
        return through_aten(a, b, bias, scale=scale, log=log)
    product = Product(a, b, bias)
    spec_for = partial(_scores_spec, a.dtype, product.batch, product.addends[0], scale, log)
    try:
        result, *statistics = fused_gemm(product.operands, *describe([spec_for(span_for(b.shape[-1]))], policy()))
    except TooLarge:  # a whole row and a misaligned bias can be more than the registers hold
        result, *statistics = fused_gemm(product.operands, *describe([spec_for(None)], policy()))
    if statistics:
        tops, sums = statistics
        below = tops - tops.amax(-2, keepdim=True)
        corrections = below - (sums * below.exp()).sum(-2, keepdim=True).log()
        per_column = (
            (corrections if log else corrections.exp()).mT.unsqueeze(-1).expand(*result.shape[:-1], -1, min(SPANS))
        )
        run_epilogue(_correcting_spec(a.dtype, product.batch, log), policy(), result, per_column, result)
    return reshaped(result, product.shape)


@lru_cache(maxsize=1024)
def _scores_spec(
    dtype: torch.dtype, batch: str, bias: Operand | None, scale: float, log: bool, span: int | None
) -> Spec:
    """The whole softmax if `span` holds a row; otherwise that of each group of columns, not yet normalized."""
    build, name = Builder(), "gemm_log_softmax" if log else "gemm_softmax"
    scores = build.scaled(build.accumulator(), scale)
    scores = build("add", scores, build.input(bias.dtype, bias.axes)) if bias else scores
    if span is None:
        # Measured from their group's maximum, the scores that matter most lose least to rounding.
        stored = build.below_maximum(scores) if log else build("exp", build.below_maximum(scores))
        statistics = [(torch.float32, batch + "gm", [each]) for each in build.exponential_sum(scores)]
        return build.finish(f"{name}_statistics", dtype, [(dtype, batch + "mn", [stored]), *statistics])
    shifted = build("sub", scores, build.reduce("row_max", scores))
    total = build.reduce("row_sum", powers := build("exp", shifted))
    result = build("sub", shifted, build("log", total)) if log else build("div", powers, total)
    return build.finish(name, dtype, [(dtype, batch + "mn", [result])], span=span)


@lru_cache
def _correcting_spec(dtype: torch.dtype, batch: str, log: bool) -> Spec:
    build = Builder()
    result = build("add" if log else "mul", build.input(dtype, batch + "mn"), build.input(torch.float32, batch + "mnn"))
    return build.finish("log_softmax" if log else "softmax", dtype, [(dtype, batch + "mn", [result])])


class _GemmSoftmax(Derivative):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, bias: Tensor | None, scale: float, log: bool) -> Tensor:
        result = redispatch(gemm_softmax, a, b, bias, scale=scale, log=log)
        save_product(ctx, a, b, bias, result)
        ctx.scale, ctx.log = scale, log
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        a, b, result = ctx.saved_tensors
        through = aten._log_softmax_backward_data if ctx.log else aten._softmax_backward_data
        return *product_gradients(ctx, a, b, through(gradient, result, -1, result.dtype), ctx.scale), None, None


def _differentiate(a: Tensor, b: Tensor, bias: Any = None, *, scale: float = 1.0, log: bool = False) -> Tensor:
    return _GemmSoftmax.apply(a, b, bias, scale, log)


def _sharded(*tensors: Any, **options: Any) -> Tensor:
    whole_rows = product_splits(*tensors)[:-1]
    return on_shards(gemm_softmax, tensors, choose("gemm_softmax", tensors, whole_rows), **options)


register(
    "gemm_softmax",
    operators._check_gemm_softmax.default,
    _run,
    differentiate=_differentiate,
    batched=batched_product,
    sharded=_sharded,
)
