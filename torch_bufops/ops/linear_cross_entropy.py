"""`bufops::linear_cross_entropy`: a language model's loss, without its logits.

For a scalar loss the gradients are formed in the forward pass and only scaled in backward, so there are three matmuls,
as in eager. With `reduction="none"` each token's upstream gradient is unknown until backward, which takes a fourth.
"""

from typing import Any

import torch

from ..runtime.native import operators
from ..toolchain.torch_private import below_autograd
from .registration import register
from .token_losses import token_losses

Tensor = torch.Tensor
linear_cross_entropy = operators.linear_cross_entropy.default
_NO_GRADIENTS = (False, False, False)


def _loss_and_gradients(
    wanted: Any,
    token_weights: Tensor | None,
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """The loss, what its sum was divided by, and the gradients of that sum."""
    rows = x.reshape(target.numel(), x.shape[-1])
    form = list(wanted), ignore_index, label_smoothing, softcap
    losses, of_x, *others = token_losses(rows, weight, target.reshape(-1), bias, token_weights, *form)
    count = (target != ignore_index).sum() if reduction == "mean" else target.new_ones(())
    loss = losses.view(target.shape) if reduction == "none" else losses.sum() / count
    return loss, count, [of_x.view(x.shape) if wanted[0] else of_x, *others]


def loss_only(*tensors: Any, **options: Any) -> Tensor:
    return _loss_and_gradients(_NO_GRADIENTS, None, *tensors, **options)[0]


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, options: Any) -> Tensor:
        ctx.options, ctx.dtype, ctx.per_token = options, x.dtype, options.get("reduction") == "none"
        wanted = _NO_GRADIENTS if ctx.per_token else ctx.needs_input_grad[:3]
        with below_autograd():
            loss, count, gradients = _loss_and_gradients(wanted, None, x, weight, target, bias, **options)
        ctx.save_for_backward(*((x, weight, target, bias) if ctx.per_token else (count, *gradients)))
        return loss.clone() if ctx.per_token else loss  # a view could not be changed in place

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad[:3]
        if ctx.per_token:
            *_, gradients = _loss_and_gradients(wanted, upstream.reshape(-1), *ctx.saved_tensors, **ctx.options)
            scale = upstream.new_ones(())
        else:
            count, *gradients = ctx.saved_tensors
            scale = upstream / count.clamp_min(1)  # with no label that counts, the loss is NaN but the gradients are 0
        # Nothing that was saved is changed, so backward can run again.
        scaled = [
            torch.mul(each, scale.view([1] * each.dim()), out=torch.empty_like(each, dtype=ctx.dtype))
            if wants
            else None
            for each, wants in zip(gradients, wanted, strict=True)
        ]
        return *scaled, None, None


def _differentiate(x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None = None, **options: Any) -> Tensor:
    return _Loss.apply(x, weight, bias, target, options)


register("linear_cross_entropy", loss_only, _differentiate)
