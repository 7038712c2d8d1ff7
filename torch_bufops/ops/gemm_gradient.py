"""Autograd for `bufops::gemm`. Backward is made of differentiable operators, so it can be differentiated again."""

from typing import Any

import torch

from ..runtime.native import operators
from ..toolchain.torch_private import below_autograd
from .activations import ACTIVATIONS
from .fused import library
from .gemm import gemm, gemm_with_preactivation

Tensor = torch.Tensor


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
        a, b, *addends, ctx.options = inputs
        wants_a, wants_b = ctx.needs_input_grad[:2]
        ctx.save_for_backward(a if wants_b else None, b if wants_a else None, output[1])
        ctx.set_materialize_grads(False)
        ctx.dtype, ctx.shares_b = a.dtype, b.dim() == 2
        ctx.addend_shapes = [None if addend is None else addend.shape for addend in addends]

    @staticmethod
    def backward(ctx: Any, of_result: Tensor | None, of_preactivation: Tensor | None) -> tuple[Tensor | None, ...]:
        a, b, preactivation = ctx.saved_tensors
        wants_a, wants_b, wants_bias, wants_residual, _ = ctx.needs_input_grad
        bias_shape, residual_shape = ctx.addend_shapes
        of_a = of_b = of_bias = of_residual = None
        gradient = of_preactivation
        if of_result is not None:
            through = ACTIVATIONS[ctx.options.get("activation", "none")].backward(of_result, preactivation)
            gradient = through if gradient is None else gradient + through
            of_residual = of_result.sum_to_size(residual_shape) if wants_residual else None
        if gradient is not None:
            of_bias = gradient.sum_to_size(bias_shape) if wants_bias else None
            gradient, alpha = gradient.to(ctx.dtype), ctx.options.get("alpha", 1.0)
            with torch.autocast(gradient.device.type, enabled=False):
                of_a = gemm(gradient, b.mT, alpha=alpha) if wants_a else None
                if wants_b and ctx.shares_b:
                    a, gradient = a.flatten(0, -2), gradient.flatten(0, -2)
                of_b = gemm(a.mT, gradient, alpha=alpha) if wants_b else None
        return of_a, of_b, of_bias, of_residual, None


def _with_autograd(
    a: Tensor, b: Tensor, bias: Tensor | None = None, residual: Tensor | None = None, **options: Any
) -> Tensor:
    given = [each for each in (a, b, bias, residual) if each is not None]
    if any(each.device != a.device for each in given):
        # Under torch.compile the meta kernel no longer sees devices, and the error would not be ours.
        operators._check_gemm(a, b, bias, residual, options.get("activation", "none"), options.get("out_dtype"))
    if torch.is_grad_enabled() and any(each.requires_grad for each in given):
        return _Gemm.apply(a, b, bias, residual, options)[0]
    with below_autograd():
        return gemm(a, b, bias, residual, **options)


library.impl("gemm", _with_autograd, "Autograd")
