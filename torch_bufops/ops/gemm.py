"""`bufops::gemm`: activation(alpha * (a @ b) + bias) + residual."""

from functools import lru_cache, partial
from typing import Any

import torch

from ..epilogue.builder import Builder
from ..epilogue.spec import Operand
from ..runtime.native import operators
from ..runtime.tuning import Policy
from ..toolchain.torch_private import below_autograd
from .activations import ACTIVATIONS
from .fused import describe, fused_gemm, library
from .products import Product, policy, runs_kernels
from .registration import autocast_all, autocast_applies, register

Tensor = torch.Tensor
gemm = operators.gemm.default
gemm_with_preactivation = operators._gemm_with_preactivation.default


def through_aten(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str = "none",
    alpha: float = 1.0,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """The result and the activation's input, from PyTorch's own operators."""
    out_dtype = out_dtype or a.dtype
    product_dtype = torch.promote_types(a.dtype, out_dtype)
    before = (a.to(product_dtype) @ b.to(product_dtype)).type(torch.promote_types(product_dtype, torch.float32))
    before = before if alpha == 1 else before * alpha
    before = before if bias is None else before + bias
    result = ACTIVATIONS[activation].apply(before)
    result = result if residual is None else result + residual
    return result.to(out_dtype).contiguous(), before.to(out_dtype).contiguous()


def _run(
    keep_preactivation: bool,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str = "none",
    alpha: float = 1.0,
    out_dtype: torch.dtype | None = None,
) -> Any:
    out_dtype = out_dtype or a.dtype
    if out_dtype != torch.float64 and runs_kernels("gemm", a):
        product = Product(a, b, bias, residual)
        form = (a.dtype, product.batch, *product.addends, activation, alpha, out_dtype, keep_preactivation, policy())
        results: Any = [each.view(product.shape) for each in fused_gemm(product.operands, *_describe(*form))]
    else:
        results = through_aten(a, b, bias, residual, activation=activation, alpha=alpha, out_dtype=out_dtype)
    return tuple(results) if keep_preactivation else results[0]


@lru_cache(maxsize=1024)
def _describe(
    dtype: torch.dtype,
    batch: str,
    bias: Operand | None,
    residual: Operand | None,
    activation: str,
    alpha: float,
    out_dtype: torch.dtype,
    keep_preactivation: bool,
    policy: Policy,
) -> tuple[Any, ...]:
    build = Builder()
    before = build("mul", build.accumulator(), alpha)
    before = build("add", before, build.input(bias.dtype, bias.axes)) if bias else before
    result = ACTIVATIONS[activation].build(build, before)
    result = build("add", result, build.input(residual.dtype, residual.axes)) if residual else result
    parts = ("gemm", bias and "bias", activation != "none" and activation, residual and "residual")
    outputs = [(out_dtype, batch + "mn", [value]) for value in (result, before)[: 1 + keep_preactivation]]
    return describe(build.finish("_".join(part for part in parts if part), dtype, outputs), policy)


def save_product(ctx: Any, a: Tensor, b: Tensor, bias: Tensor | None, also: Tensor | None) -> None:
    """Keep what `product_gradients` needs, for a function whose first inputs are a, b and bias; and `also`."""
    wants_a, wants_b = ctx.needs_input_grad[:2]
    ctx.save_for_backward(a if wants_b else None, b if wants_a else None, also)
    ctx.dtype, ctx.shares_b, ctx.bias_shape = a.dtype, b.dim() == 2, None if bias is None else bias.shape


def product_gradients(ctx: Any, a: Any, b: Any, gradient: Tensor, alpha: float) -> tuple[Tensor | None, ...]:
    """Of a, b and bias, from that of `alpha * (a @ b) + bias`. They can be differentiated again."""
    wants_a, wants_b, wants_bias = ctx.needs_input_grad[:3]
    of_bias = gradient.sum_to_size(ctx.bias_shape) if wants_bias else None
    gradient = gradient.to(ctx.dtype)
    with torch.autocast(gradient.device.type, enabled=False):
        of_a = gemm(gradient, b.mT, alpha=alpha) if wants_a else None
        if wants_b and ctx.shares_b:
            a, gradient = a.flatten(0, -2), gradient.flatten(0, -2)
        return of_a, gemm(a.mT, gradient, alpha=alpha) if wants_b else None, of_bias


class _Gemm(torch.autograd.Function):
    """Returns the result and, where there is an activation, that activation's input."""

    @staticmethod
    def forward(a: Tensor, b: Tensor, bias: Tensor | None, residual: Tensor | None, options: dict[str, Any]) -> Any:
        with below_autograd():
            if options.get("activation", "none") == "none":
                return gemm(a, b, bias, residual, **options), None
            return gemm_with_preactivation(a, b, bias, residual, **options)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        a, b, bias, residual, ctx.options = inputs
        save_product(ctx, a, b, bias, output[1])
        ctx.set_materialize_grads(False)
        ctx.residual_shape = None if residual is None else residual.shape

    @staticmethod
    def backward(ctx: Any, of_result: Tensor | None, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        a, b, preactivation = ctx.saved_tensors
        of_residual = None
        if of_result is not None:
            through = ACTIVATIONS[ctx.options.get("activation", "none")].backward(of_result, preactivation)
            gradient = through if gradient is None else gradient + through
            of_residual = of_result.sum_to_size(ctx.residual_shape) if ctx.needs_input_grad[3] else None
        if gradient is None:
            return (None,) * 5
        return *product_gradients(ctx, a, b, gradient, ctx.options.get("alpha", 1.0)), of_residual, None


def _differentiate(a: Tensor, b: Tensor, bias: Any = None, residual: Any = None, **options: Any) -> Tensor:
    return _Gemm.apply(a, b, bias, residual, options)[0]


def _autocast(dtype: torch.dtype, a: Tensor, b: Tensor, bias: Any = None, residual: Any = None, **options: Any) -> Any:
    """As in `activation(linear(a, b, bias)) + residual`: the linear part is cast, and the sum promotes."""
    if autocast_applies(residual) and residual.dtype != dtype:
        options["out_dtype"] = options.get("out_dtype") or torch.float32
        residual = residual.to(options["out_dtype"])
    return [*autocast_all(dtype, a, b, bias)[0], residual], options


register("gemm", partial(_run, False), _differentiate, _autocast)
library.impl("_gemm_with_preactivation", partial(_run, True), "CompositeExplicitAutograd")
