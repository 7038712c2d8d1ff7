"""`bufops::linear_cross_entropy`: a language model's loss, without its logits.

For a scalar loss the gradients are formed in the forward pass and only scaled in backward, so there are three matmuls,
as in eager. With `reduction="none"` each token's upstream gradient is unknown until backward, which takes a fourth.
Where the gradients would take more memory than the logits, the logits are kept.
"""

import math
from functools import partial
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Shard

from ..runtime.native import operators
from ..toolchain.autograd import Derivative, redispatch, under_torch_func
from ..toolchain.sizes import hint_of
from ..toolchain.torch_private import below_autograd
from .batching import Batch, register_batching
from .derivatives import final_derivative, no_second_derivative
from .fused import library
from .kept_losses import KeptLosses
from .registration import register
from .sharding import Split, choose, on_shards, summed
from .snapshots import snapshot
from .token_losses import by_columns, chunks_save_memory, is_column_major, token_losses

Tensor = torch.Tensor
linear_cross_entropy = operators.linear_cross_entropy.default
_NO_GRADIENTS = (False, False, False)
_IGNORE_INDEX = -100


def _sizes(x: Tensor, weight: Tensor) -> list[int]:
    """Tokens, width and classes. They only choose among right ways, so sizes that vary add no guard."""
    return [hint_of(size, unknown=2**20) for size in (math.prod(x.shape[:-1]), x.shape[-1], weight.shape[0])]


def _as_rows(x: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    return x.reshape(target.numel(), x.shape[-1]), target.reshape(-1)


def _settings(options: Any) -> tuple[int, float, float | None]:
    return options.get("ignore_index", _IGNORE_INDEX), options.get("label_smoothing", 0.0), options.get("softcap")


def _losses_and_gradients(
    wanted: Any, token_weights: Tensor | None, tensors: Any, options: Any, unscaled: bool = False
) -> tuple[Tensor, list[Tensor]]:
    """Each token's loss, and the gradients of their weighted sum. `unscaled` ones still await an upstream gradient."""
    x, weight, target, bias = tensors
    rows, labels = _as_rows(x, target)
    lacks_range = unscaled and x.dtype == torch.float16
    wide = [lacks_range, lacks_range or (unscaled and chunks_save_memory(*_sizes(x, weight)[:2]))]
    results = token_losses(rows, weight, labels, bias, token_weights, list(wanted), *_settings(options), wide, False)
    return results[0].view(target.shape), [results[1].view(x.shape) if wanted[0] else results[1], *results[2:4]]


def loss_only(x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None = None, **options: Any) -> Tensor:
    return _reduced(_losses_and_gradients(_NO_GRADIENTS, None, (x, weight, target, bias), options)[0], target, options)


class _ScalarLoss(Derivative):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, options: Any) -> Tensor:
        wanted, ctx.dtype, ctx.column_major = ctx.needs_input_grad[:3], x.dtype, is_column_major(weight)
        with below_autograd():
            counted, share = _counted(target, options), None
            if options.get("reduction") != "sum":  # dividing now spares 16-bit gradients a second rounding
                wide = torch.promote_types(x.dtype, torch.float32)
                share = counted.sum(dtype=wide).reciprocal().expand(target.numel())
            losses, gradients = _losses_and_gradients(wanted, share, (x, weight, target, bias), options, unscaled=True)
            loss = _reduced(losses, target, options)
        ctx.save_for_backward(counted, *gradients)
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise no_second_derivative("linear_cross_entropy")
        counted, of_x, of_weight, of_bias = ctx.saved_tensors
        # As in eager, an infinite upstream gradient gives NaN, except through tokens that are ignored.
        scale = upstream + upstream * 0
        of_layer = torch.where(counted.any(), scale, 0)
        gradients = of_x, by_columns(of_weight, ctx.column_major), of_bias
        scales = torch.where(counted, scale, 0)[..., None], of_layer.view(1, 1), of_layer.view(1)
        # Nothing that was saved is changed, so backward can run again.
        scaled = [
            torch.mul(each, factor, out=torch.empty_like(each, dtype=ctx.dtype)) if wants else None
            for each, factor, wants in zip(gradients, scales, ctx.needs_input_grad[:3], strict=True)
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
        _, gradients = _losses_and_gradients(wanted, upstream.reshape(-1), saved, ctx.options)
        gradients[1] = by_columns(gradients[1], is_column_major(saved[1]))
        pairs = zip(gradients, wanted, strict=True)
        return *(each.to(ctx.dtype) if wants else None for each, wants in pairs), None, None


def _logits_are_smaller(x: Tensor, weight: Tensor) -> bool:
    """Whether keeping the logits takes less memory than keeping the gradients, or the operands to compute them from."""
    tokens, width, classes = _sizes(x, weight)
    holds_weight = weight.requires_grad or not x.requires_grad
    if x.dtype == torch.float16:  # its gradients wait in fp32
        if weight.requires_grad and not chunks_save_memory(tokens, width):
            return True
        width *= 2
    return tokens * classes < width * (classes if holds_weight else tokens)


def _differentiate(x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None = None, **options: Any) -> Tensor:
    is_scalar = options.get("reduction") != "none"
    if not under_torch_func() and _logits_are_smaller(x, weight):
        rows, labels = _as_rows(x, target)
        losses = KeptLosses.apply(rows, weight, bias, labels, _settings(options))[0].view(target.shape)
    elif is_scalar and not under_torch_func():
        return _ScalarLoss.apply(x, weight, bias, target, options)
    else:
        # Backward computes the logits again. The caller may by then have overwritten what eager does not save.
        layer = x if weight.requires_grad else snapshot(x), weight if x.requires_grad else snapshot(weight)
        bias = None if bias is None else snapshot(bias)
        losses = _TokenLosses.apply(*layer, bias, target, options | {"reduction": "none"})
    return _reduced(losses, target, options)


def _reduced(losses: Tensor, target: Tensor, options: Any) -> Tensor:
    if options.get("reduction") == "none":
        return losses
    return _from_sum(losses.sum(), _counted(target, options).sum(), options)


def _counted(target: Tensor, options: Any) -> Tensor:
    return target != options.get("ignore_index", _IGNORE_INDEX)


def _from_sum(total: Tensor, count: Tensor, options: Any) -> Tensor:
    """The scalar loss. The mean of no labels is NaN; its gradients are 0, since ignored tokens pass none on."""
    return total if options.get("reduction") == "sum" else total / count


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
