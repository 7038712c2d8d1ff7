"""`bufops::gemm`: activation(alpha * (a @ b) + bias) + residual."""

from functools import lru_cache, partial
from typing import Any

import torch
from torch.distributed.tensor import Partial

from ..epilogue.builder import Builder, Value
from ..epilogue.spec import Operand
from ..runtime.native import operators
from ..runtime.tuning import Policy
from ..toolchain.autograd import Derivative, needs_derivative, redispatch
from ..toolchain.torch_private import below_autograd, reshaped
from .activations import ACTIVATIONS
from .batching import batched_product, register_batching
from .fused import describe, fused_gemm, library
from .products import Product, policy, runs_kernels
from .registration import autocast_all, autocast_applies, register
from .sharding import Split, choose, on_shards, product_splits, summed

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
    return finish_product(a.to(product_dtype) @ b.to(product_dtype), bias, residual, activation, alpha, out_dtype)


def finish_product(
    product: Tensor, bias: Tensor | None, residual: Tensor | None, activation: str, alpha: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    before = product.to(torch.promote_types(product.dtype, torch.float32))
    before = before if alpha == 1 else before * alpha
    before = before if bias is None else before + bias
    result = ACTIVATIONS[activation].apply(before)
    result = result if residual is None else result + residual
    return result.to(dtype).contiguous(), before.to(dtype).contiguous()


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
        results: Any = [reshaped(each, product.shape) for each in fused_gemm(product.operands, *_describe(*form))]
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
    name, *values = build_finish(build, build.scaled(build.accumulator(), alpha), bias, residual, activation)
    outputs = [(out_dtype, batch + "mn", [value]) for value in values[: 1 + keep_preactivation]]
    return describe([build.finish(name, dtype, outputs)], policy)


def build_finish(
    build: Builder, product: Value, bias: Operand | None, residual: Operand | None, activation: str
) -> tuple[str, Value, Value]:
    """`finish_product` as an epilogue, after a name for it."""
    before = build("add", product, build.input(bias.dtype, bias.axes)) if bias else product
    result = ACTIVATIONS[activation].build(build, before)
    result = build("add", result, build.input(residual.dtype, residual.axes)) if residual else result
    parts = ("gemm", bias and "bias", activation != "none" and activation, residual and "residual")
    return "_".join(part for part in parts if part), result, before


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


class _Gemm(Derivative):
    """Returns the result and, where there is an activation, that activation's input."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, bias: Tensor | None, residual: Tensor | None, options: Any) -> Any:
        if options.get("activation", "none") == "none":
            result, preactivation = redispatch(gemm, a, b, bias, residual, **options), None
        else:
            result, preactivation = redispatch(gemm_with_preactivation, a, b, bias, residual, **options)
        save_product(ctx, a, b, bias, preactivation)
        ctx.set_materialize_grads(False)
        ctx.options, ctx.residual_shape = options, None if residual is None else residual.shape
        return result, preactivation

    @staticmethod
    def backward(ctx: Any, of_result: Tensor | None, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        a, b, preactivation = ctx.saved_tensors
        gradient = ACTIVATIONS[ctx.options.get("activation", "none")].input_gradient(of_result, gradient, preactivation)
        of_residual = None
        if of_result is not None and ctx.needs_input_grad[3]:
            of_residual = of_result.sum_to_size(ctx.residual_shape)
        if gradient is None:
            return (None,) * 5
        return *product_gradients(ctx, a, b, gradient, ctx.options.get("alpha", 1.0)), of_residual, None


def _differentiate(a: Tensor, b: Tensor, bias: Any = None, residual: Any = None, **options: Any) -> Tensor:
    return _Gemm.apply(a, b, bias, residual, options)[0]


def _both_with_autograd(a: Tensor, b: Tensor, bias: Any = None, residual: Any = None, **options: Any) -> Any:
    if needs_derivative(a, b, bias, residual):
        return _Gemm.apply(a, b, bias, residual, options)
    with below_autograd():
        return gemm_with_preactivation(a, b, bias, residual, **options)


def _sharded(a: Tensor, b: Tensor, bias: Any = None, residual: Any = None, **options: Any) -> Tensor:
    tensors, along_k = (a, b, bias, residual), Split((a.dim() - 1, b.dim() - 2, None, None), Partial())
    chosen = choose("gemm", tensors, [*product_splits(*tensors), along_k])
    activation = options.get("activation", "none")
    if along_k not in chosen or (bias is None and residual is None and activation == "none"):
        return on_shards(gemm, tensors, chosen, **options)
    # Each rank has only a term of the product, and the rest must wait for their sum.
    product = on_shards(gemm, (a, b), chosen, **options | {"activation": "none"})
    return finish_product(summed(product), bias, residual, activation, 1, product.dtype)[0]


def _autocast(dtype: torch.dtype, a: Tensor, b: Tensor, bias: Any = None, residual: Any = None, **options: Any) -> Any:
    """As in `activation(linear(a, b, bias)) + residual`: the linear part is cast, and the sum promotes."""
    if autocast_applies(residual) and residual.dtype != dtype:
        options["out_dtype"] = options.get("out_dtype") or torch.float32
        residual = residual.to(options["out_dtype"])
    return [*autocast_all(dtype, a, b, bias)[0], residual], options


register(
    "gemm",
    operators._check_gemm.default,
    partial(_run, False),
    differentiate=_differentiate,
    batched=batched_product,
    sharded=_sharded,
    autocast=_autocast,
)
library.impl("_gemm_with_preactivation", partial(_run, True), "CompositeExplicitAutograd")
library.impl("_gemm_with_preactivation", _both_with_autograd, "Autograd")
register_batching(gemm_with_preactivation, batched_product)
