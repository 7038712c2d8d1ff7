"""`bufops::linear_cross_entropy`: a language model's loss, without its logits.

For a scalar loss the gradients are formed in the forward pass and only scaled in backward, so there are three matmuls,
as in eager. With `reduction="none"` each token's upstream gradient is unknown until backward, which takes a fourth.
"""

from functools import partial
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Shard

from ..runtime.native import operators
from ..toolchain.torch_private import below_autograd
from .batching import Batch, register_batching
from .derivatives import Derivative, final_derivative, no_second_derivative, redispatch, under_torch_func
from .fused import library
from .registration import register
from .sharding import Split, choose, on_shards, summed
from .token_losses import by_columns, is_column_major, token_losses

Tensor = torch.Tensor
linear_cross_entropy = operators.linear_cross_entropy.default
_NO_GRADIENTS = (False, False, False)
_IGNORE_INDEX = -100


def _loss_and_gradients(
    wanted: Any,
    token_weights: Tensor | None,
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = _IGNORE_INDEX,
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


class _ScalarLoss(Derivative):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, options: Any) -> Tensor:
        wanted, ctx.dtype, ctx.column_major = ctx.needs_input_grad[:3], x.dtype, is_column_major(weight)
        with below_autograd():
            loss, count, gradients = _loss_and_gradients(wanted, None, x, weight, target, bias, **options)
        ctx.save_for_backward(count, *gradients)
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise no_second_derivative("linear_cross_entropy")
        count, *gradients = ctx.saved_tensors
        gradients[1] = by_columns(gradients[1], ctx.column_major)
        scale = upstream / count.clamp_min(1)  # with no label that counts, the loss is NaN but the gradients are 0
        # Nothing that was saved is changed, so backward can run again.
        scaled = [
            torch.mul(each, scale.view([1] * each.dim()), out=torch.empty_like(each, dtype=ctx.dtype))
            if wants
            else None
            for each, wants in zip(gradients, ctx.needs_input_grad[:3], strict=True)
        ]
        return *scaled, None, None


class _TokenLosses(Derivative):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, options: Any) -> Tensor:
        ctx.options, ctx.dtype = options, x.dtype
        ctx.save_for_backward(x, weight, target, bias)
        # A view could not be changed in place.
        return redispatch(lambda: linear_cross_entropy(x, weight, target, bias, **options).clone())

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        wanted, saved = ctx.needs_input_grad[:3], ctx.saved_tensors
        *_, gradients = _loss_and_gradients(wanted, upstream.reshape(-1), *saved, **ctx.options)
        gradients[1] = by_columns(gradients[1], is_column_major(saved[1]))
        return (
            *(each.to(ctx.dtype) if wants else None for each, wants in zip(gradients, wanted, strict=True)),
            None,
            None,
        )


def _differentiate(x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None = None, **options: Any) -> Tensor:
    is_scalar = options.get("reduction") != "none"
    if is_scalar and not under_torch_func():
        return _ScalarLoss.apply(x, weight, bias, target, options)
    losses = _TokenLosses.apply(x, weight, bias, target, options | {"reduction": "none"})
    return _from_sum(losses.sum(), _counted(target, options).sum(), options) if is_scalar else losses


def _counted(target: Tensor, options: Any) -> Tensor:
    return target != options.get("ignore_index", _IGNORE_INDEX)


def _from_sum(total: Tensor, count: Tensor, options: Any) -> Tensor:
    """The scalar loss. The mean of no labels is NaN, and its gradients are 0."""
    if options.get("reduction") == "sum":
        return total
    return (total / count.clamp_min(1)).masked_fill(count == 0, torch.nan)


def _batched(op: Any, batch: Batch, **options: Any) -> Tensor:
    if batch.varies(1) or batch.varies(3):
        return batch.one_by_one(op, **options)  # each sample has a layer of its own
    target = batch.expanded(2)
    losses = op(batch.expanded(0), batch.arguments[1], target, *batch.arguments[3:], **options | {"reduction": "none"})
    if options.get("reduction") == "none":
        return losses
    total, count = (each.unsqueeze(-1).flatten(1).sum(1) for each in (losses, _counted(target, options)))
    return _from_sum(total, count, options)


def _sharded(x: Tensor, weight: Tensor, target: Any, bias: Tensor | None = None, **options: Any) -> Tensor:
    tensors, is_scalar = (x, weight, target, bias), options.get("reduction") != "none"
    by_tokens = [
        Split((axis, None, axis, None), Partial() if is_scalar else Shard(axis)) for axis in range(x.dim() - 1)
    ]
    chosen = choose("linear_cross_entropy", tensors, by_tokens)
    if not is_scalar:
        return on_shards(linear_cross_entropy, tensors, chosen, **options)
    total = on_shards(linear_cross_entropy, tensors, chosen, **options | {"reduction": "sum"})
    if options.get("reduction") == "sum":
        return summed(total)
    count: Any = _counted(target, options).sum()
    return DTensor.from_local(_from_sum(total.full_tensor(), count.full_tensor(), options), total.device_mesh)


register(
    "linear_cross_entropy",
    operators._check_linear_cross_entropy.default,
    loss_only,
    differentiate=_differentiate,
    batched=_batched,
    sharded=_sharded,
)
library.impl("_token_losses", partial(final_derivative, "linear_cross_entropy", token_losses), "Autograd")
# Each sample has its own gradient of the weight.
register_batching(token_losses, lambda op, batch, **options: batch.one_by_one(op, **options))
